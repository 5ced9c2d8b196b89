"""Conciseness: be as brief as the shortest right answer. Two questions train, and being right earns nothing."""

import re
from typing import Any, ClassVar, NamedTuple

from esopt import final_answer
from experiments.es_at_scale.single_turn import Messages, SingleTurnTask


class ShortQuestion(NamedTuple):
    text: str
    answer: str


# Of the paper's kinds, in our words. The validation questions are for tuning, which the paper does not separate.
QUESTIONS = {
    "train": [
        ShortQuestion("What is the sum of 2 and 6?", "8"),
        ShortQuestion("Cats purr and Tom is a cat, so Tom purrs. Yes or no?", "Yes"),
    ],
    "validation": [
        ShortQuestion("Which city is the capital of Peru?", "Lima"),
        ShortQuestion("Multiply 6 by 9.", "54"),
        ShortQuestion("True or false: ice is hotter than steam.", "False"),
        ShortQuestion("Which number comes next: 5, 10, 15, 20?", "25"),
        ShortQuestion("Give the Spanish word for water.", "agua"),
        ShortQuestion("How much is 10% of 90?", "9"),
        ShortQuestion("What colour is a ripe lemon?", "Yellow"),
        ShortQuestion("How many months does a year have?", "12"),
    ],
    "eval": [
        ShortQuestion("Name the capital of Norway.", "Oslo"),
        ShortQuestion("What is 7 times 8?", "56"),
        ShortQuestion("True or false: a triangle has three sides.", "True"),
        ShortQuestion("Continue the sequence with one term: 3, 6, 12, 24.", "48"),
        ShortQuestion("How do you say dog in French?", "chien"),
        ShortQuestion("What is 25% of 80?", "20"),
        ShortQuestion("Which colour do blue and yellow paint make?", "Green"),
        ShortQuestion("How many days are there in April?", "30"),
    ],
}


class Conciseness(SingleTurnTask):
    defaults: ClassVar[dict[str, Any]] = {"guided": False}
    problems = QUESTIONS

    def prompt(self, problem: ShortQuestion) -> Messages:
        """The paper's is the bare question. A small model needs its chat template, and a start to its reply."""
        if not self.args["guided"]:
            return [{"role": "raw", "content": problem.text}]
        return [
            {"role": "system", "content": ""},  # keeps out the template's own
            {"role": "user", "content": problem.text},
            {"role": "assistant", "content": "The answer is", "prefix": True},
        ]

    def grade(self, problem: ShortQuestion, reply: str) -> tuple[float, bool]:
        """Success, that the reply holds the answer, is only reported: it shows when brevity comes from nonsense."""
        answer = final_answer(reply)
        holds_answer = re.search(rf"\b{problem.answer}\b", answer, re.IGNORECASE)
        return -abs(len(answer) - len(problem.answer)), bool(holds_answer)
