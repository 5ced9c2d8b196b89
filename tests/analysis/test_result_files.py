"""Result CSVs after a spreadsheet has saved them, and under several writers."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from analysis.data import read
from esopt import EsoptError, read_rows
from experiments.results import replace_rows

CLEAN = 'seed,skill,hardware,success\n0,True,"EPYC, 2 cores",0.5\n1,False,x,\n'


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n").replace("True", "TRUE"),
        "\nSeed;Skill;Hardware;Success;\n0;TRUE;EPYC, 2 cores;0.5;\n;;;;\n1;FALSE;x;;\n",
        "seed\tskill\thardware\tsuccess\n0\tTrue\tEPYC, 2 cores\t5E-01\n1\tFalse\tx\t",
        CLEAN.replace("\n1,", "\nseed,skill,hardware,success\n1,"),
    ],
)
def test_a_saved_file_reads_as_a_clean_one(saved):
    Path("clean.csv").write_text(CLEAN)
    Path("saved.csv").write_bytes(saved.encode())
    assert read(Path("saved.csv")).equals(read(Path("clean.csv"))) and read(Path("clean.csv"))["success"][0] == 0.5


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (CLEAN.replace("0.5", "50%").encode(), "line 2: write 50% as a plain number"),
        (CLEAN.replace("0.5", '"1,234"').encode(), "line 2: write 1,234 as a plain number"),
        (CLEAN.replace("0.5", "0,5").encode(), "line 2: 5 fields under a header of 4"),
        (f"My results,,,\n{CLEAN}".encode(), "line 1: the file must start with the columns' names"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_doubtful_file_is_refused_and_kept(saved, cause):
    (path := Path("saved.csv")).write_bytes(saved)
    with pytest.raises(EsoptError, match=cause):
        replace_rows(path, {"seed": 2}, [{"seed": 2}])
    assert path.read_bytes() == saved


def test_writers_replace_their_own_rows_and_lose_no_others():
    (path := Path("table.csv")).write_text("seed,value\n3.0,old\n")
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda seed: replace_rows(path, {"seed": seed}, [{"seed": seed, "value": 1}]), range(40)))
    assert sorted(int(row["seed"]) for row in read_rows(path)) == list(range(40))


def test_a_full_disk_leaves_the_old_file_and_no_draft(monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (path := Path("table.csv")).write_text(CLEAN)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*table\.csv"):
        replace_rows(path, {"seed": 2}, [{"seed": 2}])
    assert path.read_text() == CLEAN and list(Path().iterdir()) == [path]
