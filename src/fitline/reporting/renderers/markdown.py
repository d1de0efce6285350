"""Rendering of the report as GitHub-flavored Markdown."""

import html
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from urllib.parse import quote

from fitline.reporting import document as doc
from fitline.results.naming import sanitize_text

# An underscore between letters is inert, and is left alone so that names stay readable in the source.
_SPECIAL_CHARACTER = re.compile(r"[\\`*\[\]<>|&$~#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_BLOCK_START = re.compile(r"^(\d*)([-+=.)])(?=\s|$|[-=])")
_LINE_END = re.compile(r"\r\n?|\n")
_TEX_COMMENT = re.compile(r"(\\.)|%.*\n")
_WHITESPACE = re.compile(r"\s+")
# A viewer without math support must not find a tag, link or table cell inside a formula.
_TEX_REPLACEMENTS = frozendict({"<": r"\lt ", ">": r"\gt ", "](": "] (", r"\|": r"\Vert ", "|": r"\vert ", "`": "'"})
_ALIGNMENT_MARKERS = frozendict(l=":--", c=":-:", r="--:")
MAIN_PAGE = "report.md"


def render_markdown_pages(blocks: Sequence[doc.Block]) -> Iterator[tuple[str, str]]:
    """Yield (path, Markdown) for the main report and for each details page."""
    yield MAIN_PAGE, to_markdown(blocks)
    for block in blocks:
        if isinstance(block, doc.Details):
            page = _PageRenderer(posixpath.dirname(block.path))
            back_link = f"[Back to the report]({page.get_relative_url(MAIN_PAGE)}#{quote(block.parent_anchor)})"
            heading = page.render_block(doc.Heading(1, block.title))
            yield block.path, f"{heading}\n\n{back_link}\n\n{page.render_blocks(block.blocks)}"


def to_markdown(blocks: Sequence[doc.Block]) -> str:
    """Return the Markdown of the main page, in which each `Details` block is a link."""
    return _PageRenderer(".").render_blocks(blocks)


@dataclass(frozen=True)
class _PageRenderer:
    """A renderer for a Markdown page in `directory`, to which its links are relative."""

    directory: str

    def get_relative_url(self, path: str) -> str:
        """Return the URL from this page to `path`, which is relative to the results directory."""
        return quote(posixpath.relpath(path, self.directory))

    def render_blocks(self, blocks: Sequence[doc.Block]) -> str:
        return "\n\n".join(map(self.render_block, blocks)) + "\n"

    def render_block(self, block: doc.Block) -> str:
        match block:
            case doc.Heading(level, text, anchor):
                anchor_tag = f'<a id="{html.escape(anchor)}"></a>\n\n' if anchor else ""
                return f"{anchor_tag}{'#' * level} {self.render_text(text)}"
            case doc.Paragraph(text):
                return self.render_line(text)
            case doc.Notice(text) | doc.Quote(text):
                return f"> {self.render_line(text)}"
            case doc.Formula(text):
                return f"$${_sanitize_tex(text)}$$"
            case doc.ItemList(items, start):
                markers = ("- " if start is None else f"{start + index}. " for index in range(len(items)))
                return "\n".join(map(self.render_list_item, markers, items, strict=True))
            case doc.Table(header, rows):
                cells = [[self.render_text(cell, in_table=True) for cell in row] for row in (header, *rows)]
                header_line, *body_lines = (f"| {' | '.join(row)} |" for row in cells)
                delimiter_row = "|".join(_ALIGNMENT_MARKERS[alignment] for alignment in block.column_alignments)
                return "\n".join([header_line, f"|{delimiter_row}|", *body_lines])
            case doc.Verbatim(text):
                content = sanitize_text(text).rstrip()
                fence = _make_code_fence(content, 3)
                return f"{fence}text\n{content}\n{fence}"
            case doc.Image(path, alt, caption):
                image = f"![{self.render_text(alt)}]({self.get_relative_url(path)})"
                return f"{image}\n\n*{self.render_text(caption)}*" if caption else image
            case doc.Collapsible(title, blocks):
                escaped_title = html.escape(sanitize_text(title))
                return f"<details>\n<summary>{escaped_title}</summary>\n\n{self.render_blocks(blocks)}\n</details>"
            case doc.Details():
                return self.render_text(doc.FileLink(block.label, block.path))

    def render_list_item(self, marker: str, item: doc.Text | doc.NestedItem) -> str:
        """Return `item` after its list `marker`, with nested blocks indented."""
        if not isinstance(item, doc.NestedItem):
            return marker + self.render_line(item)
        content = f"{self.render_line(item.text)}\n\n{self.render_blocks(item.blocks)}".strip()
        # Indent every line, or a nested code block would end the list item and escape its fence.
        return marker + _LINE_END.sub("\n" + " " * len(marker), content)

    def render_line(self, text: doc.Text) -> str:
        """Render `text` for the start of a line, escaping a prefix that would begin a list or a heading underline."""
        return _BLOCK_START.sub(r"\1\\\2", self.render_text(text).strip())

    def render_text(self, text: doc.Text, in_table: bool = False) -> str:
        """Return inline `text` as escaped Markdown."""
        markdown = ""
        for span in doc.flatten_spans(text):
            if markdown.endswith("!") and isinstance(span, doc.AnchorLink | doc.FileLink | doc.WebLink):
                markdown = markdown[:-1] + r"\!"  # "![" would start an image.
            markdown += self.render_span(span, in_table)
        return markdown

    def render_span(self, span: doc.Span, in_table: bool) -> str:
        """Return one span as escaped Markdown. `in_table` also escapes the pipes in code."""
        content = _WHITESPACE.sub(" ", sanitize_text(doc.to_plain_text(span)))
        escaped = _SPECIAL_CHARACTER.sub(r"\\\g<0>", content)
        match span:
            case doc.Code():
                fence = _make_code_fence(content, 1)
                padding = " " if "`" in content else ""
                code = content.replace("|", r"\|") if in_table else content
                return f"{fence}{padding}{code}{padding}{fence}"
            case doc.Strong():
                return f"**{escaped.strip()}**"
            case doc.Emphasis():
                return f"*{escaped.strip()}*"
            case doc.Math():
                return f"${_sanitize_tex(span.text)}$"
            case doc.AnchorLink(_, anchor):
                return f"[{escaped}](#{quote(anchor)})"
            case doc.FileLink(_, path):
                return f"[{escaped}]({self.get_relative_url(path)})"
            case doc.WebLink(_, address):
                return f"[{escaped}]({quote(address, safe=':/?#@!&+,;=%')})"
        return escaped


def _sanitize_tex(text: str) -> str:
    """Return the TeX `text` on one line, without comments or characters that Markdown would interpret."""
    text = _TEX_COMMENT.sub(r"\1", sanitize_text(text))  # Once lines are joined, a comment would hide the rest.
    text = _WHITESPACE.sub(" ", text)
    for unsafe, replacement in _TEX_REPLACEMENTS.items():
        text = text.replace(unsafe, replacement)
    return text.strip()


def _make_code_fence(text: str, min_length: int) -> str:
    """Return a run of at least `min_length` backticks that is longer than any run in `text`."""
    return "`" * max([min_length, *(len(run) + 1 for run in re.findall("`+", text))])
