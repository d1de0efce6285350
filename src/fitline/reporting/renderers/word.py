"""Rendering of the report as a standalone Word file, without collapsible details or links to result files."""

import io
import zipfile
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import Any

import docx
from docx.enum.style import WD_STYLE_TYPE
from docx.enum.text import WD_ALIGN_PARAGRAPH
from docx.opc.constants import RELATIONSHIP_TYPE
from docx.oxml import OxmlElement
from docx.oxml.ns import qn
from docx.shared import Cm, Pt, RGBColor

from fitline.reporting import document as doc
from fitline.reporting.renderers.office_math import to_office_math
from fitline.results.naming import sanitize_text

_TEXT_WIDTH = Cm(16)  # on A4 paper
_FONT = "Calibri"
_CODE_FONT = "Consolas"
_HEADING_COLOR = RGBColor(0x1F, 0x2A, 0x37)
_ALIGNMENTS = frozendict(l=WD_ALIGN_PARAGRAPH.LEFT, c=WD_ALIGN_PARAGRAPH.CENTER, r=WD_ALIGN_PARAGRAPH.RIGHT)
_ZIP_EPOCH = 1980, 1, 1, 0, 0, 0  # The earliest ZIP timestamp, used for reproducible builds.
_MAX_CELL_LENGTH = 40  # characters that count towards a column's width
_CELL_PADDING = 3  # characters
_MAX_LABEL_COLUMNS = 2
_MAX_TABLE_LINE_LENGTH = 80  # characters, assuming a wide font
_TABLE_TEXT_STYLE = "Table Text"
_THICK_BORDER = "8"  # eighths of a point
_THIN_BORDER = "4"


def to_word(title: str, blocks: Sequence[doc.Block], read_image: Callable[[str], bytes]) -> bytes:
    """Return the bytes of a .docx file with fixed timestamps.

    `read_image` returns the PNG bytes for an image's path.
    """
    writer = _WordWriter(read_image, blocks)
    properties = writer.document.core_properties
    properties.title = sanitize_text(title)[:255]  # Word's maximum title length
    properties.author = properties.comments = properties.last_modified_by = ""
    properties.created = properties.modified = datetime(*_ZIP_EPOCH)
    for block in blocks:
        writer.write_block(block)
    saved_archive = io.BytesIO()
    writer.document.save(saved_archive)
    reproducible_archive = io.BytesIO()
    with zipfile.ZipFile(saved_archive) as source, zipfile.ZipFile(reproducible_archive, "w") as target:
        for name in source.namelist():
            target.writestr(zipfile.ZipInfo(name, _ZIP_EPOCH), source.read(name), zipfile.ZIP_DEFLATED)
    return reproducible_archive.getvalue()


def _create_element(tag: str, **attributes: str) -> Any:
    """Return an XML element whose tag and attributes are in the WordprocessingML namespace."""
    return OxmlElement(f"w:{tag}", {qn(f"w:{name}"): value for name, value in attributes.items()})


def _create_blank_document() -> Any:
    """Return an empty A4 document with the report's styles and page numbers."""
    document = docx.Document()
    section = document.sections[0]
    section.page_width = Cm(21)
    section.page_height = Cm(29.7)
    section.left_margin = section.right_margin = Cm(2.5)
    styles: Any = document.styles
    styles["Normal"].font.name = _FONT
    styles["Normal"].font.size = Pt(10.5)
    for name in ("Title", "Heading 1", "Heading 2", "Heading 3", "Caption"):
        styles[name].font.color.rgb = _HEADING_COLOR
    styles["Caption"].font.bold = False
    table_style = styles.add_style(_TABLE_TEXT_STYLE, WD_STYLE_TYPE.PARAGRAPH)
    table_style.base_style = styles["Normal"]
    table_style.font.size = Pt(9)
    table_style.paragraph_format.space_before = table_style.paragraph_format.space_after = Pt(1.5)
    footer = section.footer.paragraphs[0]
    footer.alignment = WD_ALIGN_PARAGRAPH.CENTER
    footer._p.append(_create_element("fldSimple", instr="PAGE"))
    return document


def _split_wide_table(table: doc.Table) -> Iterator[doc.Table]:
    """Yield `table` split by columns into tables that fit the page, each repeating the leading label columns."""
    rows = [table.header, *table.rows]
    min_widths = [_measure_longest_word(column) + _CELL_PADDING for column in zip(*rows, strict=True)]
    label_columns = list(
        range(min(len(table.column_alignments) - len(table.column_alignments.lstrip("l")), _MAX_LABEL_COLUMNS))
    )
    column_groups = [[*label_columns]]
    for column in range(len(label_columns), len(min_widths)):
        if (
            column_groups[-1] != label_columns
            and sum(min_widths[index] for index in [*column_groups[-1], column]) > _MAX_TABLE_LINE_LENGTH
        ):
            column_groups.append([*label_columns])
        column_groups[-1].append(column)
    for column_group in column_groups:
        body = [[row[column] for column in column_group] for row in table.rows]
        alignments = "".join(table.column_alignments[column] for column in column_group)
        yield doc.Table([table.header[column] for column in column_group], body, alignments, table.footer_row_count)


def _measure_longest_word(column: Sequence[doc.Text]) -> int:
    """Return the length of the longest word in `column`, capped at `_MAX_CELL_LENGTH`."""
    return min(
        max((len(word) for cell in column for word in doc.to_plain_text(cell).split()), default=0), _MAX_CELL_LENGTH
    )


def _compute_column_widths(rows: Sequence[Sequence[doc.Text]]) -> list[int]:
    """Return each column's width in EMU.

    Every column fits its longest word, and the spare width is divided in proportion to what each needs to avoid
    wrapping.
    """
    columns = [[doc.to_plain_text(cell)[:_MAX_CELL_LENGTH] for cell in column] for column in zip(*rows, strict=True)]
    word_lengths = list(map(_measure_longest_word, columns))
    shortfalls = [
        max(map(len, column)) - word_length for column, word_length in zip(columns, word_lengths, strict=True)
    ]
    spare_width = max(_MAX_TABLE_LINE_LENGTH - sum(word_lengths) - _CELL_PADDING * len(columns), 0)
    granted_fraction = min(spare_width / max(sum(shortfalls), 1), 1)
    widths = [
        word_length + _CELL_PADDING + granted_fraction * shortfall
        for word_length, shortfall in zip(word_lengths, shortfalls, strict=True)
    ]
    return [int(_TEXT_WIDTH * width / sum(widths)) for width in widths]


class _WordWriter:
    """A writer of blocks to a Word document.

    Bookmarks, links, borders and formulas are raw XML, since python-docx lacks them.
    """

    def __init__(self, read_image: Callable[[str], bytes], blocks: Sequence[doc.Block]) -> None:
        self.document = _create_blank_document()
        self.read_image = read_image
        anchors = (block.anchor for block in blocks if isinstance(block, doc.Heading) and block.anchor)
        self.bookmarks = {
            anchor: number for number, anchor in enumerate(anchors)
        }  # Word restricts bookmark names, so anchors are numbered.
        self.figure_count = 0

    def write_block(self, block: doc.Block, depth: int = 0) -> None:
        """Append `block`, nested `depth` lists deep. Collapsible blocks and details pages are skipped."""
        match block:
            case doc.Heading(level, text, anchor):
                heading = self.document.add_heading(sanitize_text(text), level - 1)
                if anchor:
                    number = str(self.bookmarks[anchor])
                    heading._p.append(_create_element("bookmarkStart", id=number, name=f"part{number}"))
                    heading._p.append(_create_element("bookmarkEnd", id=number))
            case doc.Paragraph(text) | doc.Notice(text) if doc.flatten_spans(text, include_author_only=False):
                self.write_text(self.document.add_paragraph(), text)
            case doc.Quote(text):
                self.write_text(self.document.add_paragraph(style="Quote"), text)
            case doc.Formula(text):
                self.document.add_paragraph()._p.append(to_office_math(text, is_block=True))
            case doc.Verbatim(text):
                self.write_text(self.document.add_paragraph(), doc.Code(text.rstrip()))
            case doc.ItemList():
                self.write_list(block, depth)
            case doc.Table():
                for part in _split_wide_table(block):
                    self.write_table(part)
            case doc.Image():
                self.write_figure(block)

    def write_list(self, block: doc.ItemList, depth: int) -> None:
        """Append a list. Item numbers are literal text, since Word's numbering would continue across lists."""
        style_suffix = "" if not depth else f" {min(depth + 1, 3)}"
        for index, item in enumerate(block.items):
            paragraph = self.document.add_paragraph(
                style=("List Bullet" if block.start is None else "List") + style_suffix
            )
            if block.start is not None:
                paragraph.add_run(f"{block.start + index}.\t")
            self.write_text(paragraph, item.text if isinstance(item, doc.NestedItem) else item)
            for nested_block in item.blocks if isinstance(item, doc.NestedItem) else []:
                self.write_block(nested_block, depth + 1)

    def write_figure(self, image: doc.Image) -> None:
        """Append `image` with a numbered caption."""
        self.figure_count += 1
        paragraph = self.document.add_paragraph()
        paragraph.paragraph_format.keep_with_next = True
        picture = paragraph.add_run().add_picture(io.BytesIO(self.read_image(image.path)), width=_TEXT_WIDTH)
        picture._inline.docPr.set("descr", sanitize_text(image.alt))
        caption = self.document.add_paragraph(style="Caption")
        caption.add_run(f"Figure {self.figure_count}. ").bold = True
        caption.add_run(sanitize_text(f"{image.alt}. {image.caption}".strip()))

    def write_table(self, block: doc.Table) -> None:
        """Append a journal-style table, ruled only at the top and bottom, below the header and above the footer."""
        rows = [block.header, *block.rows]
        table = self.document.add_table(len(rows), len(block.header))
        table.autofit = False
        style = self.document.styles[_TABLE_TEXT_STYLE].style_id
        widths = _compute_column_widths(rows)
        for column, width in zip(table.columns, widths, strict=True):
            column.width = width
        top_borders = {
            0: ("top", _THICK_BORDER),
            1: ("top", _THIN_BORDER),
            len(rows) - block.footer_row_count: ("top", _THIN_BORDER),
        }
        for index, (row, texts) in enumerate(zip(table.rows, rows, strict=True)):
            is_last = index == len(rows) - 1
            edges = [*filter(None, [top_borders.get(index)]), *([("bottom", _THICK_BORDER)] if is_last else [])]
            for cell, text, alignment, width in zip(row.cells, texts, block.column_alignments, widths, strict=True):
                cell.width = width
                borders = _create_element("tcBorders")
                borders.extend(_create_element(edge, val="single", sz=size, color="000000") for edge, size in edges)
                cell._tc.get_or_add_tcPr().append(borders)
                paragraph = cell.paragraphs[0]
                paragraph._p.style = style  # `paragraph.style` would search all styles for each cell
                paragraph.alignment = _ALIGNMENTS[alignment]
                paragraph.paragraph_format.keep_with_next = not is_last
                self.write_text(paragraph, text if index else doc.Strong(doc.to_plain_text(text)))
        table.rows[0]._tr.get_or_add_trPr().append(_create_element("tblHeader"))
        self.document.add_paragraph().paragraph_format.space_after = Pt(0)  # Keeps adjacent tables from merging.

    def write_text(self, paragraph: Any, text: doc.Text) -> None:
        """Append the formatted spans of `text` to `paragraph`, omitting author-only spans."""
        for span in doc.flatten_spans(text, include_author_only=False):
            if isinstance(span, doc.Math):
                paragraph._p.append(to_office_math(span.text, is_block=False))
                continue
            run = paragraph.add_run(sanitize_text(doc.to_plain_text(span)))
            match span:
                case doc.Strong():
                    run.bold = True
                case doc.Emphasis():
                    run.italic = True
                case doc.Code():
                    run.font.name = _CODE_FONT
                case doc.AnchorLink(_, anchor) if anchor in self.bookmarks:
                    run.bold = True
                    self.wrap_in_hyperlink(
                        paragraph, run, _create_element("hyperlink", anchor=f"part{self.bookmarks[anchor]}")
                    )
                case doc.WebLink(_, address):
                    run.underline = True
                    link = _create_element("hyperlink")
                    target = paragraph.part.relate_to(
                        sanitize_text(address), RELATIONSHIP_TYPE.HYPERLINK, is_external=True
                    )
                    link.set(qn("r:id"), target)
                    self.wrap_in_hyperlink(paragraph, run, link)

    @staticmethod
    def wrap_in_hyperlink(paragraph: Any, run: Any, link: Any) -> None:
        """Move `run` into the hyperlink element `link`, and append that to `paragraph`."""
        link.append(run._r)
        paragraph._p.append(link)
