"""Reading CSVs as people save them, and writing so that a kill, a full disk or a second process corrupts nothing."""

import csv
import fcntl
import io
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

from esopt.errors import EsoptError

FORMAT = 3  # of the whole run directory, and of the noise that seeds name
MAX_BYTES = 2 * 10**9  # of a file that is read, since its rows are held in memory
# A decimal comma, digit grouping or a percentage. We write none of them, and cannot tell which is meant.
_RESPELT = re.compile(r"[-+]?\d[\d.]*(?:[, \u00a0\u202f']\d[\d.]*)+(?:E[-+]?\d+)?|[-+]?\d[\d.,]* ?%")


def write_whole(path: Path, content: str | bytes) -> None:
    """Whole or not at all, and on the disk when this returns."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid4().hex}.part")  # of this writer alone
    try:
        with draft.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def write_rows(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """A CSV with a column for every key of any row."""
    text = io.StringIO()
    writer = csv.DictWriter(text, list({key: None for row in rows for key in row}), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    write_whole(path, text.getvalue())


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """For the one process that may write there. The system releases the lock when that process dies."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise EsoptError(f"{folder} is in use by another esopt process.") from None
        yield


def check_format(version: Any, path: Path) -> None:
    if version not in range(1, FORMAT + 1):
        raise EsoptError(f"{path} has format {version}, and this esopt reads formats up to {FORMAT}. Upgrade esopt.")


def check_size(path: Path) -> None:
    if path.stat().st_size > MAX_BYTES:
        raise EsoptError(f"{path} is larger than the limit of {MAX_BYTES / 1e9:g} GB.")


def read_text(path: Path, newline: str | None = None) -> str:
    check_size(path)
    try:
        with path.open(encoding="utf-8-sig", newline=newline) as file:
            return file.read()
    except UnicodeDecodeError as error:
        raise EsoptError(f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, 'CSV UTF-8').") from error


class CsvHeader(NamedTuple):
    line: int  # on which it ends
    delimiter: str
    cells: list[str]  # as typed
    columns: list[str]  # the name that rows get for each cell. A column without one is left out.
    padded: bool  # whether a space after a delimiter is only layout, as in `a, b`


def read_csv(
    path: Path, find_header: Callable[[list[str]], CsvHeader], check_row: Callable[[CsvHeader, list[str]], None]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line, and its cells as typed. `find_header` gets the file's lines, and `check_row` may raise
    ValueError. Blank rows are skipped, and so is a header that is repeated where two files were joined."""
    text = read_text(path, newline="")
    # Where all line ends are alike, those in cells are the system's too. Where they differ, a cell's are its own.
    lines = io.StringIO(text, newline=None if len(set(re.findall(r"\r\n?|\n", text))) == 1 else "").readlines()
    csv.field_size_limit(MAX_BYTES)
    header = find_header(lines)
    if repeated := [name for name in header.columns if name and header.columns.count(name) > 1]:
        raise EsoptError(f"{path}, line {header.line}: the column '{repeated[0]}' appears twice.")
    reader = csv.reader(lines[header.line :], delimiter=header.delimiter, skipinitialspace=header.padded, strict=True)
    line = header.line + 1
    try:
        for cells in reader:
            if cells != header.cells and any(cell.strip() for cell in cells):
                check_row(header, cells)
                yield line, {name: cell for name, cell in zip(header.columns, cells, strict=False) if name}
            line = header.line + reader.line_num + 1
    except (csv.Error, ValueError) as error:
        cause = f"a misplaced double quote ({error})" if isinstance(error, csv.Error) else error
        raise EsoptError(f"{path}, line {line}: {cause}.") from error


def read_rows(path: Path) -> list[dict[str, str]]:
    """A table that `write_rows` wrote, and that a spreadsheet may have saved since. Empty if there is no such file."""

    def first_row(lines: list[str]) -> CsvHeader:
        delimiter = max(",;\t", key=next(filter(str.strip, lines), "").count)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        cells = next((cells for cells in reader if "".join(cells).strip()), [])
        names = [cell.strip().lower() for cell in cells]
        if names and not (
            sum(map(bool, names)) > 1 and all(re.fullmatch(r"\w*|[a-z][\w./-]*", name) for name in names)
        ):
            advice = "the file must start with the columns' names, as they were written"
            raise EsoptError(f"{path}, line {reader.line_num}: {advice}.")
        return CsvHeader(reader.line_num, delimiter, cells, names, padded=True)

    truths = {"TRUE": "True", "FALSE": "False"}
    found = read_csv(path, first_row, _check_result) if path.exists() else ()
    rows = ({name: truths.get(cell.strip(), cell.strip()) for name, cell in row.items()} for _, row in found)
    return [row for row in rows if any(cell.lower() != name for name, cell in row.items())]  # a header in capitals


def _check_result(header: CsvHeader, cells: list[str]) -> None:
    if len(cells) != len(header.columns):
        raise ValueError(f"{len(cells)} fields under a header of {len(header.columns)}")
    for name, cell in zip(header.columns, map(str.strip, cells), strict=True):
        if cell and not name:
            raise ValueError("a value is in a column that the first line does not name")
        if _RESPELT.fullmatch(cell):
            raise ValueError(f"write {cell} as a plain number, such as 1234.5")
