from pathlib import Path
from typing import Annotated, Any

import typer

from mutoscope.cli import flags
from mutoscope.cli.flags import ENGINE, REQUEST, Plot, Report, with_flags
from mutoscope.cli.render import From, NamedOutput, With, Without
from mutoscope.errors import RequestError


@with_flags(fields=flags.without(REQUEST, "input_reference", "shots"), engine=ENGINE)
def extend(
    video: Path,
    prompt: Annotated[str | None, typer.Argument(help="What follows.", show_default=False)] = None,
    *,
    fields: dict[str, Any],
    engine: dict[str, Any],
    output: NamedOutput = None,
    report: Report = None,
    plot: Plot = None,
    earlier: From = None,
    files: With = None,
    without: Without = None,
) -> None:
    """Continue a video by --seconds, by default as extended.mp4. The result keeps its size, rate, colours and sound."""
    from mutoscope.cli.local import Outputs, checked, default_output, render_to
    from mutoscope.cli.repeating import Repeat
    from mutoscope.extend.origin import follow_file

    fields = {"prompt": prompt, **fields}
    repeat = None
    if earlier:
        repeat = Repeat(earlier, engine, files or [], without or [])
        fields = repeat.fields(fields, extending=video)
        engine = repeat.flags
    elif files or without:
        raise RequestError("--with and --without go with --from")
    spec, request = checked(fields, engine)
    output = output or default_output("extended", request, earlier)
    request, continuation = follow_file(spec, request, video, output)
    made = render_to(Outputs(output, report, plot), spec, request, engine, continuation)
    if repeat:
        repeat.compare(made)
