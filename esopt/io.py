"""Writing files so that a kill, a full disk or a second process corrupts nothing."""

import csv
import fcntl
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

from esopt.errors import EsoptError

FORMAT = 2  # of the whole run directory, and of the noise that seeds name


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
