"""Choosing the device, and setting up the CPU."""

import contextlib
import os
from collections.abc import Iterator

import torch

from offline_rl import spaces
from offline_rl.algorithms.config import AlgorithmConfig, RunConfig, Task
from offline_rl.errors import OfflineRLError
from offline_rl.training.team import ALONE, Team


def is_heavy(config: RunConfig, task: Task) -> bool:
    """Whether arithmetic, rather than the cost of each call, sets the pace of an update."""
    if not isinstance(config, AlgorithmConfig):
        return False
    widths = [*config.model.fcnet_hiddens, *config.model.post_fcnet_hiddens, *getattr(config, "critic_hiddens", ())]
    return max(widths, default=0) >= 512 or any(map(spaces.is_image, spaces.leaf_spaces(task.observation_space)))


def choose_device(name: str, config: RunConfig, task: Task, team: Team = ALONE) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() and is_heavy(config, task) else "cpu"
    if name.partition(":")[0] not in ("cpu", "cuda"):
        raise OfflineRLError(f"Unknown device '{name}'. Choose auto, cpu or cuda.")
    if name != "cpu" and not isinstance(config, AlgorithmConfig):
        raise OfflineRLError("A user-written policy places its own networks. Pass it the device in policy_config.")
    if name != "cpu" and not torch.cuda.is_available():
        raise OfflineRLError("--device cuda needs a GPU and a CUDA build of torch. Use --device cpu or auto.")
    if name == "cuda" and team.size > 1:
        if team.local_rank >= torch.cuda.device_count():
            raise OfflineRLError("torchrun started more processes than there are GPUs. Lower --nproc-per-node.")
        return torch.device("cuda", team.local_rank)
    return torch.device(name)


@contextlib.contextmanager
def tuned_cpu(config: RunConfig, task: Task, team: Team) -> Iterator[None]:
    """Small networks run fastest on one thread. Adam's moments for idle units decay into slow denormals."""
    before = torch.get_num_threads()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    spare = min(max(cores - task.workers, 1), before, 8)  # `before` respects OMP_NUM_THREADS
    torch.set_num_threads(config.num_threads or (spare if is_heavy(config, task) and team.size == 1 else 1))
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(before)
