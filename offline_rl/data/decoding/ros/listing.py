"""What to tell a user who has not yet chosen among a bag's topics."""

import re
import shlex

from offline_rl.core.errors import DataError
from offline_rl.data.decoding.ros import fields
from offline_rl.data.decoding.ros.storage import Bag

_MOST_FIELDS = 12


def topics(bag: Bag, path: str) -> str:
    lines, vectors, cameras = [], [], []
    for topic, connections in sorted(bag.topics.items()):
        count = sum(connection.msgcount for connection in connections)
        rate = f", {count / bag.seconds:.3g} Hz" if count > 1 and bag.seconds > 1e-6 else ""
        lines.append(f"{topic}  ({connections[0].msgtype}, {count:,} message{'s' * (count > 1)}{rate})")
        try:
            outline = _outline(bag, topic)
        except DataError as error:
            lines.append(f"    Not readable: {error}.")
            continue
        lines += [f"    {field}: {holds}" for field, holds in list(outline.items())[:_MOST_FIELDS]]
        lines += [f"    and {len(outline) - _MOST_FIELDS} more"] if len(outline) > _MOST_FIELDS else []
        cameras += [field for field, holds in outline.items() if holds.startswith("pictures")]
        numeric = [field for field, holds in outline.items() if not holds.startswith(("pictures", "text"))]
        vectors += numeric[:1] if not re.search("rosout|parameter_events|camera_info|^/tf|^/clock", topic) else []
    actions = next((x for x in vectors if re.search("command|cmd|action|target|goal", x)), "/TOPIC/FIELD")
    observed = sorted((x for x in vectors if x != actions), key=lambda x: not re.search("joint_state|odom", x))
    maps = [f"obs={(observed or ['/TOPIC/FIELD'])[0]}", *(f"obs.images.camera={x}" for x in cameras[:1])]
    flags = [word for pair in (*maps, f"actions={actions}") for word in ("--map", pair)]
    command = shlex.join(["offline-rl", "inspect", path, *flags, "--every", "50ms"])
    listed = "\n".join(f"  {line}" for line in lines)
    return f"it is a ROS bag, with these topics:\n\n{listed}\n\nChoose among them with --map, as in:\n\n  {command}"


def _outline(bag: Bag, topic: str) -> dict[str, str]:
    """From its first few messages, since publishers that share a topic may each send other joints."""
    found: dict[str, dict[str, None]] = {}
    for _, message in zip(range(10), bag.messages([topic])):
        for path, holds in fields.outline(bag.unpacked(message)):
            found.setdefault(f"{topic}/{path}".rstrip("/"), {}).update(dict.fromkeys(holds.split(", ")))
    return {path: ", ".join(holds) for path, holds in found.items()}
