"""Videos to give as input."""

import subprocess

import imageio_ffmpeg
import numpy as np
import torch

from training.scenes import Scene, draw

RED_BALL = Scene("red", "ball", "right", "black")


def ffmpeg(*arguments, data=None):
    subprocess.run([imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", "-y", *map(str, arguments)], input=data, check=True)


def write_lossless(path, frames, rate=16, options=("-c:v", "png")):
    height, width = frames.shape[1:3]
    raw = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{width}x{height}", "-r", rate, "-i", "-"]
    ffmpeg(*raw, *options, path, data=frames.tobytes())
    return path


def random_frames(count, height=32, width=32, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, height, width, 3), np.uint8)


def scene_frames(count, scene=RED_BALL):
    """As the demo was trained on."""
    video = draw(scene, torch.tensor([20.0, 32.0]), scene.palette, count)
    return ((video.permute(1, 2, 3, 0) + 1) * 127.5).round().byte().numpy()
