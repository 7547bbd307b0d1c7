"""Flags that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

Output = Annotated[Path, typer.Option("--output", "-o", help="The MP4 to write.")]
Report = Annotated[Path | None, typer.Option(help="Also write the report, as JSON.")]
Plot = Annotated[Path | None, typer.Option(help="Also plot each clip's drift, as PNG, SVG or PDF.")]
Flags = dict[str, tuple[Any, str, str]]  # field: type, flag, help

MODEL: Flags = {"model": (str, "--model", "Alias, hub id or folder. See `mutoscope models`.")}
REQUEST: Flags = {
    **MODEL,
    "prompts": (list[str], "--then", "The next clip's prompt. Repeats; the last one carries on."),
    "negative_prompt": (str, "--negative-prompt", "What to steer away from."),
    "size": (str, "--size", "WIDTHxHEIGHT, both even."),
    "seconds": (float, "--seconds", "Length in seconds."),
    "num_frames": (int, "--frames", "Length in frames."),
    "fps": (float, "--fps", "Playback rate."),
    "seed": (int, "--seed", "Drawn and reported when unset."),
    "num_inference_steps": (int, "--steps", "Denoising steps."),
    "guidance_scale": (float, "--guidance", "Guidance scale; 1 turns it off."),
    "guidance_scale_2": (float, "--guidance-2", "The low-noise expert's guidance scale."),
    "flow_shift": (float, "--flow-shift", "Shift of the noise schedule."),
    "sampler": (str, "--sampler", "checkpoint, euler or renoise."),
    "input_reference": (str, "--image", "The first frame."),
    "last_image": (str, "--last-image", "The last frame."),
    "lora": (list[str], "--lora", "NAME[:SCALE][:high|low]: a file, or a name in --lora-dir. Repeats."),
    "step_cache": (bool, "--step-cache", "Skip steps that change little."),
    "attention": (str, "--attention", "auto, dense or sparse."),
    "density": (float, "--density", "Share of query-key pairs computed exactly. Default 0.125."),
    "attention_tolerance": (float, "--attention-tolerance", "Give more budget to heads whose error is above this."),
    "drift_correction": (float, "--drift-correction", "From 0 (off) to 1, the default."),
}
LORA_DIR: Flags = {"lora_dir": (Path, "--lora-dir", "A folder of LoRAs that requests may name.")}
LOADING: Flags = {
    "dtype": (str, "--dtype", "float32, bfloat16 or float16."),
    "offload": (str, "--offload", "auto, none, model or block."),
    "fp8": (bool, "--fp8", "Store the transformer's weights in fp8."),
    "tiled_decode": (bool, "--tiled-decode", "Always decode in tiles."),
    "compile": (bool, "--compile", "Use torch.compile."),
    "dense_backend": (str, "--dense-backend", "auto, flash, cudnn, efficient, math or xformers."),
    **LORA_DIR,
}
DEVICES: Flags = {"devices": (str, "--devices", "Such as cuda:0,cuda:1 or cpu,cpu. Default every GPU.")}
ENGINE: Flags = {"device": (str, "--device", "cpu, cuda or cuda:N."), **LOADING}


def without(flags: Flags, *fields: str) -> Flags:
    return {field: flag for field, flag in flags.items() if field not in fields}


def with_flags(**groups: Flags) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add each group's flags to a command. Those that were given arrive as a dict, under the group's name."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def wrapper(**values: Any) -> None:
            taken = {group: {field: values.pop(field) for field in flags} for group, flags in groups.items()}
            given = {group: {k: v for k, v in found.items() if v not in (None, [])} for group, found in taken.items()}
            command(**values, **given)

        own = [p for name, p in inspect.signature(command).parameters.items() if name not in groups]
        added = [
            inspect.Parameter(
                field,
                inspect.Parameter.KEYWORD_ONLY,
                default=None,
                annotation=Annotated[kind | None, typer.Option(flag, help=text, show_default=False)],
            )
            for flags in groups.values()
            for field, (kind, flag, text) in flags.items()
        ]
        wrapper.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {p.name: p.annotation for p in own + added}
        return wrapper

    return decorate
