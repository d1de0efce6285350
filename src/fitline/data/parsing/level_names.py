"""Compare and order level names: accents, mojibake, and numeric bands such as 18-34."""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress

# The encodings that spreadsheets save, besides Unicode. With rarer ones, chardet misreads €, ° and dashes in cp1252.
LEGACY_ENCODINGS = (
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257"),
    *("cp932", "cp949", "gb18030"),
)
_COMPARED_ENCODINGS = ("utf-8", "mac-roman", "cp850", "cp874", "iso8859-2", *LEGACY_ENCODINGS)
ENCODING_ADVICE = "If a file was read in the wrong encoding, set its dataset's `encoding`, for example to cp1252."
_NUMBER = r"[$€£]?-?\d[\d,]*(?:\.\d+)?[kKM%]?"
_BELOW = r"<=?|≤|under|unter|bis|moins de|menos de|below|less than|up to"
_ABOVE = r">=?|≥|over|über|ab|plus de|más de|above|more than"
NUMERIC_RANGE_PATTERN = (
    rf"(?i)^(?:[\[(]?{_NUMBER} ?(?:-|–|to|, ?) ?{_NUMBER}[\])]?|{_NUMBER} ?(?:\+|(?:or|and) (?:more|over|older|above)))"
)
_BAND = re.compile(rf"{NUMERIC_RANGE_PATTERN}|^(?:{_BELOW}|{_ABOVE}) ?{_NUMBER}|^{_NUMBER}(?: \D*)?$")


def find_accent_mismatch(texts: Iterable[str], candidates: Iterable[str]) -> tuple[str, str] | None:
    """Return a text and a different candidate that match if accents or encodings are ignored, or None."""
    texts = list(texts)
    candidates = list(candidates)
    if all(map(str.isascii, texts)) and all(map(str.isascii, candidates)):
        return None
    by_stripped_text = {_strip_accents(candidate): candidate for candidate in candidates}
    for text in texts:
        candidate = by_stripped_text.get(_strip_accents(text))
        if candidate is not None and candidate.casefold() != text.casefold():
            return text, candidate
    return find_encoding_mismatch(texts, candidates)


def find_encoding_mismatch(texts: Iterable[str], candidates: Iterable[str]) -> tuple[str, str] | None:
    """Return a text and a different candidate that are two decodings of the same bytes, or None."""
    by_bytes: dict[bytes, list[str]] = {}
    for candidate in candidates:
        for encoded in _encode_in_all_encodings(candidate):
            by_bytes.setdefault(encoded, []).append(candidate)
    for text in texts:
        matches = {match for encoded in _encode_in_all_encodings(text) for match in by_bytes.get(encoded, [])} - {text}
        if matches:
            return text, min(matches)
    return None


def _strip_accents(text: str) -> str:
    return re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", text)).casefold()


def _encode_in_all_encodings(text: str) -> set[bytes]:
    """Return the bytes of `text` in each encoding that supports it, or an empty set for unambiguous ASCII text."""
    byte_strings = set()
    for encoding in () if text.isascii() else _COMPARED_ENCODINGS:
        with suppress(UnicodeEncodeError):
            byte_strings.add(text.encode(encoding))
    return byte_strings


def sort_numeric_bands(levels: list[str]) -> list[str] | None:
    """Return `levels` sorted by lower bound if they are numeric bands such as <18 and 18-34, or else None.

    Up to two levels without a number, such as Unknown, are allowed and come last.
    """
    bands = [level for level in levels if _BAND.match(level)]
    others = [level for level in levels if not _BAND.match(level)]
    if len(bands) < 2 or len(others) > 2 or any(re.search(r"\d", level) for level in others):
        return None
    return [*sorted(bands, key=_get_band_sort_key), *others]


def _get_band_sort_key(band: str) -> tuple[float, int]:
    """Return the first number in `band`, and a tie-breaker: -1 for "under", 1 for "over", and otherwise 0."""
    match = re.search(r"(-?)(\d+(?:,\d{3}(?!\d))*(?:\.\d+)?)([kKM]?)", band)
    assert match
    number = float(match[1] + match[2].replace(",", "")) * {"": 1, "M": 1e6}.get(match[3], 1e3)
    if re.match(_BELOW, band, re.IGNORECASE):
        return number, -1
    return number, 1 if re.match(_ABOVE, band, re.IGNORECASE) else 0
