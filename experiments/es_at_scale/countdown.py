"""Countdown: reach a target with + - * /, using each of the given numbers once."""

import ast
import operator
import random
import re
from fractions import Fraction
from itertools import combinations
from typing import NamedTuple

import esopt
from experiments.es_at_scale.single_turn import Messages, SingleTurnTask

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
PROMPT = (
    "You are an assistant who works a problem through before answering it.\n"
    "The numbers are [{numbers}] and the target is {target}. Combine the numbers into an expression that equals the "
    "target. You may use +, -, * and /, and each number exactly once. Reason between <think> and </think>, then give "
    "the expression between <answer> and </answer>, as in <answer>(8 - 2) * 5</answer>.\n"
    "I will go one step at a time.\n<think>"
)


class Puzzle(NamedTuple):
    numbers: tuple[int, ...]
    target: int


def generate(count: int) -> list[Puzzle]:
    """Each target is the value of a random expression, so all can be solved. None occurs twice, in any order."""
    generator, found = random.Random(0), dict[Puzzle, Puzzle]()
    while len(found) < count:
        size, target = generator.choice((3, 4)), Fraction(0)
        while target.denominator != 1 or not 11 <= target <= 100:
            numbers = [generator.randint(1, 99) for _ in range(size)]
            values = list(map(Fraction, numbers))
            while len(values) > 1 and all(values):
                generator.shuffle(values)
                values.append(generator.choice(list(OPERATORS.values()))(values.pop(), values.pop()))
            target = values[0] if len(values) == 1 else Fraction(0)
        found.setdefault(Puzzle(tuple(sorted(numbers)), int(target)), Puzzle(tuple(numbers), int(target)))
    return list(found.values())


def _dealt(puzzles: list[Puzzle], sizes: dict[str, int]) -> dict[str, list[Puzzle]]:
    shuffled = random.Random(0).sample(puzzles, len(puzzles))
    return {split: [shuffled.pop() for _ in range(size)] for split, size in sizes.items()}


def solves(expression: str, puzzle: Puzzle) -> bool:
    """Parsed and worked out in exact fractions, never executed."""
    if not re.fullmatch(r"[0-9+\-*/() ]{1,200}", expression := expression.strip()):
        return False
    if sorted(map(int, re.findall(r"\d+", expression))) != sorted(puzzle.numbers):
        return False
    try:
        return _value(ast.parse(expression, mode="eval").body) == puzzle.target
    except (SyntaxError, ZeroDivisionError):
        return False


def _value(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(int(number)):
            return Fraction(number)
        case ast.UnaryOp(sign, operand):
            return -_value(operand) if isinstance(sign, ast.USub) else _value(operand)
        case ast.BinOp(left, operation, right) if type(operation) in OPERATORS:
            return OPERATORS[type(operation)](_value(left), _value(right))
    raise SyntaxError("not one of the four operations")


class Countdown(SingleTurnTask):
    def __init__(self, config: esopt.CustomConfig) -> None:
        super().__init__(config)
        self.problems = _dealt(generate(2400), {"train": 200, "validation": 200, "eval": 2000})

    def prompt(self, problem: Puzzle) -> Messages:
        text = PROMPT.format(numbers=" ".join(map(str, problem.numbers)), target=problem.target)
        return [{"role": "raw", "content": text}]

    def grade(self, problem: Puzzle, reply: str) -> tuple[float, bool]:
        """The answer, plus a tenth of the format. The prompt opened the think block."""
        _, begun, last = esopt.final_answer(f"<think>{reply}").rpartition("<answer>")
        expression, ended, _ = last.partition("</answer>")
        answered = bool(begun and ended)
        solved = answered and solves(expression, problem)
        untagged = r"(?:(?!</?(?:think|answer)>).)*"
        exact = re.fullmatch(rf"{untagged}</think>\n<answer>{untagged}</answer>", reply, re.DOTALL)
        form = 1.0 if exact else 0.1 * ("</think>" in reply) + 0.5 * answered
        return solved + 0.1 * form, solved


class EasyCountdown(SingleTurnTask):
    """Two numbers whose sum is the target, and no reasoning: the reply need only begin with both and a plus."""

    def __init__(self, config: esopt.CustomConfig) -> None:
        super().__init__(config)
        generator, pairs = random.Random(0), combinations(range(1, 26), 2)
        puzzles = [Puzzle(tuple(generator.sample(pair, 2)), sum(pair)) for pair in pairs]
        self.problems = _dealt(puzzles, {"train": 108, "validation": 64, "eval": 128})

    def prompt(self, problem: Puzzle) -> Messages:
        first, second = problem.numbers
        return [{"role": "raw", "content": f"Using {first} and {second}: {problem.target} ="}]

    def grade(self, problem: Puzzle, reply: str) -> tuple[float, bool]:
        solved = solves(re.split(r"[=\n]|[.,](?!\d)", esopt.final_answer(reply))[0], problem)
        return float(solved), solved
