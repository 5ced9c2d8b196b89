"""Reads the CSVs that runs and experiments write. People open them in spreadsheets, and sometimes save them."""

import csv
import re
from io import StringIO
from pathlib import Path

from esopt import EsoptError

MAX_BYTES = 10**9
# A decimal comma, digit grouping or a percentage. We write none of them, and cannot tell which is meant.
_RESPELT = re.compile(r"[-+]?\d[\d.]*(?:[, \u00a0\u202f']\d[\d.]*)+(?:E[-+]?\d+)?|[-+]?\d[\d.,]* ?%")


def read_rows(path: Path) -> list[dict[str, str]]:
    """Empty if there is no such file."""
    if not path.exists():
        return []
    if path.stat().st_size > MAX_BYTES:
        raise EsoptError(f"{path} is larger than the limit of {MAX_BYTES / 1e9:g} GB.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise EsoptError(f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, 'CSV UTF-8').") from error
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        lines = (cells for line in reader if any(cells := [cell.strip() for cell in line]))
        header = [name.lower() for name in next(lines, [])]
        if header and not (sum(map(bool, header)) > 1 and all(re.fullmatch(r"\w*", name) for name in header)):
            raise ValueError("the file must start with the columns' names, as they were written")
        return [_row(header, line) for line in lines if [cell.lower() for cell in line] != header]
    except (ValueError, csv.Error) as error:
        raise EsoptError(f"{path}, line {reader.line_num}: {error}.") from error


def _row(header: list[str], cells: list[str]) -> dict[str, str]:
    if len(cells) != len(header):
        raise ValueError(f"{len(cells)} fields under a header of {len(header)}")
    if any(cell and not name for name, cell in zip(header, cells, strict=True)):
        raise ValueError("a value is in a column that the first line does not name")
    if respelt := next(filter(_RESPELT.fullmatch, cells), None):
        raise ValueError(f"write {respelt} as a plain number, such as 1234.5")
    truths = {"TRUE": "True", "FALSE": "False"}
    return {name: truths.get(cell, cell) for name, cell in zip(header, cells, strict=True) if name}
