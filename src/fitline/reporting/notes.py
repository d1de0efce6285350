"""Parsing of the author's Markdown notes into document blocks, which the renderers escape like all other text."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from functools import cache
from itertools import accumulate
from typing import Any
from urllib.parse import unquote

lazy from markdown_it import MarkdownIt
lazy from markdown_it.rules_inline import StateInline
lazy from markdown_it.tree import SyntaxTreeNode
lazy from mdit_py_plugins.amsmath import amsmath_plugin
lazy from mdit_py_plugins.dollarmath import dollarmath_plugin

from fitline.config.column_names import make_column_key
from fitline.errors import ConfigError, format_unknown_name, quote_value
from fitline.reporting import document as doc
from fitline.reporting.text.numbers import MISSING_TEXT, format_fixed, format_number, format_percent

_ALLOWED_URL_SCHEMES = ("http://", "https://", "mailto:")
# A note's headings rank below the report's own, and HTML has no level beyond 6.
_MIN_HEADING_LEVEL = 3
_MAX_HEADING_LEVEL = 6
_DOLLAR_DELIMITED_TEXT = re.compile(r"\$([^$\\]+)\$")  # Text with a backslash is always TeX.
# Can follow a currency sign, but cannot start a formula.
_PROSE_PUNCTUATION = re.compile(r"""[,;:/?"”’]|[.'*]+\s""")
_REFERENCE = re.compile(r"\{\{\s*([^{}|\\]{1,300}?)\s*(?:\|\s*([^{}]{1,30}?)\s*)?\}\}")
# attributes by which a path can select a list item
_ITEM_KEY_ATTRIBUTES = ("term", "name", "test", "label")
_MAX_SUGGESTED_NAMES = 12  # in the error for a path that does not end at a scalar


def parse_note_markdown(text: str) -> list[doc.Block]:
    """Parse the Markdown `text` into document blocks."""
    return [
        block
        for node in SyntaxTreeNode(_get_markdown_parser().parse(text)).children
        for block in _convert_block_node(node)
    ]


@cache
def _get_markdown_parser() -> MarkdownIt:
    """Return the cached CommonMark parser, with tables and TeX enabled and raw HTML disabled."""
    # These options keep "$5 or $6" from being parsed as a formula.
    currency_options = {"allow_space": False, "allow_digits": False}
    parser = MarkdownIt("commonmark", {"html": False}).enable("table")
    parser.use(dollarmath_plugin, allow_labels=False, double_inline=True, **currency_options).use(amsmath_plugin)
    parser.inline.ruler.before("math_inline", "currency", _parse_currency_sign)
    return parser


def _parse_currency_sign(state: StateInline, silent: bool) -> bool:
    """Consume a dollar sign as text if prose lies between it and the next one, as in "pay ($) and rent ($)".

    This is a markdown-it inline rule, so it returns whether it matched.
    """
    delimited = _DOLLAR_DELIMITED_TEXT.match(state.src, state.pos)
    if not delimited or not _is_prose(delimited[1]):
        return False
    if not silent:
        state.pending += "$"
    state.pos += 1
    return True


def _is_prose(text: str) -> bool:
    """Return whether `text`, found between two dollar signs, is prose rather than a formula.

    Prose starts with punctuation or has unbalanced brackets. Bracket types may mix, as in [0, 1).
    """
    depths = list(accumulate((character in "([") - (character in ")]") for character in text))
    return bool(_PROSE_PUNCTUATION.match(text)) or min(depths) < 0 or depths[-1] > 0


def _convert_block_node(node: SyntaxTreeNode) -> Iterator[doc.Block]:
    """Yield the document blocks for a block-level Markdown `node`."""
    match node.type:
        case "heading":
            level = min(max(int(node.tag[1]) + 1, _MIN_HEADING_LEVEL), _MAX_HEADING_LEVEL)
            yield doc.Heading(level, doc.to_plain_text(_convert_inline_node(node)))
        case "bullet_list":
            yield doc.ItemList(list(map(_convert_list_item, node.children)))
        case "ordered_list":
            yield doc.ItemList(list(map(_convert_list_item, node.children)), int(node.attrs.get("start", 1)))
        case "blockquote":
            for block in (block for child in node.children for block in _convert_block_node(child)):
                yield doc.Quote(block.text) if isinstance(block, doc.Paragraph) else block
        case "math_block" | "amsmath":
            yield doc.Formula(node.content)
        case "fence" | "code_block":
            yield doc.Verbatim(node.content)
        case "table":
            header, *rows = (row.children for part in node.children for row in part.children)
            alignments = (str(cell.attrs.get("style", ":left")).partition(":")[2] for cell in header)
            alignment_codes = "".join(alignment[0] for alignment in alignments)
            titles = [doc.to_plain_text(_convert_inline_node(cell)) for cell in header]
            yield doc.Table(titles, [list(map(_convert_inline_node, row)) for row in rows], alignment_codes)
        case "paragraph":
            yield doc.Paragraph(_convert_inline_node(node))


def _convert_list_item(node: SyntaxTreeNode) -> doc.Text | doc.NestedItem:
    """Return a Markdown list item as text, or as a `NestedItem` if it is not a single paragraph."""
    match [block for child in node.children for block in _convert_block_node(child)]:
        case [doc.Paragraph(text)]:
            return text
        case [doc.Paragraph(text), *rest]:
            return doc.NestedItem(text, rest)
        case blocks:
            return doc.NestedItem("", blocks)


def _convert_inline_node(node: SyntaxTreeNode) -> list[doc.Span]:
    """Return the document spans for the inline content of `node`. Links with a disallowed scheme become plain text."""
    child_spans = [span for child in node.children for span in _convert_inline_node(child)]
    match node.type:
        case "text":
            return [node.content]
        case "softbreak" | "hardbreak":
            return [" "]
        case "code_inline":
            return [doc.Code(node.content)]
        case "math_inline" | "math_inline_double":
            return [doc.Math(node.content)]
        case "strong" | "em":
            style = doc.Strong if node.type == "strong" else doc.Emphasis
            return [styled for span in child_spans for styled in _apply_style(span, style)]
        case "link" | "image":
            # The report loads no external resource, so an image becomes a link.
            url = str(node.attrs.get("href") or node.attrs.get("src") or "")
            if not url or url.startswith("#"):
                return [doc.AnchorLink(doc.to_plain_text(child_spans) or url, unquote(url.removeprefix("#")))]
            if url.lower().startswith(_ALLOWED_URL_SCHEMES) or ":" not in url:
                return [doc.WebLink(doc.to_plain_text(child_spans) or url, url)]
    return child_spans


def _apply_style(span: doc.Span, style: type[doc.Strong | doc.Emphasis]) -> list[doc.Span]:
    """Wrap a plain-text `span` in `style`, leaving its surrounding whitespace outside. Other spans are unchanged."""
    if not isinstance(span, str) or not span.strip():
        return [span]
    before, middle, after = span.partition(span.strip())
    return [before, style(middle), after]


def substitute_references(text: str, own_result: object, results: Mapping[str, object]) -> str:
    """Replace each `{{ path|format }}` reference in `text` with the formatted value at that path.

    A path starts at a field of `own_result`, the result that the note is about, or at a name in `results`, where a
    step without a result is None.
    """
    namespace = {**results, **_get_children(own_result)}

    def format_reference(reference: re.Match[str]) -> str:
        path, format_spec = reference.groups()
        # TeX has doubled braces too, as in \frac{{a}}{b}.
        if not re.search(r"[\s.|_]", reference[0]) and path not in namespace:
            return reference[0]
        return _format_reference_value(_resolve_path(namespace, path, path), path, format_spec)

    return _REFERENCE.sub(format_reference, text)


def _get_children(value: Any) -> Mapping[str, object]:
    """Return the members of a list, dataclass or mapping by name, or {} for a scalar.

    List items are keyed by both index and name.
    """
    if isinstance(value, list):
        items_by_name = {
            getattr(item, key): item for item in reversed(value) for key in _ITEM_KEY_ATTRIBUTES if hasattr(item, key)
        }
        return {**{str(index): item for index, item in enumerate(value)}, **items_by_name}
    if is_dataclass(value):
        return vars(value)
    return value if isinstance(value, Mapping) else {}


def _resolve_path(value: object, path: str, full_path: str) -> object:
    """Return the member of `value` at the dotted `path`, or None if the path passes through None.

    An unknown name raises a ConfigError that quotes `full_path`.
    """
    if not path or value is None:
        return value
    entries = {make_column_key(name): entry for name, entry in _get_children(value).items()}
    parts = path.split(".")
    # A name may contain dots, so the longest matching prefix is used.
    for part_count in range(len(parts), 0, -1):
        key = make_column_key(".".join(parts[:part_count]))
        if key in entries:
            return _resolve_path(entries[key], ".".join(parts[part_count:]), full_path)
    raise ConfigError(f"in {{{{ {full_path} }}}}: " + format_unknown_name("name", parts[0], _get_children(value)))


def _format_reference_value(value: object, path: str, format_spec: str | None) -> str:
    """Format the scalar `value`, found at `path`, as escaped Markdown.

    `format_spec` is a number of decimals, "percent" or None.
    """
    if value is None:
        return MISSING_TEXT
    if isinstance(value, str | bool):
        return re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", str(value))
    if not isinstance(value, int | float):
        suggestions = ", ".join(list(_get_children(value))[:_MAX_SUGGESTED_NAMES])
        raise ConfigError(
            f"{{{{ {path} }}}} is not one value but a collection. Extend the path with one of: {suggestions}."
        )
    if format_spec is None:
        return f"{value:,}" if isinstance(value, int) else format_number(value, 3)
    if format_spec == "percent":
        return ("−" if value < 0 else "") + format_percent(abs(value))
    if not re.fullmatch(r"1?[0-9]", format_spec):
        raise ConfigError(
            f"in {{{{ {path} }}}}: the format after | must be a number of decimals (0 to 19) or `percent`, "
            f"got {quote_value(format_spec)}."
        )
    return format_fixed(value, int(format_spec))
