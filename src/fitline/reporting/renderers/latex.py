"""Rendering of a table as LaTeX that needs no package, and compiles both standalone and through \\input."""

import unicodedata
from functools import cache

from fitline.reporting import document as doc

_ESCAPES = frozendict({character: "\\" + character for character in "&%$#{}"}) | {
    "_": r"\textunderscore{}",
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": "$<$",
    ">": "$>$",
    "|": "$|$",
    "[": "{[}",
    "*": "{*}",
    "`": r"\`{}",
    '"': "''",
    "-": "-{}",
    "−": "$-$",
    "–": "--{}",
    "—": "---{}",
    "“": "``",
    "”": "''",
    "‘": "`",
    "’": "'",
    "³": "$^3$",
    "≤": r"$\le$",
    "≥": r"$\ge$",
    "×": r"$\times$",
    "²": "$^2$",
    "…": r"\ldots{}",
}
# The accents that pdfLaTeX sets with its default fonts.
_SUPPORTED_ACCENTS = set("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327")
_LATIN_CODE_POINT_LIMIT = 0x180  # pdfLaTeX is unreliable for letters beyond Latin Extended-A.
_PREAMBLE = r"""% Compiles on its own, or through \input in a document.
\ifdefined\section\def\fitlineend{}\else
\documentclass{article}\usepackage[landscape,margin=1.5cm]{geometry}\pagestyle{empty}
\def\fitlineend{\end{document}}\begin{document}\fi
"""
_ROWS_PER_PAGE = 38


def to_latex(table: doc.Table) -> str:
    """Return the LaTeX source of `table`, split into one tabular environment per page."""
    header, *rows = (
        " & ".join(_escape_latex(doc.to_plain_text(cell)) for cell in row) + r" \\"
        for row in (table.header, *table.rows)
    )
    if table.footer_row_count:
        rows[-table.footer_row_count] = r"\hline " + rows[-table.footer_row_count]
    header_lines = [rf"\noindent\begin{{tabular}}{{{table.column_alignments}}}", r"\hline", header, r"\hline"]
    tabulars = [
        "\n".join([*header_lines, *rows[start : start + _ROWS_PER_PAGE], r"\hline", r"\end{tabular}"])
        for start in range(0, len(rows), _ROWS_PER_PAGE)
    ]
    return _PREAMBLE + "\n\n".join(tabulars) + "\n\\fitlineend\n"


def _escape_latex(text: str) -> str:
    """Collapse the whitespace in `text` and escape it for LaTeX."""
    return "".join(map(_escape_character, " ".join(text.split())))


@cache
def _escape_character(character: str) -> str:
    """Return LaTeX that typesets `character` with any engine, or "" if it is unprintable."""
    if character in _ESCAPES:
        return _ESCAPES[character]
    if not character.isprintable():
        return ""
    base, *marks = list(unicodedata.normalize("NFD", character))
    is_latin = base.isascii() and set(marks) <= _SUPPORTED_ACCENTS and ord(character) < _LATIN_CODE_POINT_LIMIT
    if is_latin or character in "ßæÆøØœŒłŁ£€°µ±":
        return character
    # XeLaTeX and LuaLaTeX can set any character. pdfLaTeX would stop, so it shows the code point.
    return rf"\ifdefined\Umathcode {character}\else{{[U+{ord(character):04X}]}}\fi{{}}"
