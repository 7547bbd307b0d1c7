"""Planning time against rows, and a batch beside the same renders on a loaded engine."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.measure import CPU, describe, seconds
from mutoscope import Engine, Video, VideoRequest
from training.scenes import SCENES


def run(*arguments: object) -> float:
    return seconds(partial(subprocess.run, [sys.executable, *map(str, arguments)], check=True, capture_output=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print(describe(CPU))
    with tempfile.TemporaryDirectory() as name:
        folder, command = Path(name), ("-m", "mutoscope", "batch", "--model", "demo", "--devices", "cpu")
        for count in (1, 10_000, 40_000):
            rows = (f'"{SCENES[n % 96].prompt}, take {n}",{n},{1 + n % 7},shot {n}\n' for n in range(count))
            (folder / "plan.csv").write_text("prompt,seed,seconds,note\n" + "".join(rows))
            taken = statistics.median(run(*command, folder / "plan.csv", "--dry-run") for _ in range(3))
            print(f"planning {count} rows, the whole command: {taken:.2f} s")

        prompts, engine, ratios = [scene.prompt for scene in SCENES[:50]], Engine.load("demo", device="cpu"), []
        (folder / "prompts.txt").write_text("\n".join(prompts))
        engine.render(VideoRequest(prompt="a warm-up"))
        for number in range(rounds):
            # Without the interpreter's tear-down, which the batch's process is spared too.
            load = run("-c", "import os, mutoscope; mutoscope.Engine.load('demo', device='cpu'); os._exit(0)")
            rendering = saving = 0.0
            for prompt in prompts:
                videos: list[Video] = []
                rendering += seconds(lambda: videos.append(engine.render(VideoRequest(prompt=prompt))))  # noqa: B023
                saving += seconds(partial(videos[0].save, folder / "one.mp4"))
            batch = run(*command, folder / "prompts.txt", "-o", folder / str(number))
            ratios.append((batch / (load + rendering), batch / (load + rendering + saving)))
            print(
                f"batch {batch:.1f} s; one load {load:.1f} s, 50 renders {rendering:.1f} s, saving them {saving:.1f} s"
            )
    bare, saved = (statistics.median(column) for column in zip(*ratios, strict=True))
    print(f"{bare:.3f}x the load and renders; {saved:.3f}x with the saving too")


if __name__ == "__main__":
    main()
