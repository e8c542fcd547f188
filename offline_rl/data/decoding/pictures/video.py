"""Frames of a video by their times, decoded in order."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from offline_rl.core.errors import DataError
from offline_rl.core.imports import optional
from offline_rl.data.decoding.source import Source
from offline_rl.data.read_options import Limits

REMEDY = "Copy or download it again, or leave this camera out with --map obs=..."
# FFmpeg also takes playlists, which would make it open other files and addresses.
_CONTAINERS = {"format_whitelist": "mov,mp4,matroska,webm,avi"}
_WORTH_SEEKING = 10.0  # seconds ahead


class Video:
    frame: Any
    following: Any
    """The frame after `frame`, or None at the end."""

    def __init__(self, source: Source, limits: Limits, is_depth: bool) -> None:
        self.name, self.av = source.name, optional("av", "video")
        with contextlib.ExitStack() as stack, self._reporting():
            file = stack.enter_context(source.open_seekable(limits))
            self.container = stack.enter_context(self.av.open(file, "r", options=_CONTAINERS))
            self.stream = self.container.streams.video[0]
            frame_bytes = 3 * self.stream.width * self.stream.height
            limits.check("unpacked_bytes", frame_bytes, f"the size of a frame of {self.name}")
            packets = (packet for packet in self.container.demux(self.stream) if packet.pts is not None)
            self.times = np.sort([float(x.pts * self.stream.time_base) for x in packets if not x.is_discard])
            self.container.seek(0)
            self._start_decoding()
            self.bits = self.frame.format.components[0].bits
            self.has_depth_codes = self.bits > 8 and (is_depth or self.frame.format.name.startswith("gray"))
            self.close = stack.pop_all().close

    def frame_at(self, time: float, tolerance: float) -> np.ndarray:
        """The nearest frame, as `[height, width, 3]` bytes, or as `[height, width, 1]` codes of depth."""
        with self._reporting():
            if not -tolerance <= time - self.frame.time <= _WORTH_SEEKING:
                self.container.seek(int(max(time - tolerance, 0) / self.stream.time_base), stream=self.stream)
                self._start_decoding()
            while self.following is not None and self.following.time + self.frame.time < 2 * time:
                self.frame, self.following = self.following, next(self.frames, None)
            if not abs(self.frame.time - time) <= tolerance:
                fault = "ends" if self.following is None and self.frame.time < time else "has its nearest frame"
                raise DataError(
                    f"the video {self.name} {fault} at {self.frame.time:.3f} s, but a row needs the frame at "
                    f"{time:.3f} s. {REMEDY}"
                )
            if not self.has_depth_codes:
                return self.frame.to_ndarray(format="rgb24")
            plane, order = self.frame.planes[0], ">" if self.frame.format.is_big_endian else "<"
            return np.frombuffer(plane, f"{order}u2").reshape(plane.height, -1, 1)[:, : plane.width].astype(np.uint16)

    def _start_decoding(self) -> None:
        self.frames: Iterator[Any] = self.container.decode(self.stream)
        self.frame, self.following = next(self.frames), next(self.frames, None)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (self.av.FFmpegError, IndexError, StopIteration):
            raise DataError(f"the video {self.name} is damaged, cut off or a Git LFS pointer. {REMEDY}") from None
