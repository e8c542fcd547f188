import os
import subprocess
import sys
import zipfile
from pathlib import Path

import offline_rl
from tests.helpers import ROOT


def test_the_wheel_holds_the_package_alone_and_works_outside_the_checkout():
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()], cwd=ROOT, check=True)
    with zipfile.ZipFile(f"offline_rl-{offline_rl.__version__}-py3-none-any.whl") as wheel:
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"offline_rl"}
        wheel.extractall("site")
    script = """
import offline_rl
offline_rl.record("CartPole-v1", "expert", episodes=2, out="demos.parquet")
offline_rl.train("bc", demos="demos.parquet", steps=2, out="run")
print(offline_rl.evaluate("run", episodes=1).return_mean > 0, offline_rl.__file__)
"""
    environment = os.environ | {"PYTHONPATH": str(Path("site").resolve())}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.split() == ["True", str(Path("site/offline_rl/__init__.py").resolve())]
