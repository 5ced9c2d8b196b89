"""Conciseness: be as brief as the shortest right answer. Two questions train, and being right earns nothing."""

import re
from typing import Any, ClassVar, NamedTuple

from esopt import final_answer
from experiments.es_at_scale.single_turn import Messages, SingleTurnTask


class Question(NamedTuple):
    text: str
    answer: str


# Of the paper's kinds, in our words. The validation questions are for tuning, which the paper does not separate.
QUESTIONS = {
    "train": [
        Question("What is the sum of 2 and 6?", "8"),
        Question("Cats purr and Tom is a cat, so Tom purrs. Yes or no?", "Yes"),
    ],
    "validation": [
        Question("Which city is the capital of Peru?", "Lima"),
        Question("Multiply 6 by 9.", "54"),
        Question("True or false: ice is hotter than steam.", "False"),
        Question("Which number comes next: 5, 10, 15, 20?", "25"),
        Question("Give the Spanish word for water.", "agua"),
        Question("How much is 10% of 90?", "9"),
        Question("What colour is a ripe lemon?", "Yellow"),
        Question("How many months does a year have?", "12"),
    ],
    "eval": [
        Question("Name the capital of Norway.", "Oslo"),
        Question("What is 7 times 8?", "56"),
        Question("True or false: a triangle has three sides.", "True"),
        Question("Continue the sequence with one term: 3, 6, 12, 24.", "48"),
        Question("How do you say dog in French?", "chien"),
        Question("What is 25% of 80?", "20"),
        Question("Which colour do blue and yellow paint make?", "Green"),
        Question("How many days are there in April?", "30"),
    ],
}


class Conciseness(SingleTurnTask):
    defaults: ClassVar[dict[str, Any]] = {"guided": False}
    problems = QUESTIONS

    def prompt(self, problem: Question) -> Messages:
        """The paper's is the bare question. A small model needs its chat template, and a start to its reply."""
        if not self.args["guided"]:
            return [{"role": "raw", "content": problem.text}]
        return [
            {"role": "system", "content": ""},  # keeps out the template's own
            {"role": "user", "content": problem.text},
            {"role": "assistant", "content": "The answer is", "prefix": True},
        ]

    def grade(self, problem: Question, reply: str) -> tuple[float, bool]:
        """Success, that the reply holds the answer, is only reported: it shows when brevity comes from nonsense."""
        answer = final_answer(reply)
        holds_answer = re.search(rf"\b{problem.answer}\b", answer, re.IGNORECASE)
        return -abs(len(answer) - len(problem.answer)), bool(holds_answer)
