"""The contact sheet, `index.html`. It has no script, and opens straight from the folder."""

from html import escape
from pathlib import Path
from urllib.parse import quote

from mutoscope.batch.manifest import Record
from mutoscope.batch.plan import Item
from mutoscope.media.files import atomic

NAME = "index.html"
_MARK = '<meta name="generator" content="mutoscope batch">'
_HEAD = f"""<!doctype html>
<meta charset="utf-8">
{_MARK}
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="content-security-policy" content="script-src 'none'">
<title>Mutoscope batch</title>
<style>
:root {{ color-scheme: light dark; font: 15px/1.4 system-ui, sans-serif; }}
main {{ display: grid; grid-template-columns: repeat(auto-fill, minmax(260px, 1fr)); gap: 1.2rem; }}
figure {{ margin: 0; overflow-wrap: anywhere; content-visibility: auto; }}
video, .none {{ width: 100%; aspect-ratio: 16 / 9; background: #26262a; border-radius: 6px; }}
.none {{ display: grid; place-items: center; box-sizing: border-box; padding: 1rem; color: #ffb4ab; }}
small {{ display: block; opacity: 0.7; }}
</style>
"""
_PRELOADED = 200  # browsers refuse more than some hundreds of players


def may_write(folder: Path) -> bool:
    path = folder / NAME
    return not path.exists() or (path.is_file() and _MARK.encode() in path.read_bytes()[:500])


def write(folder: Path, entries: list[tuple[Item, Record | None]]) -> None:
    done = sum(record is not None and record["status"] == "completed" for _, record in entries)
    figures = "\n".join(_figure(*entry, preload=n < _PRELOADED) for n, entry in enumerate(entries))
    if may_write(folder):
        with atomic(folder / NAME) as partial:
            page = f"{_HEAD}<h1>{done} of {len(entries)} videos</h1>\n<main>\n{figures}\n</main>\n"
            partial.write_text(page, encoding="utf-8", errors="replace")


def _figure(item: Item, record: Record | None, preload: bool) -> str:
    if record and record["status"] == "completed":
        load = "metadata" if preload else "none"
        picture = f'<video src="./{quote(item.output)}" controls loop muted preload="{load}"></video>'
    else:
        reason = record["error"]["message"] if record else "Not rendered yet"
        picture = f'<div class="none">{escape(reason)}</div>'
    settings = item.settings
    facts = [f"{item.where} · {settings['size']} · {settings['seconds']:.3g} s · seed {settings['seed']}"]
    if record:
        facts += record.get("warnings", [])[:3]
    notes = "".join(f"<small>{escape(fact)}</small>" for fact in facts)
    shots = [shot["prompt"] for shot in settings["shots"] or ()]
    prompts = escape(" → ".join(shots or [settings["prompt"], *settings["prompts"]]))
    return f"<figure>{picture}<figcaption>{prompts}{notes}</figcaption></figure>"
