"""Settings of `esopt train` as the experiments' protocols state them, and the choice among candidates."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from esopt import is_read_by

Settings = dict[str, object]

UNFILTERED: Settings = {
    "sampling.temperature": 1.0,
    "sampling.top_p": 1.0,
    "sampling.top_k": 0,
    "sampling.presence_penalty": 0.0,
}
# For the tables that were measured with these. Left to itself, the dtype would differ from one CPU to another.
ON_A_CPU: Settings = {"model.dtype": "float32", "es.noise": "shared"}
VALIDATION: Settings = {"eval.split": "validation"}
TUNING_SEED = 100  # no reported run has it


def as_arguments(settings: Settings, method: str = "") -> list[str]:
    """Without the keys of other methods, if they name a method or are known to be for one."""
    method = str(settings.get("method", method))
    return [f"{key}={value}" for key, value in settings.items() if not method or is_read_by(method, key)]


def label(settings: Settings) -> str:
    return ",".join(as_arguments(settings))


def best(candidates: Sequence[Settings], rows: Iterable[Mapping[str, Any]], named_by: str, score: str) -> Settings:
    """By the score in each one's last row, and the earlier of equals. The column `named_by` holds its label."""
    last = {row[named_by]: row for row in rows}
    return max(candidates, key=lambda candidate: float(last[label(candidate)][score]), default={})
