"""Reads users' data files: JSON, JSONL, CSV, TSV and Parquet. The same rows give the same prompts from each."""

import csv
import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from esopt.errors import EsoptError
from esopt.io import CsvHeader, check_size, read_csv, read_text
from esopt.tasks.environments.protocol import Observation
from esopt.text.messages import check_messages

HEADER_ROWS = 20  # of a table, among which its header must be

Rows = Iterator[tuple[str, Any]]
_BLANK = re.compile(r"\s*")
_ID = re.compile(r"[\w./:-]+", re.ASCII)


class Splits(dict[str, Any]):
    """A task's rows by split. Training rows never stand in for validation rows that the user did not give."""

    def __missing__(self, split: str) -> Any:
        raise EsoptError(f"This task has no {split} problems apart from those that it trains on. Give task.{split}.")


def read_records(name: str, column: str, *synonyms: str) -> dict[str, dict[str, Any]]:
    """The file's rows, each under its place in the file. Every row must have a value in `column`, or in a synonym."""
    columns = (column, *synonyms)
    rows = read_file(name, columns)
    for place, row in rows.items():
        first, *others = named_columns(row, columns, place)
        if rivals := [other for other in others if _could_be_meant(row[other], row[first])]:
            raise EsoptError(f"{place}: two columns could be meant, '{first}' and '{rivals[0]}'. Rename one of them.")
    return rows


def read_file(name: str, columns: tuple[str, ...]) -> dict[str, Any]:
    """The rows by place, unchecked. A table's header is the row that names one of `columns`."""
    path = Path(name).expanduser()
    if not path.is_file():
        raise EsoptError(f"There is no file {name}.")
    if path.suffix.lower() not in READERS:
        raise EsoptError(f"{name}: the file name must end in one of {', '.join(READERS)}.")
    rows = {f"{name}, {place}": row for place, row in READERS[path.suffix.lower()](path, columns)}
    if not rows:
        raise EsoptError(f"{name} has no rows.")
    return rows


def is_missing(value: Any) -> bool:
    """Each format has its own way to leave a value out: null, an empty cell, or pandas' NaN."""
    return value in (None, "", []) or value != value


def read_prompt(value: Any) -> Observation:
    """Text, or a checked chat up to where the model is to reply: the assistant's last messages are the gold answer."""
    value = decoded_chat(value)
    if type(value) in (str, int, float):  # in a table, a number is text already
        return str(value)
    if not isinstance(value, list):
        raise EsoptError(f"The prompt must be text or a list of chat messages, not {value!r:.80}.")
    chat = list(value)
    while chat and isinstance(last := chat[-1], dict) and last.get("role") == "assistant" and not last.get("prefix"):
        chat.pop()
    if len(chat) < len(value) and all(isinstance(m, dict) and m.get("role") == "system" for m in chat):
        raise EsoptError("The chat asks nothing: it has no user message before the assistant's answer.")
    check_messages(chat)
    return chat


def decoded_chat(value: Any) -> Any:
    """A table's cell can hold a chat only as JSON text. Any other value is returned as it is."""
    if not (isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*["']""", value)):
        return value
    if not all(re.search(rf"""["']{key}["']\s*:""", value) for key in ("role", "content")):
        return value
    try:
        chat, end = _DECODER.raw_decode(value, value.index("["))
    except (ValueError, RecursionError) as error:
        raise EsoptError(f"The prompt looks like a chat but is not JSON, as json.dumps writes it ({error}).") from error
    return value if value[end:].strip() else chat  # text that only begins by quoting a chat


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """For JSON's `object_pairs_hook`. Left alone, the decoder keeps the last of two values without a word."""
    fields = dict(pairs)
    if len(fields) < len(pairs) and (repeated := [key for key, value in pairs if repr(value) != repr(fields[key])]):
        raise ValueError(f"the key '{repeated[0]}' appears twice")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys)


def named_columns(row: Any, columns: tuple[str, ...], place: str, advice: str = "") -> list[str]:
    """Those of `columns` in which the row has a value: at least one. It corrects their capitals in the row."""
    if not isinstance(row, dict):
        raise EsoptError(f"{place}: each row must be one JSON object, not {row!r:.80}.")
    for key in list(row):
        if (name := key.strip().lower()) in columns and name not in row:
            row[name] = row.pop(key)
    if not (present := [name for name in columns if name in row]):
        raise EsoptError(f"{place}: no {_either(columns)} among the fields {', '.join(row)}. {advice}".strip())
    if not (filled := [name for name in present if not is_missing(row[name])]):
        raise EsoptError(f"{place}: '{present[0]}' is empty.")
    return filled


def _could_be_meant(other: Any, first: Any) -> bool:
    """Beside a sentence, neither an id is a rival nor a prompt that was built around that sentence."""
    if not isinstance(first, str) or _ID.fullmatch(first):
        return str(other) != str(first)
    spellings = (first.strip(), json.dumps(first.strip())[1:-1], json.dumps(first.strip(), ensure_ascii=False)[1:-1])
    text = other if isinstance(other, str) else json.dumps(other, default=str)
    return not _ID.fullmatch(text) and not any(spelling in text for spelling in spellings)


def _either(columns: tuple[str, ...]) -> str:
    return " or ".join(f"'{column}'" for column in columns)


def _json(path: Path, columns: tuple[str, ...]) -> Rows:
    """One array of rows, or one row a line. Both are found under either suffix."""
    text = read_text(path)
    if re.match(r"\s*\[", text):
        yield from _json_array(path, text)
        return
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                yield f"line {number}", _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                raise EsoptError(f"{path}, line {number}: not one JSON object on one line ({cause}).") from error


def _json_array(path: Path, text: str) -> Rows:
    """Decoded a row at a time, since only that tells each row's line."""

    def after_blanks(position: int) -> int:
        return _BLANK.match(text, position).end()  # type: ignore[union-attr]

    position, line, counted, number = after_blanks(text.index("[") + 1), 1, 0, 0
    try:
        while not text.startswith("]", position):
            if number and not text.startswith(",", position):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, position)
            position = after_blanks(position + bool(number))
            line, counted, number = line + text.count("\n", counted, position), position, number + 1
            row, position = _DECODER.raw_decode(text, position)
            yield f"line {line}, row {number}", row
            position = after_blanks(position)
        if (end := after_blanks(position + 1)) < len(text):
            raise json.JSONDecodeError("More follows the array", text, end)
    except (ValueError, RecursionError) as error:
        line, cause = getattr(error, "lineno", line), getattr(error, "msg", error)
        raise EsoptError(f"{path}, line {line}: not one JSON array of rows ({cause}).") from error


def _csv(path: Path, columns: tuple[str, ...]) -> Rows:
    """Values stay text, as typed."""

    def check_row(header: CsvHeader, cells: list[str]) -> None:
        width = max(index for index, name in enumerate(header.columns) if name) + 1
        extra = cells[len(header.columns) :]  # even an empty one may be the comma that a prompt ends in
        if len(cells) < width or any(cell.strip() for cell in extra) or (extra and header.columns[-1] in columns):
            raise ValueError(
                f"{len(cells)} fields under a header of {width}. Fill every column, "
                f"and put text that holds {header.delimiter!r} or a line break in double quotes"
            )

    return ((f"line {line}", row) for line, row in read_csv(path, partial(_find_header, path, columns), check_row))


def _find_header(path: Path, columns: tuple[str, ...], lines: list[str]) -> CsvHeader:
    """A row that names one of `columns`. It also shows the delimiter."""

    def is_single(row: CsvHeader) -> bool:
        return sum(map(bool, row.columns)) == 1

    own = "\t" if path.suffix.lower() == ".tsv" else ","
    found = []
    for delimiter in dict.fromkeys(f"{own},;\t|"):
        reader = csv.reader(lines, delimiter=delimiter)
        for cells in islice(reader, HEADER_ROWS):
            names = [name.lower() if name.lower() in columns else name for name in map(str.strip, cells)]
            if set(names) & set(columns):
                padded = any(cell.startswith(" ") for cell in cells[1:])
                found.append(CsvHeader(reader.line_num, delimiter, cells, names, padded))
        if found and own == "\t":  # in a TSV, the other signs are text
            break
    if not found:
        start = "".join(lines[:80])[:80]
        raise EsoptError(f"{path}: no header with a {_either(columns)} column. The file starts {start!r}.")
    # A title such as `Prompt` looks like a header of one column, and gives way to a wider one or to the next row.
    first, *others = sorted(found, key=lambda row: (is_single(row), row.line, -len(row.cells)))
    below = (row for row in others if row.line > first.line and not "".join(lines[first.line : row.line - 1]).strip())
    return next(below, first) if is_single(first) else first


def _parquet(path: Path, columns: tuple[str, ...]) -> Rows:
    import pyarrow
    import pyarrow.parquet

    check_size(path)
    try:
        table = pyarrow.parquet.ParquetFile(path).read()
    except (pyarrow.ArrowException, OSError) as error:
        raise EsoptError(f"{path} is not a Parquet file: {error}") from error
    if repeated := [name for name in table.column_names if table.column_names.count(name) > 1]:
        raise EsoptError(f"{path}: the column '{repeated[0]}' appears twice.")
    return ((f"row {number}", row) for number, row in enumerate(table.to_pylist(), 1))


READERS = {".jsonl": _json, ".ndjson": _json, ".json": _json, ".csv": _csv, ".tsv": _csv, ".parquet": _parquet}
