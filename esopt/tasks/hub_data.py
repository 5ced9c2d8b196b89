"""Hugging Face data sets, from the hub or from a folder."""

import re
from pathlib import Path
from typing import Any

from esopt.errors import EsoptError
from esopt.tasks.records import READERS


def is_data_set(name: str) -> bool:
    """Whether this names a folder or could name a data set on the hub, and not a file."""
    path = Path(name).expanduser()
    on_hub = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name, re.ASCII) and path.suffix.lower() not in READERS
    return path.is_dir() or bool(on_hub and not path.exists())


def open_data_set(name: str, config: str | None) -> dict[str, Any]:
    """Its splits by name. A saved `Dataset` is one split, `train`."""
    import datasets

    folder = Path(name).expanduser()
    try:
        if (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file():
            found = datasets.load_from_disk(str(folder))
        else:
            found = datasets.load_dataset(str(folder) if folder.is_dir() else name, config)
    except Exception as error:  # the library passes on those of Arrow, pandas and the hub's client
        what = "cannot be read as a data set" if folder.is_dir() else "is not a local path, and its download failed"
        advice = " Choose one with task.data_config." if "config" in str(error).lower() else ""
        raise EsoptError(f"{name} {what}: {error.__cause__ or error}{advice}") from error
    return dict(found) if isinstance(found, dict) else {"train": found}


def read_split(name: str, splits: dict[str, Any], split: str) -> dict[str, Any]:
    """The rows, each under its place. `split` may be a slice, such as `train[:1000]`."""
    from datasets import ReadInstruction

    try:
        parts = ReadInstruction.from_spec(split).to_absolute({key: len(rows) for key, rows in splits.items()})
    except ValueError as error:
        raise EsoptError(f"{name} has no split {split}. Its splits are {', '.join(splits)}.") from error
    if not (parts := [part for part in parts if part.from_ < part.to]):
        raise EsoptError(f"The split {split} of {name} has no rows.")
    return {
        f"{name}, split {part.splitname}, row {number}": row
        for part in parts
        for number, row in enumerate(splits[part.splitname].select(range(part.from_, part.to)).to_list(), part.from_)
    }
