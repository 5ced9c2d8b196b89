"""Fields of settings that know their allowed values, how they are typed, and whether a run may change them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import MISSING, Field, field, fields, is_dataclass
from typing import Any, Literal, NamedTuple

from esopt.errors import EsoptError

# Text is taken as typed. A path or the file of some code is saved in full, and a sweep never splits prose at commas.
TextKind = Literal["name", "prose", "path", "folder", "file or folder", "code"]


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


def text(default: Any, kind: TextKind = "name") -> Any:
    return _marked(default, text=kind)


def free(default: Any) -> Any:
    """A setting that may change when a run resumes. For a section, all of its settings may."""
    return _marked(default, free=True)


def _marked(default: Any, **marks: object) -> Any:
    given = default if isinstance(default, Field) else field(default=default)
    given.metadata = given.metadata | marks
    return given


class Setting(NamedTuple):
    value: Any
    default: Any
    marks: dict[str, Any]


def settings_of(section: Any, prefix: str = "", inherited: Any = ()) -> Iterator[tuple[str, Setting]]:
    """By their dotted keys."""
    for item in fields(section):
        value, marks = getattr(section, item.name), {**dict(inherited), **item.metadata}
        if is_dataclass(value):
            yield from settings_of(value, f"{prefix}{item.name}.", marks)
        else:
            default = item.default if item.default_factory is MISSING else item.default_factory()
            yield prefix + item.name, Setting(value, default, marks)


def validate(section: Any, prefix: str = "") -> None:
    """Refuse the first setting that is out of range, by its key, and then any that do not go together."""
    for key, (value, _, marks) in settings_of(section, prefix):
        if value is not None and "allowed" in marks and not marks["allowed"](value):
            raise EsoptError(f"{key} must be {marks['requirement']}, not {value!r}.")
        if marks.get("text") == "prose" and value and value.encode(errors="replace").decode() != value:
            raise EsoptError(f"{key} must be valid UTF-8 text.")
    section.check()
