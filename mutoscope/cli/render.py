import json
from pathlib import Path
from typing import Annotated, Any

import typer

from mutoscope.cli.flags import ENGINE, REQUEST, Output, with_flags


@with_flags(fields=REQUEST, engine=ENGINE)
def render(
    prompt: str,
    fields: dict[str, Any],
    engine: dict[str, Any],
    output: Output = Path("video.mp4"),
    report: Annotated[Path | None, typer.Option(help="Also write the report, as JSON.")] = None,
) -> None:
    """Render one video, and print its path."""
    from mutoscope.cli.local import load_engine, plan, progress_bar, summarise
    from mutoscope.media.files import prepare_output
    from mutoscope.media.mp4 import record

    request = plan({"prompt": prompt, **fields}, engine)
    for path in filter(None, (output, report)):
        prepare_output(path)
    events = load_engine(request.model, engine).generate(request)
    with progress_bar() as advance:
        result = record(events, output, (request.width, request.height), request.fps, advance)
    if report:
        report.write_text(json.dumps(result, indent=2) + "\n")
    summarise(result)
    print(output)
