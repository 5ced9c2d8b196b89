"""python -m experiments.math_docvqa.data [tasks=math,docvqa] [ids=FILE] [out=DIR]: the paper's data, from the hub."""

import json
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from esopt import EsoptError, write_whole
from experiments.command import ROOT, Arguments, run
from experiments.math_docvqa.questions import question_text

DATA = ROOT / "runs/math_docvqa/data"
DAPO, AIME, DOCVQA = "BytedTsinghua-SIA/DAPO-Math-17k", "MathArena/aime_2026", "lmms-lab/DocVQA"
Row = dict[str, Any]
Splits = dict[str, list[Row]]


def split_dapo(rows: Iterable[Row], ids: dict[str, list[str]] | None, sizes: tuple[int, int] = (400, 100)) -> Splits:
    """The hub repeats each problem about 100 times. `ids` names the rows of a published split."""
    wanted = {name for split in ("train", "test") for name in ids[split]} if ids else set()
    distinct: dict[str, Row] = {}
    named: dict[str, Row] = {}
    for row in rows:
        distinct.setdefault(_wording(row), row)
        if row["extra_info"]["index"] in wanted:
            named.setdefault(row["extra_info"]["index"], row)
    if absent := wanted - named.keys():
        raise EsoptError(f"{len(absent)} of the ids are not in DAPO-Math-17k, such as {min(absent)}.")
    taken = set(map(_wording, named.values()))
    rest = [distinct[wording] for wording in sorted(distinct.keys() - taken)]
    random.Random(42).shuffle(rest)
    train, test = sizes
    if ids:
        trained, tested = ([named[name] for name in ids[split]] for split in ("train", "test"))
        return {"train": trained, "dapo": tested, "validation": rest[:test]}
    return {"train": rest[:train], "dapo": rest[train : train + test], "validation": rest[train + test :][:test]}


def split_docvqa(dataset: Any, folder: Path) -> Splits:
    """The paper's 50 training questions, the next 100 for the test, and 50 more for validation. Saves their pages."""
    order = list(range(len(dataset)))
    random.Random(42).shuffle(order)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    rows = []
    for row in dataset.select(order[:200]):
        image = f"images/{int(row['questionId'])}.png"
        row["image"].save(folder / image)
        rows.append({key: row[key] for key in ("questionId", "question", "answers")} | {"image": image})
    return {"train": rows[:50], "docvqa": rows[50:150], "validation": rows[150:]}


def download(task: str, out: Path, ids: dict[str, list[str]] | None = None, mirror: Path = Path()) -> None:
    """`mirror` is a folder with copies of the hub's repositories, under their names."""
    import datasets

    if task == "math":
        splits = split_dapo(datasets.load_dataset(str(mirror / DAPO), split="train"), ids)
        splits["aime"] = list(datasets.load_dataset(str(mirror / AIME), split="train"))
    else:
        pages = datasets.load_dataset(str(mirror / DOCVQA), "DocVQA", split="validation", revision="539088ef")
        splits = split_docvqa(pages, out / task)
    write_splits(splits, out / task)


def write_splits(splits: Splits, folder: Path) -> None:
    for name, rows in splits.items():
        write_whole(folder / f"{name}.jsonl", "".join(f"{json.dumps(row)}\n" for row in rows))


def _wording(row: Row) -> str:
    return "".join(question_text(row).split())


def _read_ids(file: str) -> dict[str, list[str]]:
    try:
        ids = json.loads(Path(file).expanduser().read_bytes())
        return {split: [name.removeprefix("dapo_") for name in ids[split]] for split in ("train", "test")}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise EsoptError(f'{file} must be JSON, as {{"train": [ids], "test": [ids]}}: {error}') from error


def main() -> None:
    given = Arguments(tasks="math,docvqa", ids="", out=str(DATA))
    ids = _read_ids(given["ids"]) if given["ids"] else None
    for task in given.among("tasks", ("math", "docvqa")):
        download(task, given.path("out"), ids)
        print(f"Wrote {Path(given['out'], task)}")


if __name__ == "__main__":
    run(main)
