"""Pictures whose motion is known, and a way to decode any format that is written."""

import zipfile

import cv2
import numpy as np
from PIL import Image, ImageSequence

from tests.support.files import read_video


def texture(seed, height=96, width=320):
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 8, width // 8, 3), np.uint8)
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)


def pan(offsets, seed=0, width=128):
    """A view that slides over a texture, by pixels."""
    scene = texture(seed)
    size = (width, len(scene))
    moves = (np.array([[1, 0, -offset], [0, 1, 0]], np.float32) for offset in offsets)
    return np.stack([cv2.warpAffine(scene, move, size, flags=cv2.INTER_CUBIC) for move in moves])


def decode(path):
    """The frames, and their seconds in all. Pillow reads the picture formats, and PNG frames have no time."""
    if path.is_dir():
        return np.stack([Image.open(frame) for frame in sorted(path.iterdir())]), None
    if path.suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            return np.stack([Image.open(archive.open(name)) for name in sorted(archive.namelist())]), None
    if path.suffix not in (".gif", ".webp"):
        frames, facts = read_video(path)
        return frames, len(frames) / facts["fps"]
    frames = []
    milliseconds = 0
    with Image.open(path) as image:
        for frame in ImageSequence.Iterator(image):
            frames.append(np.asarray(frame.convert("RGB")))
            milliseconds += frame.info["duration"]
    return np.stack(frames), milliseconds / 1000
