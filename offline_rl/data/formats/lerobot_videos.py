"""One camera's frames in the videos of a LeRobot folder, encoded as they come."""

import fractions
from pathlib import Path
from typing import Any

import numpy as np

from offline_rl.core.imports import optional

VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
FILES_PER_CHUNK = 1000
VIDEO_MEGABYTES = 200
_SMALLEST_LOSSY = 65
"""The side from which a picture is a camera's. In a smaller one, such as a game's grid, each pixel counts."""


class VideoWriter:
    """Episodes follow each other in a file until it is full."""

    def __init__(self, root: Path, key: str, height: int, width: int, fps: float) -> None:
        self.av, self.root, self.key, self.size, self.fps = optional("av", "video"), root, key, (height, width), fps
        self.rate = fractions.Fraction(fps).limit_denominator(100_000)
        self.is_lossless = min(height, width) < _SMALLEST_LOSSY or bool(height % 2 or width % 2)  # YUV 4:2:0 is even
        self.container: Any = None
        self.files = self.frames = self.written_bytes = 0

    def begin_episode(self, steps: int) -> dict[str, Any]:
        """Gives the columns of `meta/episodes` that say where it lies."""
        if self.container is None or self.written_bytes > VIDEO_MEGABYTES * 2**20:
            self._next_file()
        chunk, file = divmod(self.files - 1, FILES_PER_CHUNK)
        start, stop = (float(frame / self.rate) for frame in (self.frames, self.frames + steps))
        place = {"chunk_index": chunk, "file_index": file, "from_timestamp": start, "to_timestamp": stop}
        return {f"videos/{self.key}/{name}": value for name, value in place.items()}

    def add(self, pictures: np.ndarray) -> None:
        """`[N, height, width, 3]` bytes."""
        for picture in pictures:
            frame = self.av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), format="rgb24")
            frame.pts, self.frames = self.frames, self.frames + 1
            self._store(frame)

    def close(self) -> None:
        if self.container is not None:
            container, self.container = self.container, None
            with container:
                container.mux(self.stream.encode())

    @property
    def info(self) -> dict[str, Any]:
        """For the camera's entry in `meta/info.json`."""
        pixel_format = "gbrp" if self.is_lossless else "yuv420p"
        stated = {"height": self.size[0], "width": self.size[1], "codec": "h264", "pix_fmt": pixel_format}
        stated |= {"fps": self.fps, "channels": 3}
        return {f"video.{name}": value for name, value in stated.items()} | {"has_audio": False, "is_depth_map": False}

    def _store(self, frame: Any) -> None:
        for packet in self.stream.encode(frame):
            self.written_bytes += packet.size
            self.container.mux(packet)

    def _next_file(self) -> None:
        self.close()
        chunk, file = divmod(self.files, FILES_PER_CHUNK)
        path = self.root / VIDEO_PATH.format(video_key=self.key, chunk_index=chunk, file_index=file)
        path.parent.mkdir(parents=True, exist_ok=True)
        codec, pixel_format, quality = ("libx264rgb", "rgb24", 0) if self.is_lossless else ("libx264", "yuv420p", 18)
        # Training draws single frames at random, so every second one is a key frame, as in LeRobot's own videos.
        options = {"crf": str(quality), "g": "2", "bf": "0", "preset": "veryfast"}
        self.container = self.av.open(str(path.absolute()), "w", format="mp4")
        self.stream = self.container.add_stream(codec, rate=self.rate, options=options)
        self.stream.height, self.stream.width, self.stream.pix_fmt = *self.size, pixel_format
        self.files, self.frames, self.written_bytes = self.files + 1, 0, 0
