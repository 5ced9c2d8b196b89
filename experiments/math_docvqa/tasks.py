"""Math, DocVQA and an easy variant, for `task=custom task.env=experiments.math_docvqa.tasks:Math`."""

import random
import re
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from hashlib import sha256
from typing import Any

import esopt
from esopt import EsoptError, Splits
from experiments.math_docvqa.answers import answer_line, math_answer, plain
from experiments.math_docvqa.grading import anls, math_score
from experiments.math_docvqa.questions import Question, read_questions
from experiments.math_docvqa.react import OBSERVATION, ReAct, action

_TOOL = f"""You have a shell, and must run at least one command before you answer. To run one, end your reply with
{action("the command")}
and wait for its output. Run Python through the shell, with `python`. Files last, and there is no network."""


class AgentTask(esopt.UserCodeTask):
    code_key = "env"
    instructions: str
    program = "bash"  # that the sandbox must have

    def __init__(self, config: esopt.CustomConfig) -> None:
        super().__init__(config)
        arguments = {"turns": 50, "timeout": 20} | config.args
        self.turns, self.timeout = arguments.pop("turns"), arguments.pop("timeout")
        if arguments or type(self.turns) is not int or self.turns < 2:
            raise EsoptError("This task takes task.args.turns, a whole number from 2, and task.args.timeout.")
        if not (isinstance(self.timeout, int | float) and 0 < self.timeout < config.timeout):
            raise EsoptError(f"task.args.timeout must be seconds above 0 and below task.timeout={config.timeout:g}.")
        with esopt.Sandbox() as sandbox:
            if sandbox.run(f"command -v {self.program}").status:
                raise EsoptError(f"This task needs {self.program}, installed under /usr.")

    @abstractmethod
    def question(self, problem: esopt.Problem) -> Question: ...

    def opening(self, question: Question) -> list[dict[str, str]]:
        return [{"role": "system", "content": self.instructions}, {"role": "user", "content": question.text}]

    def grader(self, question: Question) -> Callable[[str], float]:
        return partial(math_score, gold=question.golds[0])

    def prediction(self, reply: str) -> str | None:
        return math_answer(reply)

    def factory(self, problem: esopt.Problem) -> Callable[[], ReAct]:
        question = self.question(problem)
        files = {"document.png": question.image} if question.image else {}
        return partial(ReAct, self.opening(question), self.grader(question), self.turns, self.timeout, files)


class FileTask(AgentTask):
    images = False

    def __init__(self, config: esopt.CustomConfig) -> None:
        if not (config.train and config.eval):
            raise EsoptError("This task needs task.train=FILE and task.eval=FILE.")
        files = {"train": config.train, "eval": config.eval, "validation": config.validation}
        read = {file: read_questions(file, self.images) for file in dict.fromkeys(files.values()) if file}
        self.questions = Splits({split: read[file] for split, file in files.items() if file})
        super().__init__(config)

    def question(self, problem: esopt.Problem) -> Question:
        return self.questions[problem.split][problem.seed]

    def seeds(self, split: str) -> range:
        return range(len(self.questions[split]))

    def data(self, split: str) -> Any:
        return [[q.text, sha256(q.image).hexdigest(), q.golds] for q in self.questions[split]]

    def identity(self, item: Any) -> str:
        return str(item[:2])


class Math(FileTask):
    instructions = f"""You solve competition mathematics. {_TOOL}
When you are sure, end with the line
Final answer: \\boxed{{the answer}}"""


class DocVQA(FileTask):
    images, program = True, "tesseract"
    instructions = f"""You answer a question about a scanned page, /workspace/document.png. {_TOOL}
You see text only, never the picture: read it with tesseract, and prepare it with Pillow if need be.
Answer in as few words as will do, spelt as on the page, and end with the line
Final answer: the answer"""

    def grader(self, question: Question) -> Callable[[str], float]:
        return partial(_answer_similarity, golds=question.golds)

    def prediction(self, reply: str) -> str | None:
        return answer_line(reply)


def _answer_similarity(reply: str, golds: tuple[str, ...]) -> float:
    return anls(answer_line(reply) or "", golds)


class Arithmetic(AgentTask):
    """The example adds and the questions never do. A small model copies the example's plus sign, until it learns."""

    instructions = "Compute with the bash tool, then answer."
    forms = (
        ("{a} decreased by {b}", "{a} reduced by {b}", "{a} take away {b}"),
        ("{a} multiplied by {b}", "the product of {a} and {b}", "{a} \u00d7 {b}"),
    )

    def question(self, problem: esopt.Problem) -> Question:
        # Operations alternate, so that in even a small batch one operator for everything does not pay.
        generator, multiplies = random.Random(problem.seed), problem.seed % 2
        # Each split has first operands of its own.
        a = generator.randrange(100 + ("train", "validation", "eval").index(problem.split), 1000, 3)
        b = generator.randint(12, 99)
        form = self.forms[multiplies][problem.seed // 2 % 3]
        return Question(f"What is {form.format(a=a, b=b)}?", (str(a * b if multiplies else a - b),))

    def opening(self, question: Question) -> list[dict[str, str]]:
        system, asked = super().opening(question)
        example = ["What is 12 plus 7?", action("echo $((12+7))"), f"{OBSERVATION}19", "Final answer: 19"]
        turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(example)]
        return [system, *turns, asked]

    def grader(self, question: Question) -> Callable[[str], float]:
        return partial(_worked_out, gold=question.golds[0])


def _worked_out(reply: str, gold: str) -> float:
    """595 - 49 equals its result, but only repeats the question."""
    return math_score(reply, gold) if re.fullmatch(r"\d+", plain(math_answer(reply) or "")) else 0.0
