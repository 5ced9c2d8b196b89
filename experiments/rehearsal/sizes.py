"""All that a rehearsal changes in a protocol of the paper's scale: its sizes."""

from dataclasses import fields, is_dataclass, replace
from typing import Any, cast

from experiments.settings import Settings

# Settings of `esopt train`, which go over each protocol's own.
SETTINGS: Settings = {
    "es.generations": 2,
    "es.population": 4,
    "es.batch": 2,
    "rl.generations": 2,
    "rl.group": 4,
    "rl.batch": 1,  # fewer problems than processes, as at the paper's scale
    "eval.episodes": 2,
    "eval.every": 1,
}
SUDOKU: Settings = {"task.horizon": 1, "task.puzzles": 1}
AGENTS: Settings = {"task.processes": 1, "sampling.max_turns": 4}
WEB: Settings = AGENTS | {"task.args.pause": 0}
SKILL_LEARNERS: Settings = AGENTS | {"evolving.retrieved": 2}
# These two name fields of a protocol, since its cells are not runs of `esopt train`.
SEARCHES: Settings = {"problems": ("tsp",), "budgets": (8,)}
TIMINGS: Settings = {"model": "tiny", "cache_gb": 0.1, "max_tokens": 12, "max_turns": 2}

# By the name of a protocol's field: the most that a number may be, or the most items that a sequence keeps.
MOST = {
    **dict.fromkeys(("seeds", "horizons", "swept", "passes", "every", "rollouts", "checks"), 1),
    **dict.fromkeys(("models", "candidates", "problems", "episodes", "samples", "base_samples", "horizon"), 2),
    **dict.fromkeys(("steps", "batch", "population", "members", "timed_members", "landscape_episodes"), 2),
    **dict.fromkeys(("landscape_points", "es_traces"), 3),
    "variance_episodes": 8,
}
REPLACED: Settings = {"populations": (4,), "mixed": (1, 2), "long_settings": {}}


def shrunk[T](protocol: T, more: Settings | None = None) -> T:
    """Of a dataclass, or a dict or tuple of them. `more` holds the sizes of its task."""
    if isinstance(protocol, dict):
        return cast(T, {name: shrunk(part, more) for name, part in protocol.items()})
    if isinstance(protocol, tuple):
        return cast(T, tuple(shrunk(part, more) for part in protocol))
    if not is_dataclass(protocol) or isinstance(protocol, type):
        return protocol
    return replace(protocol, **{f.name: _sized(f.name, getattr(protocol, f.name), more) for f in fields(protocol)})


def _sized(name: str, value: Any, more: Settings | None) -> Any:
    if name == "settings" and isinstance(value, dict):
        return value | SETTINGS | (more or {})
    if name in (replaced := REPLACED | (more or {})):
        return replaced[name]
    return _at_most(MOST[name], value) if name in MOST else shrunk(value, more)


def _at_most(count: int, value: Any) -> Any:
    """None stands for all. A sequence keeps its ends, which differ most."""
    if isinstance(value, dict):
        return {key: _at_most(count, own) for key, own in value.items()}
    if isinstance(value, list | tuple):
        return type(value)([*value[:1], *value[:0:-1]][:count])
    return count if value is None else min(value, count)
