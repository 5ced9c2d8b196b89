"""A rehearsal's data: one-move ALFWorld games and two-step Mind2Web tasks, made up in the published files' shape."""

import json
from contextlib import ExitStack
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path

from esopt import write_whole
from experiments.command import Arguments
from experiments.evolving_rl import convert
from experiments.evolving_rl.alfworld import SEEN, UNSEEN
from experiments.evolving_rl.tables import FILES

# The agent stands at a shelf, with an apple in its hand.
ROOM = """(define (problem {name}) (:domain alfred)
(:objects agent1 - agent Apple_bar_1 - object Shelf_bar_1 - receptacle loc_bar_1 - location
  AppleType - otype ShelfType - rtype)
(:init (atLocation agent1 loc_bar_1) (receptacleAtLocation Shelf_bar_1 loc_bar_1) (holds agent1 Apple_bar_1)
  (holdsAny agent1) (objectType Apple_bar_1 AppleType) (receptacleType Shelf_bar_1 ShelfType)
  (canContain ShelfType AppleType))
(:goal (and (inReceptacle Apple_bar_1 Shelf_bar_1))))"""
PAGE = """<html backend_node_id="1"><div backend_node_id="2" is_clickable="true"><text>Next</text></div>
<input backend_node_id="3" type="search" input_value="Oslo"/></html>"""
SKILL = json.dumps({"name": "Act", "description": "Take the first action that is offered."})


def stage(given: Arguments, stack: ExitStack) -> list[str]:
    """Each reply holds an action for either task, and a skill for the extractor."""
    if not (given["alfworld"] or given["mind2web"]):
        folder = given.path("runs")
        _web_tasks(folder / "published")
        convert.convert(folder / "published", folder / "mind2web")
        given.update(alfworld=str(folder / "alfworld"), mind2web=str(folder / "mind2web"))
        if find_spec("alfworld"):  # without it, the task says how to install it
            _games(folder / "alfworld")
    moves = {"move apple 1 to shelf 1": "e1", "look": "e2"}
    return [f'{SKILL}\n<action>{move}</action>\n{{"op": "CLICK", "ref": "{ref}"}}' for move, ref in moves.items()]


def _games(folder: Path) -> None:
    """The rules and the wording are those that ALFWorld installs."""
    domain, grammar = (
        distribution("alfworld").locate_file(f"alfworld/data/alfred.{kind}").read_text() for kind in ("pddl", "twl2")
    )
    for split in FILES["alfworld"].values():
        for kind in (*SEEN[:2], UNSEEN[0]):
            game = {"pddl_domain": domain, "grammar": grammar.replace("UNKNOWN GOAL", "put an apple on the shelf")}
            content = json.dumps(game | {"pddl_problem": ROOM.format(name=f"{split}_{kind}"), "solvable": True})
            write_whole(folder / split / f"{kind}-Apple-None-Shelf-1/trial_1/game.tw-pddl", content)


def _web_tasks(folder: Path) -> None:
    click = {"op": "CLICK", "value": ""}
    action = {"cleaned_html": PAGE, "operation": click, "pos_candidates": [{"backend_node_id": "2"}]}
    steps = {"actions": [action] * 2, "action_reprs": ["[div]  Next -> CLICK"] * 2}
    for name in (name for kinds in convert.FOLDERS.values() for name in kinds):
        tasks = [{"annotation_id": f"{name}-{n}", "confirmed_task": f"Go on to page {n}.", **steps} for n in (2, 3)]
        write_whole(folder / name / f"{name}_0.json", json.dumps(tasks))
