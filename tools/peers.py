"""Other libraries, each installed in a virtual environment of its own. None of them starts a Ray cluster."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TORCH = next(line for line in (ROOT / "constraints.txt").read_text().split() if line.startswith("torch=="))
REQUIREMENTS = {
    "rllib": ["ray[rllib]==2.7.2", "numpy<2", "pyarrow<15", "pandas<2.2", "setuptools<70"],  # needs Python 3.11
    "minari": ["minari[hdf5]==0.5.4", "pillow"],
    "pandas": ["pandas", "pyarrow"],
    "datasets": ["datasets"],
    "sb3": [TORCH, "stable-baselines3", "sb3-contrib", "sbx-rl", "gymnasium[box2d,mujoco]", "gymnasium-robotics"],
    "d3rlpy": [TORCH, "d3rlpy==2.8.1"],
}


def peer_python(name):
    """The interpreter of a peer's environment, which is made on first use."""
    name = "sb3" if name in ("sbx", "sb3-contrib") else name
    folder = ROOT / ".venv-peers" / name
    python, stamp, wanted = folder / "bin/python", folder / "installed", " ".join(REQUIREMENTS[name])
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing {wanted}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *REQUIREMENTS[name]], check=True)
        stamp.write_text(wanted)
    return python
