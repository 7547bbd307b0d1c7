import subprocess
import sys
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest

ROOT = Path(__file__).parents[2]


def shared(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"{name} is other people's data, and is not beside this checkout")
    return path


def read_video(path):
    """Decoded frames, and ffmpeg's facts about the file."""
    reader = imageio_ffmpeg.read_frames(
        str(path), output_params=["-sws_flags", "accurate_rnd+full_chroma_int", "-fps_mode", "passthrough"]
    )
    facts = next(reader)
    width, height = facts["size"]
    return np.stack([np.frombuffer(frame, np.uint8).reshape(height, width, 3) for frame in reader]), facts


def mutoscope(*args, **options):
    command = [sys.executable, "-m", "mutoscope", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
