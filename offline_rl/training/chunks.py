"""Fitting a chunked policy's head to the demonstrations, and choosing how many of its actions to execute."""

import logging
from collections.abc import Callable

import numpy as np
import torch

from offline_rl.acting.evaluation import Evaluation
from offline_rl.core.batch import Batch
from offline_rl.data.dataset import Dataset
from offline_rl.data.demos.corrections import without_own_steps
from offline_rl.data.demos.gathering import Demos, unbroken
from offline_rl.models.model import Model
from offline_rl.readers.demonstrations import sample
from offline_rl.readers.steps import episodic_steps
from offline_rl.readers.tensors import to_tensors

log = logging.getLogger(__name__)

_WINDOWS_TO_FIT = 20_000


def fit_head(model: Model, demos: Demos) -> None:
    episodes = unbroken(without_own_steps(sample(demos)))
    vectors = torch.cat(
        [torch.zeros(episodes.steps, 0), *model.preprocess.vectors(model.preprocess.without_pictures(episodes["obs"]))],
        1,
    )
    model.head.fit(*_windows(model, vectors, episodes), periods_of(vectors, episodes.offsets))
    if angles := model.action_angles[0]:
        episodes = episodes.with_columns(actions=angles(to_tensors(episodes["actions"])).numpy())
    if (gaps := gaps_of(episodes["actions"])).any():
        model.head.gaps = torch.tensor(gaps, dtype=torch.float32)
    model.head.chosen_length.fill_(steady_steps(episodes, max(model.config.chunks.length // 2, 1)))


def choose_executed(trained: Model, acting: Model, evaluate: Callable[[], Evaluation] | None) -> None:
    """At the end of a run. The data's answer stands unless another is clearly better."""
    best, length = trained.head.executed, trained.config.chunks.length
    reason = "as long as the demonstrated actions stay alike"
    if evaluate:
        results = {}
        for executed in dict.fromkeys([best, *(2**k for k in range(4) if 2**k <= length)]):
            acting.head.chosen_length.fill_(executed)
            results[executed] = evaluate()
        clearly_better = [executed for executed, result in results.items() if result.beats(results[best])]
        best = max(clearly_better, key=lambda executed: results[executed].merit, default=best)
        reason = "after evaluating " + ", ".join(f"{executed}: {x.brief()}" for executed, x in sorted(results.items()))
    for model in (trained, acting):
        model.head.chosen_length.fill_(best)
    log.info("The policy executes %d of each %d actions, %s. model.chunks.executed sets it.", best, length, reason)


def steady_steps(episodes: Dataset, most: int) -> int:
    """For how many steps actions keep half their correlation. Positions do for long, and may be executed blind."""
    actions = episodes["actions"].reshape(episodes.steps, -1).astype(np.float64)
    actions, episode = actions[:, actions.var(0) > 0], np.repeat(np.arange(episodes.episodes), episodes.lengths)
    for lag in range(1, most):
        changes = (actions[lag:] - actions[:-lag])[episode[lag:] == episode[:-lag]]
        if not changes.size or np.median(1 - np.square(changes).mean(0) / (2 * actions.var(0))) < 0.5:
            return lag
    return most


def gaps_of(actions: np.ndarray) -> np.ndarray:
    """For each entry, the widest interval that no action lies in, if that is over a quarter of its range, or else 0."""
    ordered = np.sort(actions.astype(np.float64), axis=0)
    widest = np.diff(ordered, axis=0).max(0, initial=0)
    return widest * (widest > (ordered[-1] - ordered[0]) / 4)


def periods_of(vectors: torch.Tensor, offsets: np.ndarray) -> torch.Tensor:
    """The range of each input that covers it smoothly, and now and then jumps across all of it. 0 for the others."""
    low, span = vectors.amin(0), vectors.amax(0) - vectors.amin(0)
    places = ((vectors - low) / span.clamp(min=1e-6)).numpy()
    moves = np.abs(np.delete(np.diff(places, axis=0), offsets[1:-1] - 1, axis=0))
    wraps, leaps = (moves > 0.9).sum(0), ((moves > 0.25) & (moves <= 0.9)).sum(0)
    is_covered = np.all([((places > k / 8) & (places <= (k + 1) / 8)).any(0) for k in range(8)], axis=0)
    return span * torch.from_numpy((wraps >= 3) & (wraps > 4 * leaps) & is_covered)


def _windows(model: Model, vectors: torch.Tensor, episodes: Dataset) -> tuple[torch.Tensor, torch.Tensor]:
    """A sample of the vectors that the head sees, and of the chunks that go with them."""
    steps = episodic_steps(Batch(obs=vectors, actions=episodes["actions"]), episodes.offsets[:-1], torch.device("cpu"))
    rows = np.arange(0, episodes.steps, -(-episodes.steps // _WINDOWS_TO_FIT))
    batch = steps.batch(rows, model.batch_shape())
    frames, chunks = (
        torch.cat([batch[now][:, None], batch[other]], 1)
        for now, other in (("obs", "past_obs"), ("actions", "future_actions"))
    )
    if angles := model.action_angles[0]:
        bearings = model.bearings(Batch(obs=model.preprocess.without_pictures(episodes["obs"])))
        chunks = angles.continuous(angles(chunks, None if bearings is None else bearings[rows, None]))
    return frames, chunks
