"""A search's stored state: search.json says what it is, and batches/ has a file for each finished batch."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from esopt import EsoptError, exclusive, write_whole

FORMAT = 1


@dataclass(frozen=True)
class Candidate:
    number: int  # from 1, in the order of the model's replies
    parents: list[int]
    reply: str
    idea: str
    code: str
    cost: float  # infinite if the program is invalid, and null on disk
    error: str
    tokens: int

    @property
    def valid(self) -> bool:
        return not self.error


@dataclass(frozen=True)
class Offspring:
    generation: int
    operator: str
    sigma: float  # 0: the weights were not perturbed
    rewards: list[float] | None  # None: no update
    candidates: list[Candidate]
    generating_seconds: float
    scoring_seconds: float


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @contextmanager
    def opened(self, identity: dict[str, Any]) -> Iterator[None]:
        """For the one process that may write, and only if the search began with this identity."""
        with exclusive(self.folder):
            path, now = self.folder / "search.json", {"format": FORMAT} | json.loads(json.dumps(identity))
            if not path.exists() and not self._path(0).exists():
                _write(path, now)
            was = _read(path)
            if changes := [f"{k} was {was.get(k)} and is now {v}" for k, v in now.items() if was.get(k, v) != v]:
                raise EsoptError(f"Cannot resume {self.folder}: {'; '.join(changes)}.")
            if now.keys() - was.keys():  # it began before these were recorded
                _write(path, now)
            yield

    def batches(self) -> list[Offspring]:
        found: list[Offspring] = []
        while (path := self._path(len(found))).exists():
            batch = _read(path)
            stored = batch.pop("candidates")
            candidates = [Candidate(**c | {"cost": float("inf")} if c["error"] else c) for c in stored]
            found.append(Offspring(**batch, candidates=candidates))
        return found

    def record(self, index: int, batch: Offspring) -> None:
        candidates = [asdict(c) | ({} if c.valid else {"cost": None}) for c in batch.candidates]
        _write(self._path(index), asdict(batch) | {"candidates": candidates})

    def _path(self, index: int) -> Path:
        return self.folder / "batches" / f"{index:04}.json"


def _read(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise EsoptError(f"{path} is missing or damaged: {error}") from error


def _write(path: Path, content: dict[str, Any]) -> None:
    write_whole(path, json.dumps(content, indent=1, allow_nan=False))
