"""Print the lowest version that pyproject.toml allows of each dependency, as constraints for pip.

Torch keeps its pin from constraints.txt, since each of its releases is a download of gigabytes.
"""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent


def floors():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [
        wanted
        for name, wanted in project["optional-dependencies"].items()
        if name not in ("all", "bench", "dev", "docs")
    ]
    for requirement in sorted(set(project["dependencies"]).union(*extras)):
        if not (match := re.fullmatch(r"([\w.-]+)(?:\[.*\])?\s*>=\s*([\w.]+)[^;]*(;.*)?", requirement)):
            raise SystemExit(f"pyproject.toml: give '{requirement}' a lowest version, as NAME>=VERSION.")
        name, version, marker = match.groups("")
        if name == "torch":
            yield re.search(r"^torch==.*", (ROOT / "constraints.txt").read_text(), re.MULTILINE).group()
        else:
            yield f"{name}=={version}{marker}"


if __name__ == "__main__":
    print(*floors(), sep="\n")
