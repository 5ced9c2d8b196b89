"""Single-turn data: the user's prompts and reward functions."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from esopt.config import PromptsConfig
from esopt.errors import EsoptError
from esopt.tasks.base import UserCodeTask
from esopt.tasks.environments.protocol import Factory, Fault, Observation
from esopt.tasks.environments.sessions import Environments
from esopt.tasks.episode import Problem
from esopt.tasks.examples import read_splits, wording
from esopt.tasks.records import read_prompt
from esopt.tasks.reward_check import RewardCheck
from esopt.tasks.rewards import Attempt, Grading, Rewards
from esopt.text.replies import ReplyFormat, tokens_of


class _TrainingProblem(Problem):
    """It carries the number of updates so far to wherever it is played, for TRL's `trainer_state`."""

    global_step = 0


class PromptsTask(UserCodeTask):
    code_key = "reward"

    def __init__(self, config: PromptsConfig) -> None:
        if not (config.train and config.reward):
            raise EsoptError(f"task={config.name} needs task.train=DATA and task.reward=my_module:my_function.")
        super().__init__(config)
        self.examples = read_splits(config)

    def seeds(self, split: str) -> range:
        return range(len(self.examples[split]))

    def data(self, split: str) -> Any:
        """The rows, with what the model is shown wherever that is not simply their `prompt`."""
        return [
            row if prompt == row["prompt"] and not tools else row | {"shown": [prompt, tools]}
            for _, row, prompt, tools, _ in self.examples[split]
        ]

    def identity(self, item: Any) -> str:
        return wording(read_prompt(item["prompt"]))

    def openings(self) -> Iterator[tuple[str, Observation, list[Any] | None]]:
        """Every row's place, prompt and tools, to check against the model's chat template."""
        return ((e.place, e.prompt, e.tools) for examples in self.examples.values() for e in examples)

    def check_rewards(self, environments: Environments) -> None:
        gradings = [self.grading(Problem(split, 0)) for split in self.examples]
        session = environments.open(partial(RewardCheck, self.config.reward, self.config.reward_weights, gradings), 0)
        result = session.advance(retry=False).result()
        environments.close(session)
        if isinstance(result, Fault) and result.kind == "protocol":
            raise EsoptError(result.detail)

    def training_problems(self, seed: int, completed: int, count: int) -> list[Problem]:
        problems = [_TrainingProblem(*problem) for problem in super().training_problems(seed, completed, count)]
        for problem in problems:
            problem.global_step = completed
        return list(problems)

    def grading(self, problem: Problem) -> Grading:
        """Held-out problems are always at step 0, so that the scores of all generations can be compared."""
        return Grading(self.examples[problem.split][problem.seed], getattr(problem, "global_step", 0))

    def factory(self, problem: Problem) -> Factory:
        return partial(PromptEnv, self.config, self.grading(problem), self.reply_format)


class PromptEnv:
    reads_tokens = True

    def __init__(self, config: PromptsConfig, grading: Grading, reply_format: ReplyFormat) -> None:
        self.grading, self.example, self.reply_format = grading, grading.example, reply_format
        self.rewards = Rewards(config.reward, config.reward_weights)

    def reset(self, seed: int) -> tuple[Observation, dict[str, Any]]:
        return self.example.prompt, {"tools": self.example.tools} if self.example.tools else {}

    def step(self, reply: str) -> tuple[Observation, Any, bool, bool, dict[str, Any]]:
        plain = self.reply_format.plain(reply)
        try:
            message = self.reply_format.message(reply, self.example.tools)
        except ValueError:
            message = {"role": "assistant", "content": plain}
        reward, info = self.rewards(self.grading, Attempt(reply, plain, [message], tokens_of(reply)))
        return "", reward, True, False, info
