"""Conversion of TeX to Word's native formulas (OMML), through MathML."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from xml.etree.ElementTree import Element, fromstring

from docx.oxml import OxmlElement
from docx.oxml.ns import qn

from fitline.reporting.renderers.mathml import to_mathml

# For each MathML layout: the OMML tag, and its arguments in OMML order, each with the index of the MathML child.
_LAYOUTS = frozendict(
    mfrac=("f", {"num": 0, "den": 1}),
    msup=("sSup", {"e": 0, "sup": 1}),
    msub=("sSub", {"e": 0, "sub": 1}),
    msubsup=("sSubSup", {"e": 0, "sub": 1, "sup": 2}),
    mroot=("rad", {"deg": 1, "e": 0}),
)
# The combining mark for each accent.
_ACCENTS = frozendict(
    zip(
        "`´^~¯˘˙¨˚ˇ←→↔\u20db\u20dc",
        "\u0300\u0301\u0302\u0303\u0305\u0306\u0307\u0308\u030a\u030c\u20d6\u20d7\u20e1\u20db\u20dc",
        strict=True,
    )
)
_BAR = "―"
_GROUPING_CHARACTERS = frozenset("⏞⏟⎴⎵⏜⏝")
_CLOSING_DELIMITERS = frozendict(zip("([{|‖", ")]}|‖", strict=True))
# The borderBox property for each menclose notation, in schema order.
_STRIKES = frozendict(horizontalstrike="strikeH", updiagonalstrike="strikeBLTR", downdiagonalstrike="strikeTLBR")
_HIDDEN_BORDERS = ("hideTop", "hideBot", "hideLeft", "hideRight")
_TEXT_STYLES = frozendict(bold="w:b", italic="w:i")
_ZERO_WIDTH_SPACE = "\u200b"
_EM_SPACE = "\u2003"
_THIN_SPACE = "\u2009"
_THIN_SPACES_PER_EM = 6
_MAX_SPACE_EMS = 20
_EMS_PER_UNIT = frozendict({"em": 1, "ex": 0.43, "mu": 1 / 18, "pt": 0.1, "mm": 0.285, "cm": 2.85, "in": 7.23})
_LENGTH = re.compile(rf"(\d+\.?\d*|\.\d+) *({'|'.join(_EMS_PER_UNIT)})")
_NAMED_SPACE_EMS = frozendict(thinmathspace=3 / 18, thickmathspace=5 / 18)


def to_office_math(tex: str, is_block: bool) -> Any:
    """Return `tex` as an OMML element: a formula paragraph if `is_block`, and otherwise an inline formula."""
    formula = _create_node("oMath", _convert_element(fromstring(to_mathml(tex, is_block))))
    return _create_node("oMathPara", [formula]) if is_block else formula


def _create_node(tag: str, children: Iterable[Any] = ()) -> Any:
    """Return an XML element in the OMML namespace."""
    node = OxmlElement(f"m:{tag}")
    node.extend(children)
    return node


def _create_object(tag: str, arguments: Iterable[Any], **properties: str) -> Any:
    """Return the OMML object `tag`. `properties` must be in schema order."""
    values = [OxmlElement(f"m:{name}", {qn("m:val"): value}) for name, value in properties.items()]
    return _create_node(tag, [_create_node(f"{tag}Pr", values), *arguments] if values else arguments)


def _create_run(text: str, is_variable: bool = False, style_tag: str | None = None) -> Any:
    """Return an OMML text run.

    Anything but a variable is marked as literal text, since LibreOffice would otherwise parse symbols such as ~ and
    #.
    """
    run = _create_node("r", [] if is_variable else [_create_node("rPr", [_create_node("nor")])])
    if style_tag:
        run.append(OxmlElement("w:rPr"))
        run[-1].append(OxmlElement(style_tag))
    run.append(OxmlElement("m:t", {qn("xml:space"): "preserve"}))
    run[-1].text = text
    return run


def _convert_argument(tag: str, elements: Iterable[Element]) -> Any:
    """Convert the MathML `elements` into the OMML argument `tag`.

    An empty argument gets a zero-width space, because editors would otherwise draw a placeholder.
    """
    return _create_node(tag, list(_convert_row(list(elements))) or [_create_run(_ZERO_WIDTH_SPACE)])


def _convert_element(element: Element) -> Iterator[Any]:
    """Yield the OMML nodes for one MathML `element`."""
    children = list(element)
    match element.tag, children:
        case tag, _ if tag in _LAYOUTS and len(children) == len(_LAYOUTS[tag][1]):
            layout, indices = _LAYOUTS[tag]
            arguments = (_convert_argument(name, [children[index]]) for name, index in indices.items())
            yield _create_object(layout, arguments, **({"type": "noBar"} if _is_fraction_without_bar(element) else {}))
        case "mover" | "munder", [base, script]:
            yield _attach_script(_convert_argument("e", [base]), script, is_above=element.tag == "mover")
        case "munderover", [base, lower, upper]:
            with_lower = _attach_script(_convert_argument("e", [base]), lower, is_above=False)
            yield _attach_script(_create_node("e", [with_lower]), upper, is_above=True)
        case "msqrt", _:
            yield _create_object("rad", [_create_node("deg"), _convert_argument("e", children)], degHide="1")
        case "mtable", [_, *_]:
            yield _convert_table(children)
        case "menclose", _:
            notations = element.get("notation", "").split()
            strikes = [name for notation, name in _STRIKES.items() if notation in notations]
            properties = dict.fromkeys([*_HIDDEN_BORDERS, *strikes] if strikes else [], "1")
            yield _create_object("borderBox", [_convert_argument("e", children)], **properties)
        case "mphantom", _:
            yield from _convert_phantom(element)
        case "mspace", _:
            yield from _create_space(_parse_ems(element.get("width", "")))
        case "mpadded", [phantom] if phantom.tag == "mphantom":
            zero_size = {"zeroWid": "1"} if "width" in element.attrib else {"zeroAsc": "1", "zeroDesc": "1"}
            yield from _convert_phantom(phantom, **zero_size)
        case _, [] if text := element.text:
            variant = element.get("mathvariant")
            is_variable = element.tag == "mi" and len(text) == 1 and text.isalpha() and variant != "normal"
            yield _create_run(text, is_variable, _TEXT_STYLES.get(variant or "") if element.tag == "mtext" else None)
        case _:
            yield from _convert_row(children)


def _convert_phantom(phantom: Element, **properties: str) -> Iterator[Any]:
    """Yield the OMML nodes for content that takes up space but is invisible."""
    yield _create_object("phant", [_convert_argument("e", phantom)], show="0", **properties)
    yield _create_run(_ZERO_WIDTH_SPACE)  # LibreOffice skips a phantom, which could leave an argument empty.


def _is_fraction_without_bar(element: Element) -> bool:
    return element.tag == "mfrac" and not element.get("linethickness", "1").strip("0.ptemx")


def _convert_row(elements: Sequence[Element]) -> Iterator[Any]:
    """Convert siblings. Delimiters that must grow with their content become an OMML delimiter object."""
    index = 0
    while index < len(elements):
        element = elements[index]
        if delimited := _match_delimiters(elements[index:]):
            content, closing, element_count = delimited
            yield _create_object("d", [_convert_argument("e", content)], begChr=element.text or "", endChr=closing)
            index += element_count
            continue
        is_function = _is_function_name(element)
        if is_function and index and elements[index - 1].tag != "mo":
            yield _create_run(_THIN_SPACE)
        yield from _convert_element(element)
        index += 1
        if is_function and index < len(elements) and elements[index].tag != "mo":
            yield _create_run(_THIN_SPACE)


def _match_delimiters(elements: Sequence[Element]) -> tuple[Sequence[Element], str, int] | None:
    """If `elements` starts with a growing delimiter, return its content, closing character and total element count."""
    opening, *rest = elements
    if opening.tag != "mo" or not rest:
        return None
    if opening.get("form") == "prefix":  # \left, or the brace of `cases`
        if rest[-1].get("form") == "postfix":
            return rest[:-1], rest[-1].text or "", len(elements)
        return rest, "", len(elements)
    closing = _CLOSING_DELIMITERS.get(opening.text or "")
    if closing and len(rest) > 1 and rest[0].tag in ("mtable", "mfrac") and rest[1].text == closing:
        return rest[:1], closing, 3
    return None


def _is_function_name(element: Element) -> bool:
    """Return whether `element` is a word such as log or max, with or without scripts."""
    if element.tag in ("msub", "msup", "msubsup", "munder", "mover", "munderover") and len(element):
        return _is_function_name(element[0])
    text = element.text or ""
    return element.tag in ("mi", "mo") and len(text) > 1 and text[0].isalpha()


def _attach_script(base: Any, script: Element, is_above: bool) -> Any:
    """Return the OMML argument `base` with `script` above or below it, as an accent, a bar, a brace or a limit."""
    mark = script.text if script.tag == "mo" else None
    position, opposite = ("top", "bot") if is_above else ("bot", "top")
    if mark in _ACCENTS and is_above:
        return _create_object("acc", [base], chr=_ACCENTS[mark])
    if mark == _BAR:
        return _create_object("bar", [base], pos=position)
    if mark in _GROUPING_CHARACTERS:
        return _create_object("groupChr", [base], chr=mark, pos=position, vertJc=opposite)
    return _create_object("limUpp" if is_above else "limLow", [base, _convert_argument("lim", [script])])


def _convert_table(rows: Sequence[Element]) -> Any:
    """Return an OMML matrix. Short rows are padded, since every row of a matrix must have the same length."""
    longest_row = max(rows, key=len)
    columns = (_create_object("mc", [], count="1", mcJc=cell.get("columnalign", "center")) for cell in longest_row)
    padded_rows = ([*row, *[Element("mtd")] * (len(longest_row) - len(row))] for row in rows)
    matrix_rows = (_create_node("mr", (_convert_argument("e", cell) for cell in row)) for row in padded_rows)
    return _create_node("m", [_create_node("mPr", [_create_node("mcs", columns)]), *matrix_rows])


def _parse_ems(width: str) -> float:
    """Return a MathML length in ems, or 0 if it is not a positive length in a known unit."""
    match = _LENGTH.fullmatch(width.strip())
    return float(match[1]) * _EMS_PER_UNIT[match[2]] if match else _NAMED_SPACE_EMS.get(width, 0)


def _create_space(ems: float) -> Iterator[Any]:
    """Yield a run of space characters about `ems` wide, or nothing if the width rounds to zero."""
    em_count, thin_count = divmod(round(min(ems, _MAX_SPACE_EMS) * _THIN_SPACES_PER_EM), _THIN_SPACES_PER_EM)
    if em_count or thin_count:
        yield _create_run(_EM_SPACE * em_count + _THIN_SPACE * thin_count)
