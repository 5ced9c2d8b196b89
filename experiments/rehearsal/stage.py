"""Sets up a rehearsal's stand-ins, and afterwards checks that it trained and draws its tables."""

import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import esopt
from esopt import EsoptError, read_rows
from experiments.command import REHEARSING, Arguments
from experiments.planning.shapes import SHAPES
from experiments.rehearsal import server
from experiments.rehearsal.models import StandInHub

ANY_REPLIES = ("Yes.", "No, it is not.")  # for an experiment with no rehearsal.py


@contextmanager
def staged(name: str, given: Arguments, seen_as: str) -> Iterator[None]:
    """Fills in the arguments that were left blank. `command.experiment` has chosen a new folder, and a hub there.

    `experiments.NAME.rehearsal.stage(given, stack)` makes the experiment's data, and returns its agents' replies.
    """
    with ExitStack() as stack:
        module = f"experiments.{name}.rehearsal"
        replies: Sequence[str] = import_module(module).stage(given, stack) if find_spec(module) else ANY_REPLIES
        hub = StandInHub(Path(os.environ["HF_HUB_CACHE"]))
        for model in SHAPES:
            hub.add(model, model, list(dict.fromkeys(replies)))
        if roles := [role for role in ("judge", "analyst") if given.get(f"{role}.url") == ""]:
            for model, reply in server.MODELS.items():
                hub.add(model, "Qwen/Qwen2.5-0.5B-Instruct", [reply])
            url = stack.enter_context(server.serving(given.path("runs") / "server.log"))
            for role in roles:
                given.update({f"{role}.url": url, f"{role}.model": f"rehearsal/{role}"})
        yield
    _check_updates(given.path("runs"))
    draw(name, given.path("runs"), given.path("out") / "rehearsal", seen_as)


def _check_updates(runs: Path) -> None:
    """Where all rewards tie, no update is made, and its code has not been tried. One run may tie by chance."""
    updated: dict[str, list[bool]] = defaultdict(list)
    for log in runs.rglob("train.csv"):
        signals = [float(row.get("gradient_norm") or row["reward_std"]) for row in read_rows(log)]
        updated[esopt.configure(f"run_dir={log.parent}").method].append(any(signals))
    for log in runs.rglob("*_es-*/progress.csv"):  # of a search for heuristics
        updated["es"].append(any(row["updated"] == "True" for row in read_rows(log)))
    for method, each in sorted(updated.items()):
        print(f"{method}: {sum(each)} of {len(each)} runs changed the weights.")
        if not any(each):
            raise EsoptError(f"The rehearsal has not tried the update of method={method}: its rewards never varied.")


def draw(name: str, runs: Path, results: Path, seen_as: str) -> None:
    """In a folder of the rehearsal's own, the notebooks find its results under the rehearsed scale's name."""
    (folder := runs / "analysis" / name).mkdir(parents=True)
    (folder / seen_as).symlink_to(results)
    command = [sys.executable, "-m", "analysis", f"results={folder.parent}"]
    if subprocess.call(command, env=os.environ | {REHEARSING: "1"}):
        raise EsoptError("The rehearsal's tables could not be drawn.")
