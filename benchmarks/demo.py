"""How often the demo model draws what is asked, judged from the pixels of 48 prompts, and how long a clip takes."""

import argparse
import random
import statistics
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from benchmarks.measure import CPU, describe, seconds
from mutoscope import Engine, Video, VideoRequest
from mutoscope.media.quality import psnr
from training.judge import judge
from training.scenes import SCENES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2026)
    parser.add_argument("--sheet", type=Path, help="write the first clips here as a picture: dense, then sparse")
    args = parser.parse_args()
    engine, rng = Engine.load("demo", device="cpu"), random.Random(args.seed)
    cases = [(scene, rng.randrange(2**31)) for scene in rng.sample(SCENES, 48)]
    print(describe(CPU))
    modes: tuple[Literal["dense", "sparse"], ...] = ("dense", "sparse")
    videos: dict[str, list[Video]] = {mode: [] for mode in modes}

    def render(request: VideoRequest) -> None:
        videos[request.attention].append(engine.render(request))

    for mode in modes:
        times = [
            seconds(partial(render, VideoRequest(prompt=s.prompt, seed=seed, attention=mode))) for s, seed in cases
        ]
        pairs = [(judge(video.frames).scene, scene) for video, (scene, _) in zip(videos[mode], cases, strict=True)]
        right = sum((seen.colour, seen.direction) == (asked.colour, asked.direction) for seen, asked in pairs)
        whole = sum(seen == asked for seen, asked in pairs)
        print(f"{mode:7} colour and direction {right}/48, all four {whole}/48, median {statistics.median(times):.2f} s")
    both = list(zip(videos["dense"], videos["sparse"], strict=True))
    print(f"sparse against dense: median {statistics.median(psnr(a.frames, b.frames) for a, b in both):.1f} dB")
    if args.sheet:
        rows = [np.hstack([frame for video in pair for frame in video.frames[::4]]) for pair in both[:12]]
        Image.fromarray(np.vstack(rows)).save(args.sheet)


if __name__ == "__main__":
    main()
