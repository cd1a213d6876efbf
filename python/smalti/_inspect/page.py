"""A report as one HTML page that needs no other file. All text goes through `escape`, and none into the script."""

from __future__ import annotations

import base64
import hashlib
import pathlib
import re
from collections.abc import Iterator
from html import escape

from . import plot
from .facts import Kernel
from .launches import Place, spell
from .report import ACCESS_COLUMNS, Section

_MOST_LINES = 20_000
#: Gaps between the lines that have code are shown up to this length.
_LONGEST_GAP = 12


def as_html(command: str, sections: list[Section], notes: list[str]) -> str:
    style, script = (pathlib.Path(__file__).with_name(f"page.{kind}").read_text("utf-8") for kind in ("css", "js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    numbered = list(enumerate(sections, 1))
    body = [f"<h1>smalti explain <code>{escape(command)}</code></h1>", *(f"<p>{escape(it)}</p>" for it in notes)]
    body.append(f'<div class="overview"><ol>{"".join(_entry(*pair) for pair in numbered)}</ol>')
    for device in dict.fromkeys(section.device for section in sections if section.roof):
        figure = plot.roofline([pair for pair in numbered if pair[1].device == device])
        body.append(f"<figure>{figure}<figcaption>The measured roofline of {escape(device)}</figcaption></figure>")
    body += ["</div>", *(_section(*pair) for pair in numbered)]
    head = (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f"<title>smalti explain {escape(command)}</title><style>{style}</style>"
    )
    return "\n".join([head, *body, f"<script>{script}</script></html>\n"])


def _entry(number: int, section: Section) -> str:
    causes = ", ".join(dict.fromkeys(advice.cause for advice in section.advice))
    return f'<li><a href="#kernel-{number}">{escape(section.kernel.name)}</a> <span>{escape(causes)}</span></li>'


def _prose(text: str) -> str:
    return re.sub("`([^`]*)`", r"<code>\1</code>", escape(text))


def _link(kernel: Kernel, place: Place | None) -> str:
    """The attribute that all things about one source line share."""
    return f' data-line="{kernel.files.index(place[0])}:{place[1]}"' if place and place[0] in kernel.files else ""


def _section(number: int, section: Section) -> str:
    kernel = section.kernel
    facts = "".join(f"<dt>{name}</dt><dd>{_prose(text)}</dd>" for name, text in section.facts)
    rows = ["<tr>" + "".join(f"<th>{name}</th>" for name in ACCESS_COLUMNS) + "</tr>"]
    for place, cells in section.accesses:
        rows.append(f"<tr{_link(kernel, place)}>{''.join(f'<td>{escape(cell)}</td>' for cell in cells)}</tr>")
    advice = "".join(
        f'<div class="advice"{_link(kernel, place)}><b>{escape(cause)}</b> {escape(spell(place)) if place else ""}'
        f"<br>{_prose(evidence)}<br><i>{_prose(remedy)}</i></div>"
        for cause, place, evidence, remedy in section.advice
    )
    code = list(_ptx(kernel, kernel.block.ptx) if kernel.block else _tile_ir(kernel))
    listing = [f"<div{_link(kernel, place)}>{escape(text)}</div>" for place, text in code[:_MOST_LINES]]
    if len(code) > _MOST_LINES:
        listing.append(f'<div class="gap">{len(code) - _MOST_LINES:,} more lines</div>')
    source = "".join(_source(section, {place for place, _ in code if place}))
    return (
        f'<section id="kernel-{number}"><h2>{number}. {escape(section.title)}</h2>'
        f'<div class="pair"><dl>{facts}</dl><table>{"".join(rows)}</table></div>{advice}'
        f'<div class="pair"><div><h3>Source: click a line</h3><div class="pane source">{source}</div></div>'
        f'<div><h3>{"PTX" if kernel.block else "Tile IR"}</h3><div class="pane code">{"".join(listing)}</div></div>'
        "</div></section>"
    )


def _ptx(kernel: Kernel, ptx: str) -> Iterator[tuple[Place | None, str]]:
    """Each line of the code, with the place that it comes from."""
    runs = re.split(r"(?m)^\.loc (\d+) (\d+) 0\n", ptx.partition("\n.file ")[0])
    yield from ((None, line) for line in runs[0].splitlines())
    for file, line, run in zip(runs[1::3], runs[2::3], runs[3::3], strict=True):
        known = 0 < int(file) <= len(kernel.files)
        yield from (((kernel.files[int(file) - 1], int(line)) if known else None, text) for text in run.splitlines())


def _tile_ir(kernel: Kernel) -> Iterator[tuple[Place | None, str]]:
    for line in kernel.tile_ir.splitlines():
        if found := re.fullmatch(r"(.*) @(\d+):(\d+):\d+(.*)", line):
            yield (kernel.files[int(found[2])], int(found[3])), found[1] + found[4]
        elif not line.startswith("file "):
            yield None, line


def _source(section: Section, with_code: set[Place]) -> Iterator[str]:
    """The lines that have code, and those around them."""
    kernel, flagged = section.kernel, {advice.place for advice in section.advice}
    for file, lines in kernel.sources.items():
        used = {line for name, line in with_code if name == file and 0 < line <= len(lines)}
        shown = {near for line in used for near in range(max(line - 3, 1), line + 1)}
        for line in used:
            shown.update(range(line, max((at for at in used if at <= line + _LONGEST_GAP), default=0)))
        for line in sorted(shown):
            if line - 1 not in shown:
                yield f'<div class="gap">{escape(spell((file, line)))}</div>'
            link = _link(kernel, (file, line)) + ' tabindex="0"' if line in used else ""
            mark = ' class="flagged"' if (file, line) in flagged else ""
            yield f"<div{link}{mark}><span>{line}</span>{escape(lines[line - 1])}</div>"
