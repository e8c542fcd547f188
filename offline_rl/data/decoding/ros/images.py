"""The pictures in `sensor_msgs/Image` and `sensor_msgs/CompressedImage`."""

import struct
from typing import Any

import numpy as np

from offline_rl.core.errors import DataError
from offline_rl.data.decoding.pictures import encoded_pictures
from offline_rl.data.read_options import Limits

TYPES = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage")
_RGB, _BGR = [0, 1, 2], [2, 1, 0]
_ENCODINGS = {  # the dtype, the numbers in a pixel, and those to keep
    **{"rgb8": ("u1", 3, _RGB), "rgba8": ("u1", 4, _RGB), "bgr8": ("u1", 3, _BGR), "bgra8": ("u1", 4, _BGR)},
    **{"mono8": ("u1", 1, [0]), "8UC1": ("u1", 1, [0]), "8UC3": ("u1", 3, _RGB), "mono16": ("u2", 1, [0])},
    **{"16UC1": ("u2", 1, [0]), "32FC1": ("f4", 1, [0])},
    **dict.fromkeys(("yuv422", "uyvy"), ("u1", 2, [1, 0])),
    **dict.fromkeys(("yuv422_yuy2", "yuyv"), ("u1", 2, [0, 1])),
}
_MILLIMETRES = {"16UC1": 1, "32FC1": 1000}
"""In a unit of each encoding of depth, by REP 118."""
_BT601 = np.array([[1.164, 1.164, 1.164], [0, -0.392, 2.017], [1.596, -0.813, 0]], np.float32)
_DEPTH_HEADER = struct.Struct("<iff")


def decoded(image: Any, limits: Limits) -> np.ndarray:
    """`[height, width, channels]`: RGB, grey, or depth in `float32` millimetres with 0 for no reading."""
    is_raw = image.__msgtype__ == TYPES[0]
    encoding = image.encoding if is_raw else image.format.partition(";")[0].strip()
    picture = _raw(image) if is_raw else _compressed(image, encoding, limits)
    if encoding not in _MILLIMETRES:
        return picture
    return np.nan_to_num(picture.astype(np.float32) * _MILLIMETRES[encoding], posinf=0, neginf=0)


def _raw(image: Any) -> np.ndarray:
    if image.encoding not in _ENCODINGS:
        raise DataError(f"its pictures are in {image.encoding}. Convert them to one of {', '.join(_ENCODINGS)}")
    kind, channels, kept = _ENCODINGS[image.encoding]
    dtype = np.dtype((">" if image.is_bigendian else "<") + kind)
    row_bytes = image.width * channels * dtype.itemsize
    if not 0 < row_bytes <= image.step or not 0 < image.height * image.step <= len(image.data):
        raise DataError(f"a picture has {len(image.data):,} bytes, too few for {image.height} by {image.width} pixels")
    rows = image.data[: image.height * image.step].reshape(image.height, -1)[:, :row_bytes]
    pixels = np.ascontiguousarray(rows).view(dtype).reshape(image.height, image.width, channels)[..., kept]
    return _from_yuv(pixels) if channels == 2 else pixels.astype(kind, order="C")


def _from_yuv(pixels: np.ndarray) -> np.ndarray:
    """Each pixel has its brightness, and in turns the U and the V that it shares with its neighbour."""
    colours = pixels[..., 1].reshape(len(pixels), -1, 2).repeat(2, axis=1)
    yuv = np.dstack([pixels[..., 0], colours]) - np.array([16, 128, 128], np.float32)
    return np.rint(yuv @ _BT601).clip(0, 255).astype(np.uint8)


def _compressed(image: Any, encoding: str, limits: Limits) -> np.ndarray:
    data, has_header = image.data.tobytes(), "compressedDepth" in image.format
    if not encoded_pictures.is_encoded(file := data[_DEPTH_HEADER.size * has_header :]):
        raise DataError(f"its pictures are in '{image.format}', and are no JPEG or PNG files. Republish them as those")
    picture = np.atleast_3d(encoded_pictures.decode(file, limits))[..., :3]
    if has_header and encoding == "32FC1":  # it holds inverse depths
        _, scale, offset = _DEPTH_HEADER.unpack_from(data)
        return np.divide(scale, picture - offset, out=np.zeros(picture.shape), where=picture > 0)
    return picture[..., ::-1] if "compressed rgb" in image.format else picture  # OpenCV took it for BGR
