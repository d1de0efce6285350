"""The format-independent document model: blocks and inline spans. A string is always literal text, never markup."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Code:
    text: str


@dataclass(frozen=True)
class Strong:
    text: str


@dataclass(frozen=True)
class Emphasis:
    text: str


@dataclass(frozen=True)
class Math:
    text: str  # TeX


@dataclass(frozen=True)
class AnchorLink:
    """A link to a heading of the report."""

    text: str
    anchor: str


@dataclass(frozen=True)
class FileLink:
    text: str
    path: str  # relative to the results directory


@dataclass(frozen=True)
class WebLink:
    text: str
    url: str


@dataclass(frozen=True)
class AuthorOnly:
    """Text for the author, who has the config and the result files. The standalone Word document omits it."""

    spans: Sequence[Span]


Span = str | Code | Strong | Emphasis | Math | AnchorLink | FileLink | WebLink
Text = Span | AuthorOnly | Sequence[Span | AuthorOnly]


@dataclass(frozen=True)
class Heading:
    level: int
    text: str
    anchor: str = ""  # A heading with an anchor is listed in the table of contents.


@dataclass(frozen=True)
class Paragraph:
    text: Text


@dataclass(frozen=True)
class Notice:
    text: Text


@dataclass(frozen=True)
class Quote:
    text: Text


@dataclass(frozen=True)
class Formula:
    text: str  # TeX


@dataclass(frozen=True)
class ItemList:
    """A bulleted or numbered list."""

    items: Sequence[Text | NestedItem]
    start: int | None = None  # the first item's number, or None for bullets


@dataclass(frozen=True)
class NestedItem:
    """A list item that contains nested blocks."""

    text: Text
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[Text]]
    align: str = "l"  # l, c or r for each column; the remaining columns default to r
    footer_row_count: int = 0  # the number of final rows below a horizontal rule

    @property
    def column_alignments(self) -> str:
        """One alignment character (l, c or r) for every column."""
        return self.align.ljust(len(self.header), "r")


@dataclass(frozen=True)
class Verbatim:
    text: str
    wrap: bool = False


@dataclass(frozen=True)
class Image:
    path: str  # relative to the results directory
    alt: str
    caption: str


@dataclass(frozen=True)
class Collapsible:
    """Blocks that are collapsed under `title` until the reader expands them."""

    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Details:
    """Blocks that are collapsible in HTML, and a separate page in Markdown."""

    title: str  # the heading of the Markdown page
    path: str  # of the Markdown page, relative to the results directory
    parent_anchor: str  # the anchor of the section that the page links back to
    blocks: Sequence[Block]
    label: str = "Details"


Block = Heading | Paragraph | Notice | Quote | Formula | Details | ItemList | Table | Verbatim | Image | Collapsible


def flatten_spans(text: Text, include_author_only: bool = True) -> list[Span]:
    """Return `text` as a flat list of spans. Author-only spans are dropped unless `include_author_only`."""
    if isinstance(text, AuthorOnly):
        return list(text.spans) if include_author_only else []
    if isinstance(text, Span):
        return [text]
    return [span for part in text for span in flatten_spans(part, include_author_only)]


def join_with_spaces(sentences: Iterable[Span]) -> list[Span]:
    """Return the non-empty `sentences` with a space between each pair."""
    return [span for sentence in sentences if sentence for span in (" ", sentence)][1:]


def to_plain_text(text: Text) -> str:
    """Return the characters of `text` without formatting or links."""
    return "".join(span if isinstance(span, str) else span.text for span in flatten_spans(text))


def parse_code_spans(message: str) -> list[Span]:
    """Split `message` into text and a `Code` span for each pair of backticks.

    If the backticks are unbalanced, return it as one span.
    """
    parts = message.split("`")
    if len(parts) % 2 == 0:
        return [message]
    return [Code(part) if index % 2 else part for index, part in enumerate(parts) if part]
