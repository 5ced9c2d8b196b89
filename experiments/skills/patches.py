"""Edits to a Markdown skill: read from a model's JSON, and applied in code."""

import json
import re
from contextlib import suppress

import json_repair

from esopt import final_answer

Edit = dict[str, str]
Patch = list[Edit]

# The fields that each operation cannot do without.
OPERATIONS = {
    "append_to_section": ("target_section", "content"),
    "insert_after": ("target_text", "content"),
    "insert_before": ("target_text", "content"),
    "replace_in_section": ("old_text",),
    "add_section": ("target_section",),
    "delete_section": ("target_section",),
}
FIELDS = ("op", "target_section", "target_text", "old_text", "after_section", "content")

# Models leave LaTeX's backslashes single. \sqrt is then invalid JSON, and \boxed is silently a backspace and "oxed".
_COMMANDS = (
    r"n(?:eq|e(?!\.)|u|abla|ot|otin|eg|mid|leq|geq|ewline)(?![a-z])"
    r"|t(?:imes|ext|heta|an|frac|binom|riangle|ilde|herefore|au\b|op?\b)|r[a-z]"
)
_ESCAPE = re.compile(rf'\\(?:["\\/]|u[0-9a-fA-F]{{4}}|(?!{_COMMANDS})[nrt])|(\\)')


def parse_patch(reply: str) -> Patch:
    """Raises ValueError, with words for the model, if the reply holds no patch. Unusable edits are left out."""
    text = _ESCAPE.sub(lambda found: r"\\" if found[1] else found[0], final_answer(reply))
    if not (text := _from_last_patch(text)):
        raise ValueError('there is no JSON object with "edits"')
    patch = None
    with suppress(RecursionError):
        try:
            patch = json.JSONDecoder(strict=False).raw_decode(text)[0]
        except ValueError:
            patch = json_repair.loads(text[: text.rfind("}") + 1])
    if not (isinstance(patch, dict) and isinstance(patch.get("edits"), list)):
        raise ValueError('"edits" must be a list')
    edits = [
        {key: edit[key].encode(errors="replace").decode() for key in FIELDS if isinstance(edit.get(key), str)}
        for edit in patch["edits"]
        if isinstance(edit, dict)
    ]
    usable = [e for e in edits if all(e.get(key, "").strip() for key in OPERATIONS.get(e.get("op", ""), ["unknown"]))]
    usable = [edit for edit in usable if edit["op"] != "replace_in_section" or "content" in edit]
    if patch["edits"] and not usable:
        raise ValueError("no edit has a known op and the fields that go with it")
    return usable


def _from_last_patch(text: str) -> str:
    """A later patch withdraws an earlier one. What looks like a patch inside another is part of that one."""
    start, end = len(text), 0
    for opening in re.finditer(r"""\{\s*["']?(?:reasoning|edits)\b""", text):
        if opening.start() >= end:
            start = opening.start()
            try:
                end = json.JSONDecoder(strict=False).raw_decode(text, start)[1]
            except (ValueError, RecursionError):  # broken JSON reaches to the next brace that starts a line
                end = f"{text}\n{{".index("\n{", start)
    return text[start:]


def apply(skill: str, edit: Edit) -> str | None:
    """The edited skill, or None if the edit's anchor is not in it."""
    lines, op, content = skill.split("\n"), edit["op"], edit.get("content", "").strip("\n")
    heading = edit.get("target_section", "").strip()
    section = _section(lines, heading)
    if op == "add_section":
        if _title(content.partition("\n")[0]) == _title(heading):  # the heading again
            content = content.partition("\n")[2].strip("\n")
        if not section:
            _, end = _section(lines, edit.get("after_section", "")) or (0, len(lines))
            new = ["", heading if heading.startswith("#") else f"## {heading}", *filter(None, [content])]
            return "\n".join(lines[:end] + new + lines[end:]).strip("\n")
    elif not section and op in ("append_to_section", "delete_section"):
        return None
    start, end = section or (0, len(lines))
    before, body, after = lines[:start], "\n".join(lines[start:end]), lines[end:]
    if op == "delete_section":
        return "\n".join(before + after[1:] if after[:1] == [""] else before + after).strip("\n")
    if op in ("append_to_section", "add_section"):
        body += "" if f"\n{content}\n" in f"{body}\n" or not content else f"\n{content}"
    elif (at := body.find(anchor := edit["old_text" if op == "replace_in_section" else "target_text"].strip())) < 0:
        return None
    elif op == "replace_in_section":
        body = body.replace(anchor, content, 1)
    elif op == "insert_before":
        at = body.rfind("\n", 0, at) + 1
        body = f"{body[:at]}{content}\n{body[at:]}"
    else:
        at = f"{body}\n".index("\n", at + len(anchor))
        body = f"{body[:at]}\n{content}{body[at:]}"
    return "\n".join([*before, body, *after])


def shorten(skill: str, max_lines: int) -> str:
    """Without blank lines, and then without the end of whichever section is longest, so that every topic stays."""
    lines = [line for line in skill.split("\n") if line.strip()]
    levels = _levels(lines)
    sections: list[list[list[str]]] = [[]]  # of blocks: a line, or a whole fenced listing
    fenced = False
    for line, level in zip(lines, levels, strict=True):
        sections += [[]] if level else []
        sections[-1] += [] if fenced else [[]]
        sections[-1][-1].append(line)
        fenced ^= _is_fence(line)
    while sum(len(block) for section in sections for block in section) > max_lines:
        longest = max(reversed(sections), key=len)
        longest.pop()
        if len(longest) == 1 and any(longest is section for section in sections[2:]):
            longest.pop()  # a heading with nothing left under it
    return "\n".join(line for section in sections for block in section for line in block)


def _section(lines: list[str], heading: str) -> tuple[int, int] | None:
    """From the heading to the last line with text before the next heading of its level or above."""
    levels = _levels(lines)
    start = next((i for i, line in enumerate(lines) if levels[i] and _title(line) == _title(heading)), None)
    if start is None:
        return None
    end = next((i for i in range(start + 1, len(lines)) if 0 < levels[i] <= levels[start]), len(lines))
    return start, max(i for i in range(start, end) if lines[i].strip()) + 1


def _levels(lines: list[str]) -> list[int]:
    """Each line's level as a heading, or 0. A comment in a fenced listing is no heading."""
    levels, fenced = [], False
    for line in lines:
        fenced ^= _is_fence(line)
        marks = re.match(r"#{1,6}(?= +\S)", line)
        levels.append(len(marks[0]) if marks and not fenced else 0)
    return levels


def _is_fence(line: str) -> bool:
    return line.lstrip().startswith("```") and line.count("```") == 1


def _title(heading: str) -> str:
    return heading.strip("# \t").lower()
