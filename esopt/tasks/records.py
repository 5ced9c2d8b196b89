"""Reads users' data files: JSONL, CSV and Parquet."""

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from esopt.errors import EsoptError

MAX_BYTES = 2 * 10**9  # rows are held in memory

Rows = Iterator[tuple[str, Any]]


def read_records(name: str, column: str, *synonyms: str) -> dict[str, dict[str, Any]]:
    """The file's rows, each under its place in the file. Every row must have a value in `column`, or in a synonym."""
    path, columns = Path(name).expanduser(), (column, *synonyms)
    readers = {".jsonl": _jsonl, ".ndjson": _jsonl, ".csv": _csv, ".tsv": _csv, ".parquet": _parquet}
    if not path.is_file():
        raise EsoptError(f"There is no file {name}.")
    if path.suffix.lower() not in readers:
        raise EsoptError(f"{name}: the file name must end in one of {', '.join(readers)}.")
    if path.stat().st_size > MAX_BYTES:
        raise EsoptError(f"{name} is larger than the limit of {MAX_BYTES / 1e9:g} GB.")
    try:
        records = {f"{name}, {place}": row for place, row in readers[path.suffix.lower()](path, columns)}
    except UnicodeDecodeError as error:
        raise EsoptError(f"{name} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, 'CSV UTF-8').") from error
    for place, row in records.items():
        if not isinstance(row, dict):
            raise EsoptError(f"{place}: each line must be one JSON object.")
        if not (found := next((name for name in columns if name in row), None)):
            raise EsoptError(f"{place}: no {_either(columns)} among the fields {', '.join(row)}.")
        if row[found] in (None, "", []):
            raise EsoptError(f"{place}: '{found}' is empty.")
    if not records:
        raise EsoptError(f"{name} has no rows.")
    return records


def _either(columns: tuple[str, ...]) -> str:
    return " or ".join(f"'{column}'" for column in columns)


def _jsonl(path: Path, columns: tuple[str, ...]) -> Rows:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                try:
                    yield f"line {number}", json.loads(line)
                except json.JSONDecodeError as error:
                    raise EsoptError(
                        f"{path}, line {number}: not one JSON object on one line ({error.msg})."
                    ) from error


def _csv(path: Path, columns: tuple[str, ...]) -> Rows:
    """Values stay text, as typed. The first row that names one of `columns` is the header, and shows the delimiter."""
    text = path.read_text(encoding="utf-8-sig")
    csv.field_size_limit(MAX_BYTES)
    candidates = []
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter)
        for _, row in zip(range(20), reader, strict=False):
            if any(cell.strip().lower() in columns for cell in row):
                candidates.append((reader.line_num, -len(row), delimiter, row))
                break
    if not candidates:
        raise EsoptError(f"{path}: no header with a {_either(columns)} column. The file starts {text[:80]!r}.")
    header_end, _, delimiter, cells = min(candidates, key=lambda found: found[:2])
    header = [cell.strip().lower() if cell.strip().lower() in columns else cell.strip() for cell in cells]
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise EsoptError(f"{path}: the column '{repeated[0]}' appears twice.")
    width = max(index for index, name in enumerate(header) if name) + 1
    padded = any(cell.startswith(" ") for cell in cells[1:])  # typed as `a, b`
    lines = io.StringIO(text).readlines()[header_end:]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=padded, strict=True)
    try:
        for row in reader:
            place = f"line {header_end + reader.line_num}"
            if row == cells or not any(cell.strip() for cell in row):
                continue
            if len(row) < width or any(cell.strip() for cell in row[len(header) :]):
                raise EsoptError(
                    f"{path}, {place}: {len(row)} fields under a header of {width}. Fill every column, "
                    f"and put text that holds {delimiter!r} or a line break in double quotes."
                )
            yield place, {name: cell for name, cell in zip(header, row, strict=False) if name}
    except csv.Error as error:
        raise EsoptError(f"{path}, line {header_end + reader.line_num}: a misplaced double quote ({error}).") from error


def _parquet(path: Path, columns: tuple[str, ...]) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.read_table(path).to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise EsoptError(f"{path} is not a Parquet file: {error}") from error
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))
