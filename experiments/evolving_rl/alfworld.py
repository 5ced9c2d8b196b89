"""ALFWorld's text games, for `task=custom task.env=experiments.evolving_rl.alfworld:ALFWorld`."""

import json
import re
from collections.abc import Callable
from functools import cache, lru_cache, partial
from hashlib import sha256
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import esopt
from esopt import EsoptError, Splits
from experiments.evolving_rl.task import SkillTask

SEEN = ("pick_and_place_simple", *(f"pick_{how}_then_place_in_recep" for how in ("clean", "heat", "cool")))
UNSEEN = ("pick_two_obj_and_place", "look_at_obj_in_light")
MAX_BYTES = 10**7  # of a game; real ones have about 100 kB
REWARD = 10.0

_ROLE = "You do a household task in a text game. Each turn lists the commands that you may give."
REASONING = f"""{_ROLE}
Think inside <reasoning></reasoning>. Then put one of those commands inside <action></action>, and end your reply."""
BRIEF = f"{_ROLE} Reply with one of them, and nothing else."


class Game(NamedTuple):
    path: Path
    type: str
    goal: str
    digest: str


class ALFWorld(esopt.UserCodeTask, SkillTask):
    """`task.train`, `task.eval` and `task.validation` are folders of games. Two types are not trained on."""

    code_key = "env"

    def __init__(self, config: esopt.CustomConfig) -> None:
        super().__init__(config)
        arguments = {"turns": 50, "reasoning": True, "games": 10**6} | config.args
        turns, self.reasoning, most = (arguments.pop(key) for key in ("turns", "reasoning", "games"))
        if arguments or type(self.reasoning) is not bool or not all(type(n) is int and n > 0 for n in (turns, most)):
            raise EsoptError("ALFWorld's task.args are turns and games, both above 0, and reasoning, true or false.")
        if not (config.train and config.eval):
            raise EsoptError("ALFWorld needs task.train=FOLDER and task.eval=FOLDER.")
        if not find_spec("alfworld"):
            raise EsoptError("ALFWorld needs its extra. In the esopt checkout, run: pip install '.[alfworld]'")
        known, test = read_games(config.train), read_games(config.eval)
        if not (train := [game for game in known if game.type in SEEN]):
            raise EsoptError(f"{config.train} has no game of a type that is trained on: {', '.join(SEEN)}.")
        tested = {game.digest for game in test}
        library = [game for game in known if game.digest not in tested]
        splits = {"train": train, "library": library, "eval": test}
        splits |= {"validation": read_games(config.validation)} if config.validation else {}
        self.problems = Splits({split: _spread(games, most) for split, games in splits.items()})
        self.max_turns = turns

    def data(self, split: str) -> Any:
        return [game.digest for game in self.problems[split]]

    def describe(self, problem: esopt.Problem) -> str:
        return self.item(problem).goal

    def kind(self, problem: esopt.Problem) -> str:
        return "seen" if self.item(problem).type in SEEN else "unseen"

    def factory(self, problem: esopt.Problem) -> Callable[[], Any]:
        return partial(Household, self.item(problem).path, REASONING if self.reasoning else BRIEF)


def read_games(folder: str) -> list[Game]:
    """Those that ALFWorld's own loader takes: solvable, of the six types, and with nothing sliced."""
    games = []
    for path in sorted(Path(folder).expanduser().absolute().rglob("game.tw-pddl")):
        name = path.parents[1].name
        if (kind := name.partition("-")[0]) not in SEEN + UNSEEN or "Sliced" in name:
            continue
        if path.stat().st_size > MAX_BYTES:
            raise EsoptError(f"{path} is larger than the limit of {MAX_BYTES / 1e6:g} MB for a game.")
        try:
            game = json.loads(path.read_bytes())
            if game["solvable"]:
                parts = [game[key] for key in ("grammar", "pddl_domain", "pddl_problem")]
                goal = re.findall(r'Your task is to: ([^"]+)"', game["grammar"])[0]
                games.append(Game(path, kind, goal, sha256("".join(parts).encode()).hexdigest()))
        except (ValueError, LookupError, TypeError) as error:
            raise EsoptError(f"{path} is not an ALFWorld game with a goal ({error!r:.200}).") from error
    if not games:
        raise EsoptError(f"{folder} holds no solvable game, as TYPE-OBJECTS/TRIAL/game.tw-pddl.")
    return games


def _spread(games: list[Game], most: int) -> list[Game]:
    """Games are in order of type, so an even spread mixes the types."""
    return games if len(games) <= most else [games[index * len(games) // most] for index in range(most)]


def command_of(reply: str) -> str:
    """What the final answer's first action tags hold, or else its first line. Comment lines are left out."""
    answer = re.sub(r"(?m)^[ \t]*#(?!#).*", "", esopt.final_answer(reply))
    tagged = re.search(r"<action>(.*?)(</action>|\Z)", answer, re.DOTALL)
    return " ".join((tagged[1] if tagged else answer.strip().partition("\n")[0]).lower().split())


class Household:
    """One game. A command that is not admissible does nothing."""

    def __init__(self, path: Path, instructions: str) -> None:
        self.path, self.instructions, self.turn = path, instructions, 0

    def reset(self, seed: int) -> tuple[list[dict[str, str]], dict[str, Any]]:
        self.engine = _idle.pop() if _idle else _new_engine()
        self.engine.load(json.loads(self.path.read_bytes()))
        opening = self._show(self.engine.reset())
        return [{"role": "system", "content": self.instructions}, {"role": "user", "content": opening}], {}

    def step(self, reply: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        state, _, won = self.engine.step(command_of(reply))
        return self._show(state), REWARD * won, won, False, {"success": won}

    def close(self) -> None:
        _idle.append(self.engine)

    def _show(self, state: Any) -> str:
        self.turn += 1
        text = state.feedback.removeprefix("-= Welcome to TextWorld, ALFRED! =-").strip()
        return f"Step {self.turn}. {text}\nCommands: {', '.join(state.admissible_commands)}"


# Each engine loads a 34 MB copy of the planner, which holds its disk space until the process ends. So they are reused.
_idle: list[Any] = []


def _new_engine() -> Any:
    from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
    from textworld import EnvInfos
    from textworld.envs.pddl import PddlEnv

    _remember_groundings()
    return AlfredDemangler(PddlEnv(EnvInfos(won=True, admissible_commands=True)))


@cache
def _remember_groundings() -> None:
    """Grounding a game is most of a reset. TextWorld does it on loading, again on resetting, and for every episode."""
    fast_downward: Any = import_module("fast_downward")
    fast_downward.pddl2sas = lru_cache(maxsize=64)(fast_downward.pddl2sas)
