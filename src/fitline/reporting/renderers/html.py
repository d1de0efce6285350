"""Rendering of the report as one self-contained HTML file, with embedded figures."""

import base64
import html
import struct
from collections.abc import Callable, Iterator, Sequence
from importlib.resources import files
from urllib.parse import quote

from fitline.reporting import document as doc
from fitline.reporting.renderers.mathml import to_mathml
from fitline.results.naming import sanitize_text

_CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def to_html(title: str, blocks: Sequence[doc.Block], read_image: Callable[[str], bytes]) -> Iterator[str]:
    """Yield the HTML page in chunks, so that a large project's figures are not all in memory at once.

    `read_image` returns the PNG bytes for an image's path.
    """
    stylesheet = files(__package__).joinpath("report.css").read_text("utf-8")
    contents_items = "".join(
        f'<li class="level{block.level}">{_render_text(doc.AnchorLink(block.text, block.anchor))}</li>'
        for block in blocks
        if isinstance(block, doc.Heading) and block.anchor
    )
    yield (
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">\n'
        f'<link rel="icon" href="data:,">\n<title>{_escape_html(title)}</title>\n'
        f"<style>\n{stylesheet}</style>\n</head>\n<body>\n"
        f'<nav id="contents" aria-label="Contents"><p>Contents</p><ul>{contents_items}</ul></nav>\n'
        '<a class="to-contents" href="#contents">Contents</a>\n<main>\n'
    )
    for block in blocks:
        yield _render_block(block, read_image) + "\n"
    yield "</main>\n</body>\n</html>\n"


def _render_block(block: doc.Block, read_image: Callable[[str], bytes]) -> str:
    """Return the HTML of `block`, with images embedded as data URLs."""
    match block:
        case doc.Heading(level, text, anchor):
            id_attribute = f' id="{_escape_html(anchor)}"' if anchor else ""
            return f"<h{level}{id_attribute}>{_escape_html(text)}</h{level}>"
        case doc.Paragraph(text):
            return f"<p>{_render_text(text)}</p>"
        case doc.Notice(text):
            return f'<p class="notice">{_render_text(text)}</p>'
        case doc.Quote(text):
            return f"<blockquote>{_render_text(text)}</blockquote>"
        case doc.Formula(text):
            return f'<div class="formula">{to_mathml(text, is_block=True)}</div>'
        case doc.ItemList(items, start):
            entries = "".join(f"<li>{_render_list_item(item, read_image)}</li>" for item in items)
            return f"<ul>{entries}</ul>" if start is None else f'<ol start="{start}">{entries}</ol>'
        case doc.Table(header, rows, _, footer_row_count):
            lines = [_render_table_row("td", row, block.column_alignments) for row in rows]
            footer_start = len(rows) - footer_row_count
            body = "".join(
                "<tbody>\n" + "\n".join(part) + "\n</tbody>"
                for part in (lines[:footer_start], lines[footer_start:])
                if part
            )
            header_row = _render_table_row("th", header, block.column_alignments)
            return f'<div class="table"><table><thead>{header_row}</thead>{body}</table></div>'
        case doc.Verbatim(text, wrap):
            opening_tag = '<pre class="wrap">' if wrap else "<pre>"
            return f"{opening_tag}{_escape_html(text.rstrip())}</pre>"
        case doc.Image(path, alt, caption):
            png = read_image(path)
            width, height = struct.unpack(">II", png[16:24])
            source = "data:image/png;base64," + base64.b64encode(png).decode()
            image = f'<img alt="{_escape_html(alt)}" width="{width}" height="{height}" src="{source}">'
            figcaption = f"<figcaption>{_escape_html(caption)}</figcaption>" if caption else ""
            return f"<figure>{image}{figcaption}</figure>"
        case doc.Details():
            return _render_block(doc.Collapsible(block.label, block.blocks), read_image)
        case doc.Collapsible(title, blocks):
            content = "\n".join(_render_block(part, read_image) for part in blocks)
            return f"<details><summary>{_escape_html(title)}</summary>\n{content}\n</details>"


def _render_list_item(item: doc.Text | doc.NestedItem, read_image: Callable[[str], bytes]) -> str:
    """Return the HTML inside one <li> element."""
    if isinstance(item, doc.NestedItem):
        return _render_text(item.text) + "".join(_render_block(block, read_image) for block in item.blocks)
    return _render_text(item)


def _render_table_row(cell_tag: str, cells: Sequence[doc.Text], alignments: str) -> str:
    """Return a <tr> element whose cells have the tag `cell_tag` and the `alignments` (l, c or r)."""
    opening_tags = {"l": f'<{cell_tag} class="l">', "c": f'<{cell_tag} class="c">', "r": f"<{cell_tag}>"}
    joined = "".join(
        f"{opening_tags[alignment]}{_render_text(cell)}</{cell_tag}>"
        for cell, alignment in zip(cells, alignments, strict=True)
    )
    return f"<tr>{joined}</tr>"


def _render_text(text: doc.Text) -> str:
    """Return inline `text` as escaped HTML."""
    match text:
        case str():
            return _escape_html(text)
        case doc.Code(content):
            return f"<code>{_escape_html(content)}</code>"
        case doc.Strong(content):
            return f"<strong>{_escape_html(content)}</strong>"
        case doc.AnchorLink(content, anchor):
            return f'<a href="#{_escape_html(anchor)}">{_escape_html(content)}</a>'
        case doc.Emphasis(content):
            return f"<em>{_escape_html(content)}</em>"
        case doc.Math(content):
            return to_mathml(content, is_block=False)
        case doc.FileLink(content, path):
            return f'<a href="{quote(path)}">{_escape_html(content)}</a>'
        case doc.WebLink(content, address):
            return f'<a href="{_escape_html(address)}">{_escape_html(content)}</a>'
    return "".join(map(_render_text, doc.flatten_spans(text)))


def _escape_html(text: str) -> str:
    """Sanitize control characters in `text` and escape it for HTML."""
    return html.escape(sanitize_text(text))
