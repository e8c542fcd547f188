"""Record experience, check and convert it, and train policies that outgrow their demonstrations.

The names in `__all__` are the public API. Each is imported on first use, so data work never loads torch.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "acting.evaluation": ["Evaluation"],
    "acting.policy": ["Policy"],
    "core.batch": ["Batch"],
    "data.dataset": ["Dataset"],
    "data.loading": ["load", "stream"],
    "data.writing.recorder": ["Recorder", "RecordExperience"],
    "data.tools.summary": ["inspect"],
    "data.tools.reshaping": ["convert", "filter_episodes", "merge", "split"],
    "data.tools.validation": ["validate"],
    "core.environments": ["MaskFromInfo"],
    "core.errors": ["DataError", "OfflineRLError", "OfflineRLWarning"],
    "estimation.ope": ["ope"],
    "exporting": ["export"],
    "models.config": ["ModelConfig"],
    "models.imitation": ["ImitationModel"],
    "models.model": ["Model", "ModelOutput"],
    "models.recurrent": ["RecurrentNetwork"],
    "readers.reader": ["Reader"],
    "recording": ["record"],
    "reporting.page": ["report"],
    "core.spaces": ["Simplex"],
    "runs.run": ["Run", "evaluate", "load_policy"],
    "training.trainer": ["Trainer", "train"],
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}
__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module 'offline_rl' has no attribute '{name}'")
    return getattr(importlib.import_module(f"offline_rl.{_HOME_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
