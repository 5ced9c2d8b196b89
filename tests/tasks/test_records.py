import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from esopt import EsoptError
from esopt.io import MAX_BYTES
from esopt.tasks import records

ROWS = [{"prompt": 'Café, or "tea";\nwhich?', "answer": "007"}, {"prompt": "NA", "answer": "1.50"}]
CSV = 'prompt,answer\n"Café, or ""tea"";\nwhich?",007\nNA,1.50\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(records.read_records(name, "prompt").values())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CSV),
        ("windows.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("semicolons.csv", 'sep=;\nprompt;answer\n"Café, or ""tea"";\nwhich?";007\nNA;1.50'),
        ("tabs.tsv", 'prompt\tanswer\n"Café, or ""tea"";\nwhich?"\t007\nNA\t1.50\n'),
        ("sheet.csv", 'My data,,\n,,\nPrompt ,answer,\n"Café, or ""tea"";\nwhich?",007,\n,,\nNA,1.50,\n\n'),
        ("typed.csv", 'prompt, answer\n"Café, or ""tea"";\nwhich?", 007\nNA, 1.50\n'),
        ("joined.csv", CSV.replace("NA,", "prompt,answer\nNA,")),
        ("clean.jsonl", JSONL),
        ("windows.jsonl", "\ufeff" + JSONL.replace("\n", "\r\n\r\n")),
    ],
    ids=lambda value: value if "prompt" not in value else "",
)
def test_files_as_people_save_them(name, content):
    assert read(name, content) == ROWS


def test_parquet_with_chat_prompts():
    rows = [{"prompt": [{"role": "user", "content": "Hi"}], "answer": 3}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "rows.parquet")
    assert list(records.read_records("rows.parquet", "prompt").values()) == rows


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", CSV.encode("cp1252"), "not UTF-8"),
        ("a.csv", CSV.encode("utf-16"), "not UTF-8"),
        ("a.csv", "question,answer\na,b\n", "no header with a 'prompt' column"),
        ("a.csv", "prompt,answer\none, two,3\n", "line 2: 3 fields under a header of 2"),
        ("a.csv", 'prompt,answer\n"open,1\nnext,2\n', "misplaced double quote"),
        ("a.csv", "prompt,answer\n,3\n", "line 2: 'prompt' is empty"),
        ("a.csv", "prompt,a,a\n1,2,3\n", "appears twice"),
        ("a.csv", "prompt\n", "no rows"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": \n', "line 2: not one JSON object"),
        ("a.jsonl", '{"question": "a"}', "no 'prompt' among the fields question"),
        ("a.parquet", "text", "not a Parquet file"),
        ("a.xlsx", "text", "must end in"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files_are_refused_with_the_cause(name, content, cause):
    with pytest.raises(EsoptError, match=cause):
        read(name, content)


def test_a_file_past_the_limit_is_refused_unread():
    with Path("huge.jsonl").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(EsoptError, match="limit of 2 GB"):
        records.read_records("huge.jsonl", "prompt")
