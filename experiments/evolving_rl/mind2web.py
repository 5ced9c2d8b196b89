"""Mind2Web, replayed offline, for `task=custom task.env=experiments.evolving_rl.mind2web:Mind2Web`."""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any
from unicodedata import normalize

import esopt
from esopt import EsoptError, Splits
from experiments.evolving_rl.task import SkillTask

FORMAT = 1  # of the files that convert.py writes
TASK_FIELDS = {"id": str | int, "kind": str, "task": str, "steps": list}
STEP_FIELDS = {"lines": list, "action": str, "op": str, "refs": list, "value": object}
AROUND = 5  # lines on either side of an element, in an excerpt
INSTRUCTIONS = """You do a task on a website, step by step. You see the actions so far and the page's elements.
You may think first. End your reply with the next action as one JSON object, such as
{"op": "CLICK", "ref": "e4", "value": ""}
"op" is CLICK, TYPE or SELECT. "ref" names the element. "value" is the text to type or the option to select."""


class Mind2Web(SkillTask):
    def __init__(self, config: esopt.CustomConfig) -> None:
        super().__init__(config)
        if not (config.train and config.eval) or config.args:
            raise EsoptError("Mind2Web needs task.train=FILE and task.eval=FILE, and has no task.args.")
        train, test = _read(config.train), _read(config.eval)
        tested = {task["id"] for task in test}
        library = [task for task in train if task["id"] not in tested]
        self.problems = Splits(train=train, library=library, eval=test)
        if config.validation:
            self.problems["validation"] = _read(config.validation)
        self.max_turns = 50

    def identity(self, item: Any) -> str:
        return item["id"]

    def describe(self, problem: esopt.Problem) -> str:
        return self.item(problem)["task"]

    def kind(self, problem: esopt.Problem) -> str:
        return self.item(problem)["kind"]

    def factory(self, problem: esopt.Problem) -> Callable[[], Any]:
        return partial(Replay, self.item(problem))

    def excerpts(self, episode: esopt.Episode) -> list[str]:
        """For the extractor, where the pages are too long: the lines near the chosen element and the right one."""
        task, found = self.item(episode.problem), []
        for index, turn in enumerate(episode.turns):
            step = task["steps"][index]
            starts = tuple(f"[{ref}]" for ref in (*step["refs"], action_of(turn.reply)[1]))
            marked = [number for number, line in enumerate(step["lines"]) if line.startswith(starts)]
            kept = [line for n, line in enumerate(step["lines"]) if any(abs(n - mark) <= AROUND for mark in marked)]
            found.append(_observation(task, index, kept))
        return found


class Replay:
    """Each right action earns 1, and the first wrong one ends the episode. Earlier pages are not shown again."""

    def __init__(self, task: dict[str, Any]) -> None:
        self.task, self.index = task, 0

    def reset(self, seed: int) -> tuple[list[dict[str, str]], dict[str, Any]]:
        return self._prompt(), {}

    def step(self, reply: str) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        step, (op, ref, value) = self.task["steps"][self.index], action_of(reply)
        right = op == step["op"] and ref in step["refs"] and (op == "CLICK" or value == plain(step["value"]))
        self.index += 1
        done = not right or self.index == len(self.task["steps"])
        return "" if done else self._prompt(), float(right), done, False, {"success": right and done}

    def _prompt(self) -> list[dict[str, str]]:
        page = _observation(self.task, self.index, self.task["steps"][self.index]["lines"])
        return [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": page}]


def _observation(task: dict[str, Any], index: int, lines: list[str]) -> str:
    earlier = [step["action"] for step in task["steps"][:index]] or ["none"]
    return "\n".join([f"Task: {task['task']}", "", "Actions so far:", *earlier, "", "Elements:", *lines])


def action_of(reply: str) -> tuple[str, str, str]:
    """The operation, ref and value of the reply's last action. One that is cut off still withdraws those before it."""
    answer = re.sub(r"(?m)^[ \t]*(?:#(?!#)|//).*", "", esopt.final_answer(reply))  # without comment lines
    action: dict[str, Any] = {}
    end = 0
    for brace in re.finditer(r'\{\s*(?:"|\Z)', answer):
        if brace.start() >= end:  # not inside the action before it
            try:
                found, stop = json.JSONDecoder(strict=False).raw_decode(answer, brace.start())
                action, end = (found, stop) if "op" in found else (action, end)
            except (ValueError, RecursionError):
                action = {}
    return operation_of(action.get("op")), plain(action.get("ref")), plain(action.get("value"))


def operation_of(name: Any) -> str:
    known = {"click": "CLICK", "hover": "CLICK", "enter": "CLICK", "type": "TYPE", "select": "SELECT"}
    return known.get(plain(name), "")


def plain(value: Any) -> str:
    """Case, spacing and how an accent is encoded do not count."""
    return "" if value is None else " ".join(normalize("NFKC", str(value)).casefold().split())


def _read(name: str) -> list[dict[str, Any]]:
    if not name.endswith(".jsonl"):
        raise EsoptError(f"{name}: give the .jsonl files that `python -m experiments.evolving_rl.convert` writes.")
    records = esopt.read_records(name, "steps")
    for place, record in records.items():
        if record.get("format") != FORMAT:
            raise EsoptError(f"{place}: not format {FORMAT}. Run `python -m experiments.evolving_rl.convert` again.")
        _check_fields(record, TASK_FIELDS, place)
        for number, step in enumerate(record["steps"], 1):
            _check_fields(step, STEP_FIELDS, f"{place}, step {number}")
    return list(records.values())


def _check_fields(record: Any, kinds: dict[str, Any], place: str) -> None:
    for key, kind in kinds.items():
        if not (isinstance(record, dict) and key in record and isinstance(record[key], kind)):
            raise EsoptError(f"{place}: '{key}' is missing, or is not as the converter writes it.")
