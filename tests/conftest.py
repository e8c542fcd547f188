import os
from pathlib import Path

import hypothesis
import pytest

# Tests run side by side, where threads that wait for each other only slow them down.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _work_in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent.parent), prepend=os.pathsep)


@pytest.fixture(scope="session", autouse=True)
def _keep_out_of_the_users_data_directory(tmp_path_factory):
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))


def pytest_addoption(parser):
    parser.addoption("--every-option", action="store_true", help="try each option in each setting, not a sample")


@pytest.fixture
def short_candidates(monkeypatch):
    """`improve` with a fraction of its updates."""
    monkeypatch.setattr("offline_rl.improving.candidates._WORLD_UPDATES", 15)
    monkeypatch.setattr("offline_rl.improving.candidates._CRITIC_UPDATES", 20)
    monkeypatch.setattr("offline_rl.improving.entry._FQE_UPDATES", 50)
