"""Conversion of TeX to MathML, which browsers typeset without scripts or downloads."""

import re
import unicodedata
from contextlib import suppress
from html import escape, unescape
from itertools import groupby, pairwise
from xml.etree.ElementTree import Element, SubElement

lazy from latex2mathml.converter import convert_to_element

from fitline.results.naming import sanitize_text

# Excludes `href` and `style`, with which a formula could inject links or CSS.
_ALLOWED_ATTRIBUTES = {
    *("display", "displaystyle", "scriptlevel", "mathvariant", "accent", "accentunder", "stretchy", "fence", "form"),
    *("movablelimits", "linethickness", "columnalign", "width", "minsize", "maxsize", "lspace", "rspace"),
    "notation",
}
# For each amsmath environment that latex2mathml lacks: the opening and closing of a supported equivalent.
_ALIGNED = (r"\begin{align*}{}", r"\end{align*}")  # Without {}, a leading {c} or [a] is read as the column spec.
_CENTERED = (r"\begin{array}{c}", r"\end{array}")
_ENVIRONMENT_SUBSTITUTES = frozendict(
    dict.fromkeys(("aligned", "alignat", "alignedat", "flalign", "split"), _ALIGNED)
    | dict.fromkeys(("gather", "gathered", "multline", "multlined"), _CENTERED)
    | dict.fromkeys(("equation", "displaymath"), ("{", "}")),
    eqnarray=(r"\begin{array}{rcl}", r"\end{array}"),
    subarray=(r"\begin{array}", r"\end{array}"),
    dcases=(r"\begin{cases}", r"\end{cases}"),
    rcases=(r"\left.\begin{array}{ll}", r"\end{array}\right\}"),
)
# Matches \begin or \end, with any arguments that only position the environment or count its columns.
_ENVIRONMENT_BOUNDARY = re.compile(
    r"\\(begin|end)\s*\{([a-z]+)\*?\}(?:\[[tbc]\])?(?:(?:(?<=at\})|(?<=at\*\}))\{\d+\})?"
)
# Matches a line break's extra spacing, and labels, which nothing in a note can reference.
_IGNORED_TEX = re.compile(r"(?<=\\\\)\[-?[\d.]+[a-z]{2}\]|\\label\{[^{}]*\}")
# The library drops the font of a single upright letter, unless the letter has a second pair of braces.
_UPRIGHT_LETTER = re.compile(r"(?<=\\mathrm)\{[a-zA-Z]\}")
_SCRIPT_COUNTS = frozendict(msub=1, msup=1, munder=1, mover=1, msubsup=2, munderover=2)
_NEGATION_SLASH = "\u29f8"
_COMBINING_SLASH = "\u0338"
# Unicode encodes some styled letters, such as the double-struck R, outside its mathematical block and by other names.
_LETTERLIKE_STYLES = frozendict(FRAKTUR="BLACK-LETTER")


def to_mathml(tex: str, is_block: bool) -> str:
    """Return `tex` as block or inline MathML, or as a <code> element if it cannot be parsed."""
    tex = sanitize_text(tex)
    try:
        supported_tex = _ENVIRONMENT_BOUNDARY.sub(
            _substitute_environment, _IGNORED_TEX.sub("", _UPRIGHT_LETTER.sub(r"{\g<0>}", tex))
        )
        math = convert_to_element(supported_tex, display="block" if is_block else "inline")
        for element in math.iter():
            # The library leaves entities in its text.
            element.text = sanitize_text(unescape(element.text or ""))
        repair_tree(math)
        return _serialize_element(math)
    except Exception:  # The exceptions of latex2mathml share no base class.
        return f"<code>{escape(tex)}</code>"


def _substitute_environment(boundary: re.Match[str]) -> str:
    """Return the supported equivalent of a matched environment opening or closing, or the match unchanged."""
    command, name = boundary.groups()
    return _ENVIRONMENT_SUBSTITUTES[name][command == "end"] if name in _ENVIRONMENT_SUBSTITUTES else boundary[0]


def _serialize_element(element: Element) -> str:
    """Return `element` as escaped XML with only the allowed attributes.

    The serializer of latex2mathml is unsafe: it unescapes its whole output, including \\text{<b>}.
    """
    attributes = "".join(
        f' {key}="{escape(value)}"' for key, value in element.attrib.items() if key in _ALLOWED_ATTRIBUTES
    )
    content = escape(element.text or "") + "".join(map(_serialize_element, element))
    return f"<{element.tag}{attributes}>{content}</{element.tag}>"


def repair_tree(element: Element) -> None:
    """Fix the MathML that latex2mathml emits for scripts, negations, line breaks and fonts, in place.

    The text of `element` and its descendants must contain no entities.
    """
    for child in element:
        repair_tree(child)
    _group_script_base(element)
    _combine_negations(element)
    _stack_lines(element)
    if (element.tag, element.text) == ("mi", "~"):  # The library's \sim.
        element.tag, element.text = "mo", "∼"
    if (variant := element.get("mathvariant", "normal")) != "normal" and element.text and element.tag != "mtext":
        element.text = "".join(_apply_variant(character, variant) for character in element.text)


def _group_script_base(element: Element) -> None:
    """Wrap a base of several elements in one mrow. The library emits such a base for a binomial with a power."""
    script_count = _SCRIPT_COUNTS.get(element.tag)
    if script_count and len(element) > script_count + 1 and element[0].tag == "mo":
        base = Element("mrow")
        base.extend(element[:-script_count])
        element[:-script_count] = [base]


def _combine_negations(element: Element) -> None:
    r"""Merge the zero-width slash of \not into the symbol after it."""
    for slash, symbol in list(pairwise(element)):
        if slash.tag == "mpadded" and slash.findtext("mtext") == _NEGATION_SLASH and symbol.text:
            symbol.text = unicodedata.normalize("NFC", symbol.text + _COMBINING_SLASH)
            element.remove(slash)


def _stack_lines(element: Element) -> None:
    """Replace a row that has line breaks with a table of one column. MathML Core has no line breaks."""

    def is_line_break(child: Element) -> bool:
        return child.get("linebreak") == "newline" or (child.tag, child.text) == ("mi", r"\newline")

    if not any(map(is_line_break, element)):
        return
    table = Element("mtable", displaystyle="true")
    for is_break, line in groupby(element, is_line_break):
        if not is_break:
            SubElement(SubElement(table, "mtr"), "mtd").extend(list(line))
    element[:] = [table]


def _apply_variant(character: str, variant: str) -> str:
    """Return the Unicode character for `character` in the mathvariant `variant`, or `character` if there is none."""
    style = variant.upper().replace("-ITALIC", " ITALIC")
    name = unicodedata.name(character, "").removeprefix("LATIN ").removeprefix("GREEK ").replace("LETTER ", "")
    for styled_name in (f"MATHEMATICAL {style} {name}", f"{_LETTERLIKE_STYLES.get(style, style)} {name}"):
        with suppress(KeyError):
            return unicodedata.lookup(styled_name)
    return character
