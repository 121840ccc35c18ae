"""The page's HTML. Every function escapes the text that it is given."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from html import escape

import numpy as np
from PIL import Image

from decab_jax.reporting.canvas import Plot
from decab_jax.reporting.galleries import Grid
from decab_jax.reporting.tables import Table

_TYPES = {"png": "image/png", "pdf": "application/pdf"}
_FORMATS = {"md": "Markdown", "csv": "CSV", "tex": "LaTeX", "png": "PNG", "pdf": "PDF"}
_CSS = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1150px; margin: 2em auto; padding: 0 1em;
       color: #1a1a1a; background: white; overflow-wrap: break-word }
h2 { margin-top: 2em; border-bottom: 1px solid #ccc } h3 { margin: 1.8em 0 .2em } h4 { margin: 1em 0 .4em }
.wide { overflow-x: auto } table { border-collapse: collapse; font-size: 14px }
th, td { padding: .25em .7em; text-align: left; border-bottom: 1px solid #ddd; vertical-align: top }
.number { text-align: right; font-variant-numeric: tabular-nums } td.number { white-space: nowrap }
figure { margin: 0 } figure > img { max-width: 100% } .note, figcaption { color: #555; font-size: 13px }
.note a { margin-right: .6em } summary { cursor: pointer; margin: .4em 0 }
.grid { display: grid; grid-template-columns: repeat(8, minmax(0, 1fr)); gap: 8px }
.grid img { width: 100%; image-rendering: pixelated }
.grid figcaption { font-size: 11px; line-height: 1.3; white-space: pre-line; overflow-wrap: anywhere }
"""


def document(title: str, body: Iterable[str]) -> str:
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    head = (
        f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{policy}">'
        f'<meta name="viewport" content="width=device-width">'
        f"<title>{escape(title)}</title><style>{_CSS}</style>"
    )
    return "\n".join([f'<!doctype html><html lang="en"><head>{head}</head><body>', *body, "</body></html>\n"])


def heading(level: int, text: str) -> str:
    return f"<h{level}>{escape(text)}</h{level}>"


def note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'


def bullets(entries: Iterable[tuple[str, str]]) -> str:
    return "<ul>" + "".join(f"<li><b>{escape(x)}:</b> {escape(text)}</li>" for x, text in entries) + "</ul>"


def folded(title: str, markup: Iterable[str], is_open: bool = False) -> str:
    return f"<details{' open' * is_open}><summary>{escape(title)}</summary>{''.join(markup)}</details>"


def table(contents: Table) -> str:
    def row(tag: str, cells: Sequence[object]) -> str:
        kinds = (' class="number"' * contents.is_numeric(place) for place in range(len(cells)))
        pairs = zip(kinds, cells, strict=True)
        return "<tr>" + "".join(f"<{tag}{kind}>{escape(str(cell))}</{tag}>" for kind, cell in pairs) + "</tr>"

    rows = [row("th", contents.columns), *(row("td", cells) for cells in contents.rows)]
    return f'<div class="wide"><table>{"".join(rows)}</table></div>'


def downloads(name: str, files: Mapping[str, bytes]) -> str:
    """`files` are by suffix."""
    links = (
        f'<a download="{escape(name)}.{suffix}" href="{_address(suffix, data)}">{_FORMATS[suffix]}</a>'
        for suffix, data in files.items()
    )
    return f'<p class="note">Save as {" ".join(links)}</p>'


def figure(plot: Plot, name: str, files: Mapping[str, bytes]) -> str:
    width = round(100 * plot.figure.get_figwidth())
    image = f'<img alt="{escape(plot.title)}" width="{width}" src="{_address("png", files["png"])}">'
    return f"{heading(3, plot.title)}{note(plot.caption)}<figure>{image}</figure>{downloads(name, files)}"


def grid(images: Grid) -> str:
    tiles = (
        f'<figure><img alt="" src="{_address("png", _png(pixels))}">'
        f"<figcaption>{escape(text)}</figcaption></figure>"
        for pixels, text in images.tiles
    )
    return f'{heading(4, images.title)}<div class="grid">{"".join(tiles)}</div>'


def _png(pixels: np.ndarray) -> bytes:
    image = Image.fromarray(pixels)
    image.thumbnail((128, 128))
    image.save(file := io.BytesIO(), "png")
    return file.getvalue()


def _address(suffix: str, data: bytes) -> str:
    return f"data:{_TYPES.get(suffix, 'text/plain;charset=utf-8')};base64,{base64.b64encode(data).decode()}"
