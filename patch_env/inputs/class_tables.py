"""Parses text files that list classes: plain lines, tables with a header row, and JSON."""

import ast
import csv
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from patch_env.errors import InputError
from patch_env.inputs.files import PathLike, read_text

_DELIMITERS = "\t;|,"
_INDEX_HEADER = re.compile(r"(?i)((class|label|category)[ _-]?)?(id|idx|index|number|num|no\.?|#)")
_NAME_HEADER = re.compile(r"(?i)((class|label|category|display)[ _-]?)?names?:?")
_CLASS_HEADER = re.compile(r"(?i)(class|classes|labels?|category|categories):?")
_MAX_TITLE_LINES = 10
_COMMENT_LINE = re.compile(r"(# |// |```).*|sep=.?")
_EMPTY_ROW = re.compile(r'[\s",;|]*|\|[-:|\s]+')  # The second form is a Markdown table's rule.
_INDEX = r'"?(?P<index>\d{1,9})(\.0+)?"?'
_NUMBERED_LINE = re.compile(rf"{_INDEX}\s*(?P<separator>[\s,;:=)|]|\.(?!\d))\s*(?P<name>\S.*)")
_NAME_THEN_INDEX = re.compile(rf"(?P<name>.*\S)\s*(?P<separator>[\t,;:=|])\s*{_INDEX}")
_NAME_SPACE_INDEX = re.compile(rf"(?P<name>.*\S) +{_INDEX}")


class IndexedName(NamedTuple):
    class_index: int
    name: str


def read_lines(source: PathLike, argument: str) -> list[str]:
    """Return a file's stripped lines, without empty rows, comments and a title."""
    path = Path(source).expanduser()
    if not path.is_file():
        raise InputError(f"{argument} must be a text file; {path} is not one")
    lines = [line.strip(" \xa0\ufeff") for line in read_text(path).splitlines()]
    lines = [line for line in lines if not _COMMENT_LINE.fullmatch(line)]
    match lines:
        case [_title, gap, header, *_] if _EMPTY_ROW.fullmatch(gap) and _is_name_header(header):
            lines = lines[2:]
    return [line for line in lines if not _EMPTY_ROW.fullmatch(line)]


def strip_quotes(text: str) -> str:
    return text.strip(" \xa0\t,;|").strip("\"'“”‘’").strip()  # noqa: RUF001


def parse_literal(text: str) -> Any:
    """Return the JSON or Python literal in `text`, or None if it is neither."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
            continue
    return None


def parse_json_lines(lines: list[str], description: str) -> Any:
    """Return the list or object in `lines`, or None if they do not start like one."""
    text = "\n".join(lines).strip()
    if not text.startswith(("[", "{")):
        return None
    content = parse_literal(text)
    if not isinstance(content, list | dict):
        raise InputError(f"{description} is not a valid JSON list or object")
    return content


def is_index_range(indices: Sequence[int]) -> bool:
    """Whether `indices` are consecutive from 0 or from 1, in any order."""
    return any(sorted(indices) == list(range(first, first + len(indices))) for first in (0, 1))


def sort_by_index(entries: Sequence[IndexedName], description: str) -> list[str]:
    indices = sorted(entry.class_index for entry in entries)
    if not is_index_range(indices):
        first = min(indices[0], 1)
        pairs = enumerate(indices, first)
        expected, index = next((expected, index) for expected, index in pairs if expected != index)
        raise InputError(
            f"{description} must number its classes consecutively from 0; "
            f"expected index {expected}, got {index}"
        )
    return [entry.name for entry in sorted(entries)]


def parse_names(lines: list[str], description: str) -> list[str]:
    """Return the class names in `lines`, in index order. Errors start with `description`."""
    if len(lines) == 1:
        names = [strip_quotes(name) for name in re.split("[,;\t]", strip_quotes(lines[0]))]
        is_header = all(_is_name_header(name) or _INDEX_HEADER.fullmatch(name) for name in names)
        return [] if is_header else names
    for line_index, line in enumerate(lines[:-1][:_MAX_TITLE_LINES]):
        delimiters = [delimiter for delimiter in _DELIMITERS if delimiter in line] or [" "]
        for delimiter in delimiters:
            if _has_header_row(lines[line_index:], delimiter):
                return _parse_table(lines[line_index:], delimiter, description)
    if lines and _is_name_header(strip_quotes(lines[0])):
        lines = [line for line in lines if line != lines[0]]
    return _parse_list(lines, description)


def _split_row(line: str, delimiter: str) -> list[str]:
    try:
        (cells,) = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    except csv.Error:
        return [line]
    return [cell.strip() for cell in cells]


def _is_name_header(cell: str) -> bool:
    return bool(_NAME_HEADER.fullmatch(cell) or _CLASS_HEADER.fullmatch(cell))


def _parse_integer(cell: str) -> int | None:
    numeral = re.fullmatch(r"(\d{1,9})([.,]0*)?", cell)  # Spreadsheets save 7 as 7.0 or 7,0.
    return int(numeral[1]) if numeral else None


def _has_header_row(lines: list[str], delimiter: str) -> bool:
    """Whether the first of two or more `lines` titles several columns."""
    header = _split_row(lines[0], delimiter)
    if len(header) < 2 or any(_parse_integer(title) is not None for title in header):
        return False
    first_row_numbers = set(map(_parse_integer, _split_row(lines[1], delimiter))) - {None}
    has_name_title = any(map(_is_name_header, header))
    has_index_title = any(map(_INDEX_HEADER.fullmatch, header))
    if delimiter == " ":  # Names have spaces too, as in "id card" or "first class".
        return has_name_title and has_index_title and bool(first_row_numbers)
    if has_name_title and has_index_title:
        return True
    if first_row_numbers:
        # Under unknown titles, a table that starts at 1 may be one whose row 0 is damaged.
        has_several_titles = sum(map(bool, header)) > 1
        return has_name_title or has_index_title or (has_several_titles and 0 in first_row_numbers)
    lists_synonyms = ", " in lines[0]
    return has_name_title and not lists_synonyms and all(delimiter in line for line in lines)


def _parse_table(lines: list[str], delimiter: str, description: str) -> list[str]:
    """`lines` start with the header row."""
    header, *rows = (_split_row(line, delimiter) for line in lines)
    last_column = len(header) - 1
    # The last column may hold unquoted delimiters, as in "0,tench, Tinca tinca".
    rows = [
        [*row[:last_column], *[""] * (last_column - len(row)), delimiter.join(row[last_column:])]
        for row in rows
        if row != header
    ]
    columns = [[strip_quotes(row[column]) for row in rows] for column in range(len(header))]
    index_column = _find_index_column(header, columns)
    names = columns[_find_name_column(header, columns, index_column, description)]
    if index_column is None:
        return names
    entries = []
    for cell, name in zip(columns[index_column], names, strict=True):
        if (index := _parse_integer(cell)) is None:
            raise InputError(f"{description} must have an index for {name!r}; got {cell!r}")
        entries.append(IndexedName(index, name))
    return sort_by_index(entries, description)


def _find_index_column(header: list[str], columns: list[list[str]]) -> int | None:
    """Prefer a column that is titled as the index to one that only counts like it."""
    titled_columns = []
    counting_columns = []
    for column, (title, cells) in enumerate(zip(header, columns, strict=True)):
        integers = [value for cell in cells if (value := _parse_integer(cell)) is not None]
        if integers and _INDEX_HEADER.fullmatch(title):
            titled_columns.append(column)
        elif integers and is_index_range(integers) and not _NAME_HEADER.fullmatch(title):
            counting_columns.append(column)
    # A column without a title is a row number, as pandas writes it.
    counting_columns.sort(key=lambda column: not header[column])
    return next(iter(titled_columns + counting_columns), None)


def _find_name_column(
    header: list[str], columns: list[list[str]], index_column: int | None, description: str
) -> int:
    candidates = [
        column for column in range(len(header)) if column != index_column and any(columns[column])
    ]
    for pattern in (_NAME_HEADER, _CLASS_HEADER, re.compile(".+")):
        matches = [column for column in candidates if pattern.fullmatch(header[column])]
        if len(matches) == 1:
            return matches[0]
    raise InputError(
        f"{description} must have one column titled 'name'; its header is {', '.join(header)}"
    )


def _parse_entry(match: re.Match[str]) -> IndexedName:
    return IndexedName(int(match["index"]), strip_quotes(match["name"]))


def _parse_list(lines: list[str], description: str) -> list[str]:
    """Each line is a name, which may have its index before or after it."""
    for pattern in (_NUMBERED_LINE, _NAME_THEN_INDEX):
        matches = [match for line in lines if (match := pattern.fullmatch(line.strip(" \t,;|")))]
        entries = list(map(_parse_entry, matches))
        # After a space, a number can be part of a name, as in "20 km/h" or "1 euro".
        has_delimiters = all(match["separator"] != " " for match in matches)
        is_numbered = is_index_range([entry.class_index for entry in entries])
        is_numbered = is_numbered and len({entry.name for entry in entries}) > 1
        if (
            len(entries) == len(lines)
            and (is_numbered or _is_numbered_from_zero(entries) or has_delimiters)
            and entries
        ):
            return sort_by_index(entries, description)
        if is_numbered and (has_delimiters or min(entries).class_index == 0):
            line = next(line for line in lines if not pattern.fullmatch(line.strip(" \t,;|")))
            raise InputError(f"{description} numbers its classes, but {line!r} has no index")
    return _parse_trailing_indices(lines, description) or [strip_quotes(line) for line in lines]


def _is_numbered_from_zero(entries: Sequence[IndexedName]) -> bool:
    """Whether different names have the numbers 0 and 1, unlike "0 km/h" and "1 km/h"."""
    names = {entry.class_index: entry.name for entry in entries}
    return names.keys() >= {0, 1} and names[0] != names[1]


def _parse_trailing_indices(lines: list[str], description: str) -> list[str] | None:
    """Parse lines such as "cat 2". Return None if the numbers are part of the names."""
    matches = [match for line in lines if (match := _NAME_SPACE_INDEX.fullmatch(line))]
    entries = list(map(_parse_entry, matches))
    if len({entry.name for entry in entries}) < len(lines):
        return None
    if _is_numbered_from_zero(entries):
        return sort_by_index(entries, description)
    if is_index_range([entry.class_index for entry in entries]) and entries != sorted(entries):
        raise InputError(
            f"{description} is ambiguous: the number in {lines[0]!r} may be an index or part of "
            "the name. Put a comma before each index, or an index and a comma before each name"
        )
    return None
