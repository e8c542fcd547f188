"""Options that several families of algorithms share."""

from typing import Any

from offline_rl.algorithms import task as tasks
from offline_rl.algorithms.recipes.recipe import If, Parts
from offline_rl.algorithms.task import Task


def cloning_phase(most: int, divisor: int) -> dict[str, tuple[Any, str]]:
    def updates(task: Task) -> int:
        return 0 if task.initialized else min(most, max(task.steps // divisor, 1))

    return {
        "imitation.clone_updates": (
            updates,
            "The policy is pretrained by behaviour cloning, unless --init supplies it.",
        )
    }


def _picture_batches(key: str) -> If:
    return If(
        tasks.has_pictures,
        {key: (lambda t: 256 if t.has_gpu else 32, "Batches of images are kept small on a CPU, where they are slow.")},
    )


_PICTURES = {
    "model.image_encoder": (
        "spatial_softmax",
        "Control depends on where objects are in an image, which keypoints capture.",
    ),
    "model.random_shift": (
        lambda t: 0.0 if t.given.get("model.pretrained_encoder") else 0.045,
        "Random shifts reduce overfitting. They are off for a pretrained encoder, which runs once per frame.",
    ),
    "model.image_channels": (
        lambda t: 32 if t.has_gpu else 16,
        "The convolutions have 32 channels on a GPU, and 16 on a CPU for speed.",
    ),
}
FITTED: Parts = [If(tasks.has_pictures, _PICTURES)]
LOGS_FITTED: Parts = [*FITTED, _picture_batches("train_batch_size")]
ONLINE_FITTED: Parts = [*FITTED, _picture_batches("imitation.batch_size")]
ROLLOUTS_FITTED: Parts = [*ONLINE_FITTED, _picture_batches("sgd_minibatch_size")]
REPLAY_FITTED: Parts = [*ONLINE_FITTED, _picture_batches("train_batch_size")]

FAR_SIGHTED = {"gamma": (0.995, "A pretrained policy fails late in an episode, so its values need a long horizon.")}
SMOOTH_CLONE = {
    "imitation.observation_noise": (
        tasks.cloning_noise,
        "Noise smooths the cloned policy. It is larger where the demonstrated states are sparse.",
    )
}

RELATIVE_GOAL = If(
    tasks.has_continuous_goals,
    {
        "model.relative_goal": (
            True,
            "The right action depends mostly on the difference between the desired and the achieved goal.",
        )
    },
)
