"""Bags from rosbags' own writers. Most values are the time of their message, in milliseconds."""

import contextlib
import io
import shlex
import shutil
import sqlite3
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import offline_rl
from offline_rl import DataError, OfflineRLWarning
from offline_rl.data.decoding.ros import definitions, images
from tests.helpers import assert_same, cli_json, refused

pytest.importorskip("rosbags")
from rosbags import rosbag1, rosbag2, typesys

EPOCH = 1_750_000_000 * 10**9
STATE, COMMAND = "/joint_states/position", "/command/data"
MAP = {"obs": STATE, "actions": COMMAND}
GRIPPER = "float64 width\nbool closed\ngeometry_msgs/Point[2] tips\nstring NOTE=anything\n"


class Recording:
    def __init__(self, kind="mcap"):
        self.kind, self.messages = kind, []
        self.store = typesys.get_typestore(typesys.Stores.ROS1_NOETIC if kind == "bag" else typesys.Stores.ROS2_HUMBLE)
        self.store.register(typesys.get_types_from_msg(GRIPPER, "lab/msg/Gripper"))

    def make(self, kind, **given):
        """With zeros in the other fields."""
        kind = kind if "/msg/" in kind else kind.replace("/", "/msg/")
        for name, (node, detail) in self.store.fielddefs[kind][1]:
            if name not in given and node.name in ("NAME", "BASE"):
                given[name] = self.make(detail) if node.name == "NAME" else "" if detail[0] == "string" else 0
            elif name not in given:
                (node, inner), length = detail
                given[name] = [] if node.name == "NAME" or inner[0] == "string" else np.zeros(length, inner[0])
        return self.store.types[kind](**given)

    def add(self, topic, time, kind, **given):
        self.messages.append((time, topic, self.make(kind, **given)))

    def joints(self, times, names=("pan", "lift"), signs=(1, -1)):
        for time in times:
            position = time * np.float64(signs)
            self.add("/joint_states", time, "sensor_msgs/JointState", name=list(names), position=position)
        return self

    def commands(self, times):
        for time in times:
            self.add("/command", time, "std_msgs/Float64MultiArray", data=np.array([time, 0.5]))
        return self

    def arm(self, start=0, stop=500):
        return self.joints(range(start, stop, 10)).commands(range(start, stop, 40))

    def picture(self, time, rows, encoding, width):
        sizes = {"height": len(rows), "width": width, "step": rows[0].nbytes, "is_bigendian": rows.dtype.str[0] == ">"}
        data = np.frombuffer(rows.tobytes(), np.uint8)
        self.add("/camera/image", time, "sensor_msgs/Image", encoding=encoding, data=data, **sizes)

    def compressed(self, time, picture, described, header=b""):
        Image.fromarray(picture).save(file := io.BytesIO(), "JPEG" if "jpeg" in described else "PNG", quality=100)
        data = np.frombuffer(header + file.getvalue(), np.uint8)
        self.add("/camera/image", time, "sensor_msgs/CompressedImage", format=described, data=data)

    def save(self, path="pick", compression=None):
        if self.kind == "bag":
            writer, pack = rosbag1.Writer(path := f"{path}.bag"), self.store.serialize_ros1
        else:
            plugin = rosbag2.StoragePlugin.MCAP if self.kind == "mcap" else rosbag2.StoragePlugin.SQLITE3
            writer, pack = rosbag2.Writer(path, version=8, storage_plugin=plugin), self.store.serialize_cdr
        if compression:
            writer.set_compression(rosbag2.CompressionMode[compression], rosbag2.CompressionFormat.ZSTD)
        with writer:
            connections = {}
            for time, topic, message in sorted(self.messages, key=lambda each: each[0]):
                if topic not in connections:
                    connections[topic] = writer.add_connection(topic, message.__msgtype__, typestore=self.store)
                writer.write(connections[topic], EPOCH + int(time * 10**6), pack(message, message.__msgtype__))
        return path


def load(path="pick", every="50ms", missing="refuse", **columns):
    return offline_rl.load(path, columns=MAP | columns, every=every, missing=missing)


def check_arm(dataset, stop=500):
    ticks = np.arange(0, stop, 50.0)
    assert np.array_equal(dataset["obs"], np.c_[ticks, -ticks])
    assert_same(dataset["actions"][:, 0], ticks // 40 * 40)
    assert (dataset.episodes, dataset.header.rate, dataset.names.obs) == (1, 20, ("pan", "lift"))


@pytest.mark.parametrize(
    ("kind", "compression"), [("bag", None), ("mcap", "STORAGE"), ("db3", None), ("db3", "FILE"), ("db3", "MESSAGE")]
)
def test_each_tick_takes_the_latest_messages(kind, compression):
    path = Recording(kind).arm().save(compression=compression)
    check_arm(load(path))
    check_arm(load(shutil.make_archive("packed", "zip", ".", path)))
    if kind != "bag":
        check_arm(load(next(Path(path).glob(f"*.{kind}*")).rename("what? 100% #1")))


def test_without_a_map_the_topics_are_listed_with_a_command_that_works():
    recording = Recording().arm()
    for time in range(0, 500, 50):
        recording.picture(time, np.zeros((8, 24), np.uint8), "rgb8", 8)
        recording.add("/odom", time, "nav_msgs/Odometry")
    said = refused("inspect", recording.save("my bag"))
    for line in (
        "/joint_states  (sensor_msgs/msg/JointState, 50 messages, 102 Hz)",
        "/odom/pose/pose/position: x, y, z",
    ):
        assert line in said
    assert f"{STATE}: pan, lift" in said and "/command/data: 2 numbers" in said and "pictures, rgb8" in said
    assert cli_json(*shlex.split(said.splitlines()[-1])[1:])["steps"] == 10


def test_without_every_each_command_is_a_step():
    times = np.arange(5, 2000, 50) + np.random.default_rng(0).integers(-4, 5, 40)
    dataset = load(Recording().joints(range(0, 2000, 10)).commands(times).save(), every=None)
    assert_same(np.c_[dataset["actions"][:, 0], dataset["obs"][:, 0]], np.float64(np.c_[times, times // 10 * 10]))
    assert dataset.header.rate == 20
    with pytest.raises(DataError, match="--every 50ms"):
        load(Recording().joints(range(0, 500, 10)).commands([0, 10, 200, 230, 480]).save("uneven"), every=None)


def test_joints_go_by_their_names():
    recording = Recording("bag").commands(range(0, 500, 40)).joints(range(0, 500, 20))
    path = (
        recording.joints(range(10, 500, 20), ("lift", "pan"), (-1, 1)).joints(range(0, 500, 70), ["grip"], [2]).save()
    )
    dataset, ticks = load(path), np.arange(0, 500, 50.0)
    assert dataset.names.obs == ("pan", "lift", "grip")
    assert np.array_equal(dataset["obs"], np.c_[ticks, -ticks, ticks // 70 * 140])
    assert np.array_equal(load(path, obs=f"{STATE}/grip,{STATE}/lift")["obs"], dataset["obs"][:, [2, 1]])


def test_nested_fields_and_types_that_only_the_bag_defines():
    recording = Recording("db3").arm()
    for time in range(0, 500, 25):
        tips = [recording.make("geometry_msgs/Point", y=time + i) for i in range(2)]
        recording.add("/hand", time, "lab/Gripper", width=time / 2, closed=time > 200, tips=tips)
        point = recording.make("trajectory_msgs/JointTrajectoryPoint", positions=np.array([time, 1.5]))
        recording.add("/plan", time, "trajectory_msgs/JointTrajectory", joint_names=["a", "b"], points=[point])
    columns = {"obs": "/hand/tips/1", "actions": "/plan/points/0/positions", "intervened": "hand/closed"}
    dataset, ticks = load(recording.save(), **columns), np.arange(0, 500, 50.0)
    assert (dataset.names.obs, dataset.names.actions) == (("x", "y", "z"), ("a", "b"))
    assert_same(
        (dataset["obs"][:, 1], dataset["actions"][:, 0], dataset["intervened"]), (ticks + 1, ticks, ticks > 200)
    )
    with pytest.raises(DataError, match=r"no field 'widht'.*'width'"):
        load(obs="/hand/widht")


def test_no_step_lies_before_a_topic_begins_or_in_its_outage():
    path = Recording().joints([*range(0, 800, 10), *range(1300, 2000, 10)]).commands(range(200, 1700, 20)).save()
    with pytest.warns(OfflineRLWarning, match="before a topic began: 4 .* fell silent: 2"):
        dataset = load(path)
    assert dataset["obs"][:, 0].tolist() == [*range(200, 800, 50), *range(1300, 1700, 50)]
    assert dataset.lengths.tolist() == [12, 8] and np.flatnonzero(dataset["truncateds"]).tolist() == [11, 19]


def test_a_topic_that_is_published_on_change_needs_a_word():
    path = Recording().joints(range(0, 2000, 10)).commands([0, 300, 400]).save()
    with pytest.raises(DataError, match="--missing hold"):
        load(path)
    assert load(path, missing="hold")["actions"][:, 0].tolist() == [0] * 6 + [300] * 2 + [400] * 32


@pytest.mark.filterwarnings("ignore::offline_rl.OfflineRLWarning")
def test_nan_is_a_missing_value():
    recording = Recording().commands(range(0, 500, 50)).joints([*range(0, 200, 10), *range(210, 500, 10)])
    path = recording.joints([200], signs=(np.nan, 1)).save()
    with pytest.raises(DataError, match="--missing"):
        load(path)
    assert load(path, missing="cut").lengths.tolist() == [4, 5] and load(path, missing="hold")["obs"][4, 0] == 190


def test_rewards_ends_and_tasks():
    recording = Recording().arm()
    for time in (10, 20, 260):
        recording.add("/reward", time, "std_msgs/Float32", data=1.5)
    recording.add("/done", 270, "std_msgs/Bool", data=True)
    for time, text in ((0, "pick"), (290, "place")):
        recording.add("/task", time, "std_msgs/String", data=text)
    dataset = load(recording.save(), rewards="/reward", terminateds="/done/data", task="/task")
    assert dataset["rewards"].tolist() == [3, 0, 0, 0, 0, 1.5, 0, 0, 0, 0] and dataset.lengths.tolist() == [6, 4]
    assert dataset["task"].tolist() == ["pick"] * 6 + ["place"] * 4 and not dataset["truncateds"][5]
    assert load(eps_id="/task").lengths.tolist() == [6, 4]
    by_formula = offline_rl.load("pick", columns=MAP, every="50ms", reward=f"`{STATE}/lift` / 50")
    assert by_formula["rewards"].tolist() == list(range(0, -10, -1))


def test_split_bags_are_one_episode_and_others_one_each():
    Path("bags").mkdir()
    for name, start in (("run_10-00_0", 0), ("run_10-01_1", 200), ("run_10-07_2", 5000), ("other", 0)):
        Recording("bag").arm(start, start + 200).save(f"bags/{name}")
    assert load("bags").lengths.tolist() == [4, 8, 4]
    check_arm(load("bags/run*[01].bag"), 400)
    assert offline_rl.load("bags", columns=MAP, every="50ms", episode_per_file=True).episodes == 4


def test_a_bag_must_be_whole():
    Recording().arm(0, 200).save()
    Path(Recording().arm(200, 500).save("later"), "later.mcap").rename("pick/pick_1.mcap")
    description = Path("pick/metadata.yaml")
    description.write_text(description.read_text().replace("  - pick.mcap", "  - pick.mcap\n  - pick_1.mcap"))
    check_arm(load())
    Path("pick/pick_1.mcap").write_bytes(Path("pick/pick_1.mcap").read_bytes()[:-100])
    assert "mcap recover" in refused("inspect", "pick")
    Path("pick/pick_1.mcap").unlink()
    assert "lacks pick_1.mcap" in refused("inspect", "pick")


def test_an_older_bag_has_only_the_standard_types():
    recording = Recording("db3").arm()
    recording.add("/hand", 0, "lab/Gripper", tips=[recording.make("geometry_msgs/Point")] * 2)
    with contextlib.closing(sqlite3.connect(f"{recording.save()}/pick.db3")) as file:
        file.executescript("drop table message_definitions; drop table schema")
    check_arm(load())
    assert "does not define the type lab/msg/Gripper" in refused("inspect", "pick")


COLOURS = np.tile(np.uint8([200, 100, 20]), (8, 8, 1))
DEPTHS = np.arange(64, dtype=np.uint16).reshape(8, 8, 1) * 500


@pytest.mark.parametrize(
    ("encoding", "stored", "expected"),
    [
        ("rgb8", COLOURS, COLOURS),
        ("bgra8", np.dstack([COLOURS[..., ::-1], COLOURS[..., :1]]), COLOURS),
        ("mono8", COLOURS[..., 0], COLOURS[..., :1]),
        ("16UC1", DEPTHS.astype(">u2"), np.float32(DEPTHS)),
        ("32FC1", np.float32(np.where(DEPTHS, DEPTHS / 1000, np.nan)), np.float32(DEPTHS)),
        ("yuyv", np.tile(np.uint8([81, 90, 81, 240]), (8, 4)), np.tile(np.uint8([254, 0, 0]), (8, 8, 1))),
        ("bgr8; jpeg compressed bgr8", COLOURS, COLOURS),
        ("16UC1; compressedDepth png", DEPTHS[..., 0], np.float32(DEPTHS)),
        ("32FC1; compressedDepth png", np.full((8, 8), 52, np.uint16), np.full((8, 8, 1), 2000, np.float32)),
    ],
)
def test_pictures(encoding, stored, expected):
    recording = Recording().arm(0, 100)
    for time in (0, 50):
        if ";" in encoding:
            recording.compressed(time, stored, encoding, struct.pack("<iff", 0, 100, 2) * ("Depth" in encoding))
        else:
            padded = np.pad(stored.reshape(8, -1), [(0, 0), (0, 3)], constant_values=7)
            recording.picture(time, padded, encoding, 8)
    seen = load(recording.save(), obs="/camera/image")["obs"][1]
    assert (seen.dtype, seen.shape) == (expected.dtype, expected.shape)
    assert np.abs(seen.astype(float) - expected).max() <= ("jpeg" in encoding)


def test_only_the_frames_that_are_kept_are_decoded_and_they_reach_lerobot(monkeypatch):
    recording, decoded, decode = Recording().arm(), [], images.decoded
    monkeypatch.setattr(images, "decoded", lambda *arguments: decoded.append(1) or decode(*arguments))
    for time in range(0, 500, 15):
        recording.compressed(time, np.full((16, 16, 3), time // 15, np.uint8), "png")
    options = {"columns": MAP | {"obs.images.top": "/camera/image"}, "every": "50ms", "limits": {"memory_bytes": 9000}}
    offline_rl.convert(recording.save(), "arm", file_format="lerobot", **options)
    dataset = offline_rl.load("arm")
    assert dataset["obs"]["images"]["top"][:, 0, 0, 0].tolist() == [tick // 15 for tick in range(0, 500, 50)]
    assert (len(decoded), dataset.header.rate, dataset.names.vectors) == (10, 20, {"obs.state": ("pan", "lift")})
    listed = load(obs=f"{STATE},/camera/image")
    assert listed["obs"]["camera"]["image"].shape == (10, 16, 16, 3)
    assert listed.names.vectors == {"obs.joint_states.position": ("pan", "lift")}


@pytest.mark.parametrize("name", ['a/msg/B"""\n    open("ran", "w")\n    """', "dataclass", "a/msg/B\nfloat64 x"])
def test_the_name_of_a_type_is_never_code(name):
    with pytest.raises(DataError, match="not the name of a ROS type"):
        definitions.unpacker(name, "float64 x", "MSG", False)


def test_a_definition_is_never_code(monkeypatch):
    unpack = definitions.unpacker("a/msg/B", "string C=x''');open('ran','w')#\nuint8 class", "MSG", True)
    assert unpack(b"\7").class_ == 7 and not hasattr(unpack(b"\7"), "C")
    idl = "=" * 80 + "\nIDL: a/msg/B\nmodule a { module msg { struct B { uint8 x; }; }; };"
    assert definitions.unpacker("a/msg/B", idl, "IDL", False)(b"\0\1\0\0\7").x == 7
    for definition, cause in (("float64 x=open('ran','w')", "cannot be read"), ("string[999999999] x", "arrays of")):
        with pytest.raises(DataError, match=cause):
            definitions.unpacker("a/msg/B", definition, "MSG", False)
    # Whatever a later parser may let through.
    (_, [(_, kind)]) = typesys.get_types_from_msg("float64 x", "a/msg/B")["a/msg/B"]
    monkeypatch.setattr(typesys, "get_types_from_msg", lambda *_: {"a/msg/B": ([], [("open('ran','w');x", kind)])})
    with pytest.raises(DataError, match="cannot be read"):
        definitions.unpacker("a/msg/B", "", "MSG", False)
    assert not Path("ran").exists()


def test_without_the_extra_it_says_how_to_install_it(monkeypatch):
    path = Recording().arm().save()
    monkeypatch.setitem(sys.modules, "rosbags", None)
    assert "'ros' extra" in refused("inspect", path)
