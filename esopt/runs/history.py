"""history.jsonl: a line for each generation. With the base model, an ES run's history is the trained model."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from esopt.errors import EsoptError
from esopt.io import FORMAT, check_format
from esopt.es.strategy import Member, Table, Update



@dataclass(frozen=True)
class Origin:
    """What a run started from. The first line holds it, and a later line does if more has become known."""

    model: dict[str, Any]  # name, revision, dtype, the weights' fingerprint, and hashes of the other `files`
    task: dict[str, Any]  # hashes of its code, its data and some problems
    decay_generations: int  # the length of the sigma schedule, which extending the run does not change
    settings: dict[str, Any] = field(default_factory=dict)  # those that may not change, by key
    hook: str | None = None  # a hash of its code

    def completed_by(self, now: "Origin") -> "Origin":
        """With what `now` knows and this does not, as when this is of an earlier format."""
        model = now.model | self.model | {"files": now.model["files"] | self.model.get("files", {})}
        model |= {"stamp": now.model["stamp"]} if "stamp" in now.model else {}  # the same weights, in files of today
        return Origin(model, now.task | self.task, self.decay_generations, now.settings, self.hook or now.hook)


@dataclass(frozen=True)
class Record:
    """A generation of ES, which can be replayed."""

    generation: int
    seeds: list[int]
    rewards: list[float] | None  # None if every problem was dropped
    sigma: float
    alpha: float
    table: Table | None
    skill: str | None = None  # only where the hook changed it
    stats: dict[str, Any] = field(default_factory=dict)  # the row of train.csv
    origin: Origin | None = None

    @property
    def update(self) -> Update:
        members = [Member(seed, self.sigma, self.table) for seed in self.seeds]
        return Update(members, self.rewards or [0.0] * len(members), self.alpha)


@dataclass(frozen=True)
class Snapshot:
    """A generation of a gradient method. Its weights are in a file, for as long as that is kept."""

    generation: int
    rewards: list[float] | None
    fingerprint: str = ""  # of the weights
    skill: str | None = None
    stats: dict[str, Any] = field(default_factory=dict)
    origin: Origin | None = None


Line = Record | Snapshot


class History:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.records: list[Line] = []
        content = path.read_bytes() if path.exists() else b""
        self.is_torn = False  # by a kill during the last write
        for number, line in enumerate(content.splitlines(keepends=True), 1):
            try:
                if line.strip():
                    self.records.append(self._parse(json.loads(line)))
            except (ValueError, TypeError, KeyError) as error:
                if line.endswith(b"\n"):
                    raise EsoptError(f"{path}, line {number} is damaged: {error}") from error
                content, self.is_torn = content.removesuffix(line), True
        self._size = len(content)
        self._separator = b"\n" if content and not content.endswith(b"\n") else b""

    def __len__(self) -> int:
        return len(self.records)

    @property
    def origin(self) -> Origin | None:
        return next((record.origin for record in reversed(self.records) if record.origin), None)

    def weights_path(self, generation: int) -> Path:
        return self.path.parent / "weights" / f"{generation:04}.safetensors"

    def restorable(self) -> list[int]:
        """The generations that can be replayed or loaded, from 0. The last must be, or the run is damaged."""
        earlier = [r for r in self.records[:-1] if isinstance(r, Record) or self.weights_path(r.generation).exists()]
        return [0, *(record.generation for record in (*earlier, *self.records[-1:]))]

    def append(self, record: Line) -> None:
        """The generation counts once this returns."""
        line = self._separator + json.dumps({"format": FORMAT} | asdict(record), allow_nan=False).encode() + b"\n"
        with self.path.open("ab") as file:
            file.truncate(self._size)
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
        self._size, self._separator = self._size + len(line), b""
        self.records.append(record)

    def _parse(self, line: Any) -> Line:
        check_format(line["format"], self.path)
        if line.pop("format") == 1 and line["origin"] and "seeds" in line:  # its settings show only in its update
            shown = {"alpha": line["alpha"], "sigma": line["sigma"], "population": len(line["seeds"])}
            shown["noise"] = "shared" if line["table"] else "independent"
            line["origin"]["settings"] = {f"es.{name}": value for name, value in shown.items()}
        line["origin"] = line["origin"] and Origin(**line["origin"])
        if line["generation"] != len(self.records) + 1 or not (self.records or line["origin"]):
            raise ValueError(f"expected generation {len(self.records) + 1}, found {line['generation']}")
        if "fingerprint" in line:
            return Snapshot(**line)
        record = Record(**line | {"table": line["table"] and Table(**line["table"])})
        if len(record.update.rewards) != len(record.seeds):
            raise ValueError("it has not one reward for each seed")
        return record
