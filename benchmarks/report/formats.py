"""Rows of text cells, formatted for a terminal, a spreadsheet or LaTeX."""

import csv
import io
import re
from collections.abc import Sequence

from tabulate import tabulate

Row = dict[str, str]
"""The cells of one table row, by column name. All rows of a table have the same columns."""

# Spreadsheets evaluate a cell that starts with one of these characters, unless it is a number.
_FORMULA_START = re.compile(r"^(?!-[\d.]+$)(?=\s*[=+@-])")


def sanitize_text(value: object) -> str:
    """Return `value` as text, with a space in place of each control character."""
    return "".join(character if character.isprintable() else " " for character in str(value))


def format_terminal_table(rows: Sequence[Row]) -> str:
    """Return aligned columns, with each header wrapped at its first space."""
    headers = {column: column.replace(" ", "\n", 1) for column in rows[0]}
    return tabulate(rows, headers, "simple", disable_numparse=True)


def format_latex_table(rows: Sequence[Row]) -> str:
    """Return a booktabs table, with LaTeX's special characters escaped."""
    table = tabulate(rows, "keys", "latex_booktabs", disable_numparse=True)
    # After the end of a row, LaTeX would read a leading [ or * as an option.
    return re.sub(r"(?m)^ (?=[\[*])", " {}", table)


def format_csv(rows: Sequence[Row]) -> str:
    """Return CSV text. A cell that a spreadsheet would evaluate gets a leading apostrophe."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(rows[0])
    for row in rows:
        writer.writerow(_FORMULA_START.sub("'", cell) for cell in row.values())
    return text.getvalue()
