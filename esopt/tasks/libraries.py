"""Environments of other libraries, for `task.env=esopt.tasks.libraries:NAME`. docs/libraries.md describes them.

Each takes the library's own `id` or `name`, and passes its other arguments on.
"""

import random
import re
from importlib import import_module
from typing import Any

from esopt.errors import EsoptError
from esopt.tasks.environments.protocol import Observation
from esopt.text.thinking import final_answer

Start = tuple[Observation, dict[str, Any]]
Step = tuple[Observation, float, bool, bool, dict[str, Any]]

# These reasoning-gym data sets pass the answer to eval(), directly or through SymPy. So that no code of the model's
# runs, an answer must have the form that is asked for: a formula without strings, or a grid without calls.
_NAMES = "[a-zA-Z]|a?(?:sin|cos|tan)h?|sec|csc|cot|exp|log|ln|sqrt|pi|Abs|Integral"
_FORMULA = re.compile(rf"(?:[0-9\s+\-*/^().,]|\b(?:{_NAMES})\b)*+")
_GRID = re.compile(r"""(?:(?!for)[\w\s,'"\[\]-])*+""", re.ASCII)  # a comprehension could assign to a builtin
EVALUATED_ANSWERS = {
    **dict.fromkeys(("countdown", "puzzle24", "polynomial_multiplication"), _FORMULA),
    **dict.fromkeys(("simple_integration", "intermediate_integration"), _FORMULA),
    **dict.fromkeys(("binary_matrix", "n_queens", "spiral_matrix", "string_insertion"), _GRID),
}


class GEM:
    def __init__(self, id: str, **arguments: Any) -> None:
        if not id.startswith("game:"):
            raise EsoptError(
                f"task.args.id must be one of GEM's games, such as game:Sudoku-v0-easy, not {id}. The others "
                "hold no problems out for evaluation, and some run the model's code outside a sandbox. Use "
                f"task.env={__name__}:ReasoningGym for rg:, and task=prompts for a data set."
            )
        gem = _library("gem", "reasoning-gym && pip install --no-deps --ignore-requires-python gem-llm")
        self._game = gem.make(id, **arguments)

    def reset(self, seed: int) -> Start:
        return self._game.reset(seed=seed)

    def step(self, reply: str) -> Step:
        observation, reward, terminated, truncated, info = self._game.step(final_answer(reply))
        won = terminated and observation.startswith("Congratulations")  # the only sign that all its games give
        return observation, reward, terminated, truncated, info | {"success": won}


class TextArena:
    def __init__(self, id: str, **arguments: Any) -> None:
        if id.endswith("-raw"):
            raise EsoptError(f"The observations of {id} are not text. Use task.args.id={id.removesuffix('-raw')}.")
        self._id, self._game = id, _library("textarena", "textarena").make(id, **arguments)

    def reset(self, seed: int) -> Start:
        try:
            self._game.reset(num_players=1, seed=seed)
        except AssertionError as error:
            raise EsoptError(
                f"Only TextArena's single-player games can be played, and {self._id} says: {error}"
            ) from error
        return self._prompt(), {}

    def step(self, reply: str) -> Step:
        done, _ = self._game.step(action=final_answer(reply))
        if not done:
            return self._prompt(), 0.0, False, False, {"success": False}
        rewards, players = self._game.close()
        forfeited = players[0]["invalid_move"]
        return "", rewards[0], True, False, {"success": rewards[0] >= 1 and not forfeited, "invalid_move": forfeited}

    def _prompt(self) -> Observation:
        """TextArena's observation has the game's history in it, so it replaces the chat."""
        return [{"role": "user", "content": self._game.get_observation()[1].strip("\n")}]


class ReasoningGym:
    def __init__(self, name: str, **arguments: Any) -> None:
        self._gym, self._name, self._arguments = _library("reasoning_gym", "reasoning-gym"), name, arguments

    def reset(self, seed: int) -> Start:
        self._dataset = self._gym.create_dataset(self._name, size=1, seed=seed, **self._arguments)
        self._entry = self._dataset[0]
        system = self._gym.utils.SYSTEM_PROMPTS["default"]  # which asks for <answer> tags
        return [{"role": "system", "content": system}, {"role": "user", "content": self._entry["question"]}], {}

    def step(self, reply: str) -> Step:
        text = final_answer(reply)
        tagged = self._gym.utils.extract_answer(text)
        answer = text.strip() if tagged is None else tagged
        form = EVALUATED_ANSWERS.get(self._entry["metadata"].get("source_dataset", self._name))
        reward = 0.0 if form and not form.fullmatch(answer) else self._dataset.score_answer(answer, self._entry)
        return "", reward, True, False, {"success": reward >= 1, "answer_in_tags": tagged is not None}


class Gymnasium:
    """An environment whose actions are text or `Discrete`. `instructions` go before its first observation."""

    def __init__(self, id: str, instructions: str = "", **arguments: Any) -> None:
        gymnasium = _library("gymnasium", "gymnasium")
        self._environment, self._instructions = gymnasium.make(id, **arguments), instructions
        if self._environment.render_mode is None and "ansi" in self._environment.metadata.get("render_modes", ()):
            self._environment.close()
            self._environment = gymnasium.make(id, **arguments | {"render_mode": "ansi"})
        space = self._environment.action_space
        if not isinstance(space, gymnasium.spaces.Discrete | gymnasium.spaces.Text):
            raise EsoptError(f"The actions of {id} are {space}, and only Discrete or Text actions can be played.")
        is_discrete = isinstance(space, gymnasium.spaces.Discrete)
        self._actions = range(space.start, space.start + space.n) if is_discrete else range(0)

    def reset(self, seed: int) -> Start:
        observation, info = self._environment.reset(seed=seed)
        self._random, self._return, self._invalid_actions = random.Random(seed), 0.0, 0
        form = self._actions and f"Reply with your action, a number from {self._actions[0]} to {self._actions[-1]}."
        return "\n\n".join(filter(None, (self._instructions, form or "", self._as_text(observation)))), info

    def step(self, reply: str) -> Step:
        observation, reward, terminated, truncated, info = self._environment.step(self._action(final_answer(reply)))
        self._return += reward
        threshold = self._environment.spec.reward_threshold
        solved = terminated and self._return > 0 if threshold is None else self._return >= threshold
        own = {"success": info.get("is_success", solved), "invalid_actions": self._invalid_actions}
        return self._as_text(observation), reward, terminated, truncated, own | info

    def close(self) -> None:
        self._environment.close()

    def _action(self, answer: str) -> int | str:
        if not self._actions:
            return answer
        numbers = re.findall(r"-?\d+", answer)
        if numbers and len(numbers[-1]) < 20 and int(numbers[-1]) in self._actions:
            return int(numbers[-1])
        # Where steps cost reward, skipping the turn or ending the episode would pay.
        self._invalid_actions += 1
        return self._random.choice(self._actions)

    def _as_text(self, observation: Any) -> str:
        if isinstance(observation, str) or self._environment.render_mode != "ansi":
            return str(observation)
        rendered = self._environment.render().strip("\n")
        return re.sub(r"((?:\x1b\[[\d;]*m)+)([^\x1b]+)(?:\x1b\[0m)+", _colour_named, rendered)


def _colour_named(coloured: re.Match[str]) -> str:
    """As `[S: red]`, since a rendering may show positions by colour alone."""
    names = ("gray", "red", "green", "yellow", "blue", "magenta", "cyan", "white")
    return f"[{coloured[2]}: {' '.join(names[int(code)] for code in re.findall('[34]([0-7])', coloured[1]))}]"


def _library(module: str, requirement: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise EsoptError(f"This environment needs the module {error.name}: pip install {requirement}") from error
