from pathlib import Path
from typing import Annotated, Any

import typer

from mutoscope.cli.flags import ENGINE, REQUEST, Plot, Prompt, Report, with_flags
from mutoscope.errors import RequestError

_OUTPUT_HELP = "The file: .mp4, .webm, .mov, .gif or .webp; or .png or .zip, for frames in a folder or a zip."
NamedOutput = Annotated[Path | None, typer.Option("--output", "-o", help=_OUTPUT_HELP, show_default=False)]
From = Annotated[
    Path | None, typer.Option("--from", help="Take the defaults from a video that Mutoscope made, or from a report.")
]
With = Annotated[
    list[Path] | None, typer.Option("--with", help="An image or video that the one in --from was made with. Repeats.")
]
Without = Annotated[list[str] | None, typer.Option(help="A field of --from to leave out, such as lora. Repeats.")]


@with_flags(fields=REQUEST, engine=ENGINE)
def render(
    *,
    prompt: Prompt = None,
    fields: dict[str, Any],
    engine: dict[str, Any],
    output: NamedOutput = None,
    report: Report = None,
    plot: Plot = None,
    earlier: From = None,
    files: With = None,
    without: Without = None,
) -> None:
    """Render one video, by default to video.mp4, and print its path.

    Run again, it resumes, or renders only the shots that changed.
    """
    from mutoscope.cli.local import Outputs, checked, default_output, render_to
    from mutoscope.cli.repeating import Repeat

    fields = {"prompt": prompt, **fields}
    repeat = None
    if earlier:
        repeat = Repeat(earlier, engine, files or [], without or [])
        fields = repeat.fields(fields)
        engine = repeat.flags
    elif files or without:
        raise RequestError("--with and --without go with --from")
    spec, request = checked(fields, engine)
    output = output or default_output("video", request, earlier)
    clips = repeat.clips(output) if repeat else None
    made = render_to(Outputs(output, report, plot), spec, request, engine, clips=clips)
    if repeat:
        repeat.compare(made)
