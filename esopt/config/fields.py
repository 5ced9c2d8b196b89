"""Fields of settings that know their allowed values."""

import math
from collections.abc import Callable
from dataclasses import field, fields, is_dataclass
from typing import Any

from esopt.errors import EsoptError


def checked(default: Any, allowed: Callable[[Any], bool], requirement: str) -> Any:
    return field(default=default, metadata={"allowed": allowed, "requirement": requirement})


def number(default: float | None, low: float = -math.inf, high: float = math.inf) -> Any:
    bounds = f" from {low:,} to {high:,}" if high < math.inf else f" of at least {low}" if low > -math.inf else ""
    return checked(default, lambda value: math.isfinite(value) and low <= value <= high, f"a finite number{bounds}")


def positive(default: float | None) -> Any:
    return checked(default, lambda value: 0 < value < math.inf, "a finite number above 0")


def share(default: float) -> Any:
    return checked(default, lambda value: 0 < value <= 1, "above 0 and at most 1")


def one_of(*choices: object) -> Any:
    return checked(choices[0], lambda value: value in choices, " or ".join(map(str, choices)))


def validate(section: Any, prefix: str = "") -> None:
    """Refuse the first setting that is out of range, by its key."""
    for setting in fields(section):
        value = getattr(section, setting.name)
        if is_dataclass(value):
            validate(value, f"{prefix}{setting.name}.")
        elif value is not None and setting.metadata and not setting.metadata["allowed"](value):
            raise EsoptError(f"{prefix}{setting.name} must be {setting.metadata['requirement']}, not {value!r}.")
