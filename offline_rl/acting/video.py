"""Filming the first episodes that an environment plays."""

import contextlib
import math
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from offline_rl.core import files, imports
from offline_rl.core.environments import frame_of, frames_per_second
from offline_rl.core.errors import OfflineRLError

EPISODES = 3
_CODECS = {".mp4": "libx264", ".webm": "libvpx-vp9"}


def check_video_path(path: Path, overwrite: bool) -> None:
    files.refuse_uri(path)
    if path.suffix not in (".gif", *_CODECS):
        raise OfflineRLError(f"Cannot write the video {path}. End its name in .gif, .mp4 or .webm.")
    if not overwrite:
        files.refuse_existing(path)


@contextlib.contextmanager
def filming(env: gymnasium.Env, path: Path) -> Iterator[gymnasium.Env]:
    """The same environment. The video appears at `path` when the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(path) as partial:
        fps = frames_per_second(env)
        film = _Gif(partial, fps) if path.suffix == ".gif" else _Movie(partial, fps, path.suffix)
        with contextlib.closing(film):
            yield _Camera(env, film)


class _Camera(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, film: "_Gif | _Movie") -> None:
        super().__init__(env)
        self._film, self._episodes = film, 0

    def reset(self, **kwargs: Any) -> Any:
        self._episodes += 1
        return self._filmed(self.env.reset(**kwargs))

    def step(self, action: Any) -> Any:
        return self._filmed(self.env.step(action))

    def _filmed(self, outcome: Any) -> Any:
        if self._episodes <= EPISODES:
            self._film.add(frame_of(self.env))
        return outcome


class _Gif:
    """Skips frames beyond 25 a second: viewers slow down faster ones, and all are held in memory."""

    def __init__(self, path: Path, fps: float) -> None:
        self._path, self._every, self._seen = path, math.ceil(fps / 25), 0
        self._milliseconds = 1000 * self._every / fps
        self._frames: list[Any] = []

    def add(self, frame: np.ndarray) -> None:
        from PIL import Image

        if self._seen % self._every == 0:
            self._frames.append(Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE))
        self._seen += 1

    def close(self) -> None:
        if self._frames:
            first, *rest = self._frames
            first.save(self._path, "GIF", save_all=True, append_images=rest, duration=self._milliseconds, loop=0)


class _Movie:
    def __init__(self, path: Path, fps: float, suffix: str) -> None:
        self._av = imports.optional("av", "video")
        self._container = self._av.open(str(path), "w", format=suffix[1:])
        self._stream = self._container.add_stream(_CODECS[suffix], rate=Fraction(fps).limit_denominator(1000))
        self._started = False

    def add(self, frame: np.ndarray) -> None:
        height, width = frame.shape[:2]
        frame = np.pad(frame, ((0, height % 2), (0, width % 2), (0, 0)), "edge")  # the codecs need even sides
        if not self._started:
            self._stream.height, self._stream.width, self._started = *frame.shape[:2], True
        self._container.mux(self._stream.encode(self._av.VideoFrame.from_ndarray(frame, "rgb24")))

    def close(self) -> None:
        if self._started:
            self._container.mux(self._stream.encode())
        self._container.close()
