"""history.jsonl: a line for each generation. With the base model, an ES run's history is the trained model."""

import json
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from esopt.errors import EsoptError
from esopt.es.shaping import z_scores
from esopt.es.update import Focus, NoiseSum, NoiseTable, Update
from esopt.io import FORMAT, check_format
from esopt.runs.focus_files import load_focus, save_focus
from esopt.runs.origin import Origin


@dataclass(frozen=True)
class Record:
    """A generation of ES. Replay needs only `update`: the rest says how it came about."""

    generation: int
    seeds: list[int]
    rewards: list[float] | None  # None if every problem was dropped
    sigma: float
    alpha: float
    table: NoiseTable | None
    update: Update
    skill: str | None = None  # only where the hook changed it
    stats: dict[str, Any] = field(default_factory=dict)  # the row of train.csv
    origin: Origin | None = None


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
        self.focus: Focus | None = None  # all its updates name the same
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
        for part in record.update.sums if isinstance(record, Record) else ():
            if part.focus and part.focus != self.focus:
                save_focus(part.focus, self.path.parent)
                self.focus = part.focus
        line = self._separator + json.dumps({"format": FORMAT} | _as_data(record), allow_nan=False).encode() + b"\n"
        with self.path.open("ab") as file:
            file.truncate(self._size)
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
        self._size, self._separator = self._size + len(line), b""
        self.records.append(record)

    def _parse(self, line: Any) -> Line:
        check_format(version := line.pop("format"), self.path)
        if line["generation"] != len(self.records) + 1 or not (self.records or line["origin"]):
            raise ValueError(f"expected generation {len(self.records) + 1}, found {line['generation']}")
        if "fingerprint" in line:
            return Snapshot(**line | {"origin": line["origin"] and Origin(**line["origin"])})
        line = _from_format_1(line) if version == 1 else line
        for part in line["update"]["sums"] if version == 2 else ():
            part["dense_stacks"] = True
        parts = {"origin": line["origin"] and Origin(**line["origin"]), "update": self._read_update(line["update"])}
        return Record(**line | parts | {"table": _read_table(line["table"])})

    def _read_update(self, data: dict[str, Any]) -> Update:
        terms = []
        for part in data["sums"]:
            if part["focus"] and not (self.focus and self.focus.name == part["focus"]):
                self.focus = load_focus(part["focus"], self.path.parent)
            parameters = part["parameters"] if isinstance(part["parameters"], str) else tuple(part["parameters"])
            named = {"table": _read_table(part["table"]), "focus": part["focus"] and self.focus}
            terms += NoiseSum(**part | named | {"parameters": parameters}).terms
        return Update(terms, data["step_size"], data["anchor"])


def _as_data(line: Line) -> dict[str, Any]:
    if isinstance(line, Snapshot):
        return asdict(line)
    sums = [
        part._asdict() | {"table": part.table and asdict(part.table), "focus": part.focus and part.focus.name}
        for part in line.update.sums
    ]
    update = {"step_size": line.update.step_size, "anchor": line.update.anchor, "sums": sums}
    return asdict(replace(line, update=Update([]))) | {"update": update}


def _read_table(data: dict[str, int] | None) -> NoiseTable | None:
    return NoiseTable(**data) if data else None


def _from_format_1(line: dict[str, Any]) -> dict[str, Any]:
    """It has no update, but the rewards from which z-scores with an epsilon made one."""
    seeds, table = line["seeds"], line["table"]
    scores = z_scores(line["rewards"], 1e-8) if line["rewards"] and line["sigma"] > 0 else [0.0] * len(seeds)
    if len(scores) != len(seeds):
        raise ValueError("it does not have one reward for each seed")
    if line["origin"]:  # these are the only settings that it shows
        shown = {"alpha": line["alpha"], "sigma": line["sigma"], "population": len(seeds)}
        shown["noise"] = "shared" if table else "independent"
        line["origin"]["settings"] = {f"es.{name}": value for name, value in shown.items()}
    sums = [{"table": table, "rank": 0, "focus": None, "parameters": "all", "seeds": seeds, "coefficients": scores}]
    return line | {"update": {"step_size": line["alpha"] / len(seeds), "anchor": None, "sums": sums}}
