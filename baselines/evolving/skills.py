"""A skill: what the extractor is asked for, how its reply is read, and what the solver is shown."""

import json
import re
import unicodedata
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

from esopt import final_answer

INSTRUCTIONS = """You will read how an agent tried one task. Write a skill that would help it with others of that kind.
Describe a procedure, and claim only what the episode shows. Leave out ids and other details of this task alone.
If the agent failed, say what went wrong and how to avoid it.

You may begin with a short analysis. Then give one JSON object, with the keys "name" and "description" and any of these:
"skill_overview", "when_to_use", "inputs_to_identify", "decision_rules", "error_handling", "output_requirements",
"metadata", and "workflow": a list of objects with "step", "goal", "action", "strategy" and "completion_condition"."""
LEAD_IN = "This skill comes from an earlier task. Use it where it applies."

REQUIRED = ("name", "description")
SECTIONS = (
    "skill_overview",
    "when_to_use",
    "inputs_to_identify",
    "workflow",
    "decision_rules",
    "error_handling",
    "output_requirements",
    "metadata",
)


class WrittenSkill(NamedTuple):
    text: str  # for the solver's system message
    parsed: bool
    clean: bool  # passes the filter


def read_skill(reply: str) -> WrittenSkill:
    """Of several, the one with most sections. A final answer that holds none is still shown to the solver."""
    answer = final_answer(reply)
    objects = [o for o in _json_objects(answer) if all(isinstance(o.get(k), str) and o[k].strip() for k in REQUIRED)]
    found = max(objects, key=lambda fields: len(fields.keys() & SECTIONS), default=None)
    body = _markdown(found) if found else answer.strip()
    text = f"{LEAD_IN}\n\n{body}".encode(errors="replace").decode()  # JSON can spell half a surrogate pair
    return WrittenSkill(text if body else "", found is not None, is_clean(answer) and is_clean(body))


def _json_objects(text: str) -> list[dict[str, Any]]:
    """All that the text holds, nested ones too, in the order in which they open."""
    found = []
    for brace in re.finditer("{", text):
        with suppress(ValueError, RecursionError):
            found.append(json.JSONDecoder(strict=False).raw_decode(text, brace.start())[0])
    return found


def _markdown(fields: dict[str, Any]) -> str:
    parts = [f"# {fields['name']}\n{fields['description']}"]
    for key in filter(fields.get, SECTIONS):
        value = fields[key]
        text = "\n".join(f"- {_inline(item)}" for item in value) if isinstance(value, list) else _inline(value)
        parts.append(f"## {key.replace('_', ' ').capitalize()}\n{text}")
    return "\n\n".join(parts)


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{key.replace('_', ' ')}: {item}" for key, item in value.items())
    return str(value)


def is_clean(text: str) -> bool:
    """The paper's filter, against the odd characters and loops into which an extractor can collapse."""
    words = text.lower().split()
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return not (
        any(map(_is_odd, set(text)))
        or re.search(r"(\S)\1{7}", text)
        or _repeats(words, size=1, times=8, characters=1)
        or any(_repeats(words, size, times=4, characters=8) for size in (2, 3, 4))
        or any(len(line) >= 12 and count >= max(3, len(lines) / 2) for line, count in Counter(lines).items())
    )


def _is_odd(character: str) -> bool:
    if character.isascii():
        return not (character.isprintable() or character in "\t\n\r")
    is_sign = unicodedata.category(character).startswith(("S", "P", "Zs"))
    return not is_sign or bool(re.search("FULLWIDTH|HALFWIDTH|MATHEMATICAL|REPLACEMENT", unicodedata.name(character)))


def _repeats(words: list[str], size: int, times: int, characters: int) -> bool:
    chunks = ((start, words[start : start + size]) for start in range(len(words) - size * times + 1))
    return any(
        words[start : start + size * times] == chunk * times and len(" ".join(chunk)) >= characters
        for start, chunk in chunks
    )
