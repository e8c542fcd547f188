"""Writing videos, and filming the first episodes that an environment plays."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from offline_rl.core import files, imports
from offline_rl.core.environments import frame_of, frames_per_second
from offline_rl.core.errors import OfflineRLError

EPISODES = 3
_AddFrame = Callable[[np.ndarray], None]
_CODECS = {
    ".mp4": ("libx264", {"preset": "veryfast"}),
    ".webm": ("libvpx-vp9", {"deadline": "realtime", "cpu-used": "8", "crf": "30"}),
}


def check_video_path(path: Path, overwrite: bool) -> None:
    files.refuse_uri(path)
    if path.suffix not in (".gif", *_CODECS):
        raise OfflineRLError(f"Cannot write the video {path}. End its name in .gif, .mp4 or .webm.")
    if not overwrite:
        files.refuse_existing(path)


@contextlib.contextmanager
def filming(env: gymnasium.Env, path: Path) -> Iterator[gymnasium.Env]:
    """The same environment. The video appears at `path` when the block succeeds."""
    with writing_video(path, frames_per_second(env)) as add:
        yield _Camera(env, add)


@contextlib.contextmanager
def writing_video(path: Path, fps: float) -> Iterator[_AddFrame]:
    """Writes a video, which appears at `path` when the block succeeds.

    Args:
        path: It ends in .gif, .mp4 or .webm.
        fps: Frames per second.

    Returns:
        A function to call with each frame, `[height, width, 3]` in bytes.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        files.replacing(path) as partial,
        _gif(partial, fps) if path.suffix == ".gif" else _movie(partial, fps, path.suffix) as add,
    ):
        yield add


class _Camera(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, add: _AddFrame) -> None:
        super().__init__(env)
        self._add, self._episodes = add, 0

    def reset(self, **kwargs: Any) -> Any:
        self._episodes += 1
        return self._filmed(self.env.reset(**kwargs))

    def step(self, action: Any) -> Any:
        return self._filmed(self.env.step(action))

    def _filmed(self, outcome: Any) -> Any:
        if self._episodes <= EPISODES:
            self._add(frame_of(self.env))
        return outcome


@contextlib.contextmanager
def _gif(path: Path, fps: float) -> Iterator[_AddFrame]:
    """Skips frames beyond 25 a second: viewers slow down faster ones, and all are held in memory."""
    from PIL import Image

    every, seen, frames = math.ceil(fps / 25), itertools.count(), []

    def add(frame: np.ndarray) -> None:
        if next(seen) % every == 0:
            frames.append(Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE))

    yield add
    frames[0].save(path, "GIF", save_all=True, append_images=frames[1:], duration=1000 * every / fps, loop=0)


@contextlib.contextmanager
def _movie(path: Path, fps: float, suffix: str) -> Iterator[_AddFrame]:
    av = imports.optional("av", "video")

    def add(frame: np.ndarray) -> None:
        frame = np.pad(frame, ((0, len(frame) % 2), (0, frame.shape[1] % 2), (0, 0)), "edge")  # codecs need even sides
        if not stream.codec_context.is_open:
            stream.height, stream.width = frame.shape[:2]
        container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))

    with av.open(str(path), "w", format=suffix[1:]) as container:
        codec, options = _CODECS[suffix]
        stream = container.add_stream(codec, Fraction(fps).limit_denominator(1000), options=options)
        yield add
        container.mux(stream.encode())
