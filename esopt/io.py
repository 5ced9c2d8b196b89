"""Writing files so that a kill, a full disk or a second process corrupts nothing."""

import csv
import fcntl
import io
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

from esopt.errors import EsoptError

FORMAT = 2  # of the whole run directory, and of the noise that seeds name
MAX_BYTES = 10**9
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
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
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
