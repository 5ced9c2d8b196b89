"""python -m experiments.evolving_rl.convert source=DIR out=DIR [depth=20]: prepares Mind2Web's files."""

import json
import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from esopt import EsoptError, unique_keys, write_whole
from experiments.command import Arguments, run
from experiments.evolving_rl.mind2web import FORMAT, operation_of, plain
from experiments.evolving_rl.pages import Page

FOLDERS = {
    "train": {"train": "train"},
    "test": {"test_task": "cross_task", "test_website": "cross_website", "test_domain": "cross_domain"},
}
MAX_BYTES = 4 * 10**9  # of one file, which is read whole
SIMILAR = 0.72


def convert(source: Path, out: Path, depth: int = 20) -> None:
    """Writes train.jsonl and test.jsonl, and says what share of the steps can be answered from the listed elements."""
    files = {name: sorted(source.rglob(f"{name}/*.json")) for kinds in FOLDERS.values() for name in kinds}
    for kinds in FOLDERS.values():
        if not any(map(files.get, kinds)):
            raise EsoptError(f"{source} has no folder named {' or '.join(kinds)} with .json files in it.")
    for split, kinds in FOLDERS.items():
        lines, answerable = [], []
        for name, kind in kinds.items():
            for task in (task for path in files[name] for task in read_tasks(path, depth)):
                lines.append(json.dumps({"format": FORMAT, "kind": kind} | task) + "\n")
                answerable += [bool(step["refs"]) for step in task["steps"]]
        write_whole(out / f"{split}.jsonl", "".join(lines))
        print(f"{split}.jsonl: {sum(answerable):,} of {len(answerable):,} steps have their element listed.")


def read_tasks(path: Path, depth: int) -> Iterator[dict[str, Any]]:
    if path.stat().st_size > MAX_BYTES:
        raise EsoptError(f"{path} is larger than the limit of {MAX_BYTES / 1e9:g} GB.")
    try:
        records = json.loads(path.read_bytes(), object_pairs_hook=unique_keys)
    except ValueError as error:
        raise EsoptError(f"{path} is not JSON: {error}") from error
    if not isinstance(records, list):
        raise EsoptError(f"{path} must hold one JSON list of tasks.")
    for number, record in enumerate(records, 1):
        try:
            pairs = zip(record["actions"], record["action_reprs"], strict=True)
            if not (steps := [_step(action, text, depth) for action, text in pairs]):
                raise ValueError("it has no actions")
            yield {"id": record["annotation_id"], "task": record["confirmed_task"].strip(), "steps": steps}
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise EsoptError(f"{path}, task {number}: not a Mind2Web record ({error!r:.200}).") from error


def _step(action: dict[str, Any], text: str, depth: int) -> dict[str, Any]:
    page = Page(action["cleaned_html"], depth)
    nodes = [str(candidate["backend_node_id"]) for candidate in action["pos_candidates"]]
    refs = {page.ref_of[node] for node in nodes if node in page.ref_of} if nodes else _described(page, text)
    if not (operation := operation_of(action["operation"]["op"])):
        raise ValueError(f"there is no operation {action['operation']['op']}")
    return {
        "lines": [element.line(ref) for ref, element in page.listed.items()],
        "action": text,
        "op": operation,
        "refs": sorted(refs),
        "value": action["operation"]["value"],
    }


def _described(page: Page, text: str) -> set[str]:
    """For a step with no candidate: the elements that fit its description, such as `[link]  Sign in -> CLICK`."""
    found = re.match(r"\[(.*?)\](.*) ->", text, re.DOTALL)
    role, wanted = map(plain, found.groups() if found else ("", ""))
    names = {ref: plain(element.name) for ref, element in page.listed.items() if role in (element.role, element.tag)}
    return {
        ref
        for ref, name in names.items()
        if name and wanted
        if name in wanted or wanted in name or SequenceMatcher(None, name, wanted).ratio() >= SIMILAR
    }


def main() -> None:
    given = Arguments(source="", out="", depth="20")
    if not (given["source"] and given["out"] and given["depth"].isdecimal()):
        raise EsoptError(__doc__)
    convert(given.path("source"), given.path("out"), int(given["depth"]))


if __name__ == "__main__":
    run(main)
