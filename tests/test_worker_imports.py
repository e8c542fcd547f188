import subprocess
import sys
from pathlib import Path

import offline_rl


def test_workers_run_no_module_of_the_working_directory_that_their_parent_does_not():
    for module in ("random", "socket", "numpy", "sitecustomize"):
        Path(f"{module}.py").write_text("open('ran', 'w').close()")
    Path("mine.py").write_text("import gymnasium\nmake = lambda: gymnasium.make('CartPole-v1')")
    record = ["record", "mine:make", "--episodes", "2", "--workers", "1", "--out", "a.jsonl"]
    subprocess.run([sys.executable, "-P", "-m", "offline_rl", *record], check=True)
    assert offline_rl.load("a.jsonl").episodes == 2 and not Path("ran").exists()
