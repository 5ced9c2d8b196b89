"""Environments that follow a script whatever the model replies, so that every contender gets the same prompts.

The reward is a hash of the replies: members differ, so every generation pays for an update.
"""

import random
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any
from zlib import crc32

import esopt

Messages = list[dict[str, str]]
Script = Callable[[int], Iterator[tuple[Messages, int]]]  # from a seed: each turn's prompt and reply length

WORDS = ("sum", "of", "the", "two", "roots", "is", "equal", "to", "so", "we", "find", "that", "each", "term", "has")


def sudoku(
    seed: int, static_first: bool = False, end_early: bool = False, slips: float = 0, turns: int = 15
) -> Iterator[tuple[Messages, int]]:
    """A game on one of the paper's puzzles with 15 blanks. `slips` is the share of moves with a wrong digit."""
    env = _sudoku_task(static_first, end_early).factory(esopt.Problem("train", seed % 32))()
    prompt, _ = env.reset(seed=seed)
    solution, cells, generator = (
        esopt.SudokuEnv.solve(env.puzzle),
        esopt.SudokuEnv.blanks(env.puzzle),
        random.Random(seed),
    )
    assert solution
    for row, column in generator.sample(cells, len(cells))[:turns]:
        yield prompt, 8
        digit = solution[row][column] % 9 + 1 if generator.random() < slips else solution[row][column]
        prompt, _, over, _, _ = env.step(f"set {row + 1} {column + 1} {digit}")
        if over:
            return


@cache
def _sudoku_task(static_first: bool, end_early: bool) -> esopt.Task:
    return esopt.make_task(esopt.SudokuConfig(horizon=15, static_first=static_first, end_early=end_early))


def fresh_prompts(seed: int, prompt_words: int, reply: int, turns: int = 1) -> Iterator[tuple[Messages, int]]:
    generator = random.Random(seed)
    for _ in range(turns):
        yield [{"role": "user", "content": _words(generator, prompt_words)}], reply


def math_like(seed: int, longest: int = 4096) -> Iterator[tuple[Messages, int]]:
    """Four turns with history. Reply lengths are log-normal, with a median of a tenth of the longest."""
    generator = random.Random(seed)
    messages = [{"role": "user", "content": _words(generator, 200)}]
    for _ in range(4):
        length = min(int(generator.lognormvariate(0, 1) * longest / 10) + 1, longest)
        yield messages, length
        messages = [
            *messages,
            {"role": "assistant", "content": _words(generator, length)},
            {"role": "user", "content": _words(generator, 50)},
        ]


def sample_text() -> Iterator[str]:
    yield f"user assistant {' '.join(WORDS)} " + "\n".join(WORDS) + "\nuser\nassistant"
    yield from (prompt[0]["content"] for prompt, _ in sudoku(0))


def _words(generator: random.Random, count: int) -> str:
    return " ".join(generator.choices(WORDS, k=count))


class ScriptedEnv:
    def __init__(self, script: Script) -> None:
        self.script = script

    def reset(self, seed: int) -> tuple[Messages, dict[str, Any]]:
        self.turns = self.script(seed)
        prompt, length = next(self.turns)
        return prompt, {"max_tokens": length}

    def step(self, reply: str) -> tuple[Messages, float, bool, bool, dict[str, Any]]:
        prompt, length = next(self.turns, ([], 1))
        return prompt, crc32(reply.encode()) / 2**32, not prompt, False, {"max_tokens": length}


class SlowEnv(ScriptedEnv):
    """Three short turns, with a wait in each step. It runs in worker processes, as a user's environment does."""

    def __init__(self, seconds: float) -> None:
        super().__init__(partial(fresh_prompts, prompt_words=16, reply=4, turns=3))
        self.seconds = seconds

    def step(self, reply: str) -> tuple[Messages, float, bool, bool, dict[str, Any]]:
        time.sleep(self.seconds)
        return super().step(reply)


class ScriptedTask(esopt.Task):
    """A script for each generation. Evaluation, which is not timed, is one short turn."""

    def __init__(self, scripts: list[Script], problems: int) -> None:
        super().__init__(esopt.CluesConfig(name="scripted"))
        self.scripts, self.problems, self._completed = scripts, problems, 0

    def next_script(self, generation: esopt.Generation) -> None:
        """The training hook."""
        self._completed = generation.number

    def seeds(self, split: str) -> range:
        return range(self.problems)

    def data(self, split: str) -> list[str]:
        return [f"{split} {seed}" for seed in self.seeds(split)]

    def factory(self, problem: esopt.Problem) -> Callable[[], ScriptedEnv]:
        brief = partial(fresh_prompts, prompt_words=8, reply=2)
        return partial(ScriptedEnv, self.scripts[self._completed] if problem.split == "train" else brief)
