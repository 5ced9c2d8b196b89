"""The policy in its second role: it plays a source problem without a skill, and writes skills from that episode."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from esopt import CustomConfig, Episode, Problem, Rollout, Task, derive_seed

from ..settings import EvolvingConfig
from .library import latest
from .skills import INSTRUCTIONS, WrittenSkill, read_skill

Messages = list[dict[str, Any]]


@dataclass
class Round:
    """All that comes of one source problem."""

    source: Episode
    extractions: list[Episode]  # of one turn each, or of none if the prompt did not fit
    skills: list[WrittenSkill]
    trials: list[list[Episode]] = field(default_factory=list)  # [skill][retrieved problem]

    def __iter__(self) -> Iterator[Episode]:
        """The trials, skill by skill."""
        return (episode for row in self.trials for episode in row)


class Extractor:
    def __init__(self, solver: Rollout, config: EvolvingConfig) -> None:
        """It uses the solver's weights and samples as the solver does, but with limits of its own."""
        self.solver, self.config = solver, config
        self.computed_tokens = 0

    def extract(self, problems: Sequence[Problem], count: int, seed: int) -> list[Round]:
        """`count` skills from an episode on each problem."""
        solver = self.solver
        playing = Rollout(solver.engine, solver.task, solver.environments, solver.sampling)
        playing.skill = solver.skill
        [sources] = playing.play([None], problems, derive_seed(seed, "sources"))

        task = _Writing([self._prompt(source) for source in sources])
        sampling = replace(solver.sampling, max_tokens=self.config.max_tokens, max_episode_tokens=None)
        with task.environments() as environments:
            writing = Rollout(solver.engine, task, environments, replace(sampling, stop=[], max_context=None))
            prompts = [Problem("train", index) for index in range(len(sources)) for _ in range(count)]
            [written] = writing.play([None], prompts, derive_seed(seed, "skills"))
        self.computed_tokens = playing.computed_tokens + writing.computed_tokens

        skills = [read_skill("".join(self.config.prefix + turn.reply for turn in each.turns)) for each in written]
        parts = [slice(start, start + count) for start in range(0, len(written), count)]
        return [Round(source, written[part], skills[part]) for source, part in zip(sources, parts, strict=True)]

    def _prompt(self, source: Episode) -> Messages:
        config = self.config
        verdict = "" if source.success is None else "The agent succeeded. " if source.success else "The agent failed. "
        instructions = INSTRUCTIONS if config.instructions is None else config.instructions
        report = f"{self._fitting_transcript(source, instructions)}\n\n{verdict}Its reward was {source.reward:g}."
        begun = [{"role": "assistant", "content": config.prefix, "prefix": True}] if config.prefix else []
        return [{"role": "system", "content": instructions}, {"role": "user", "content": report}, *begun]

    def _fitting_transcript(self, source: Episode, instructions: str) -> str:
        """Whole if it fits; else as the task's `excerpts(episode)` shortens it; and last without its middle."""
        engine, config = self.solver.engine, self.config
        [asked] = engine.chat.encode([instructions + config.prefix])
        room = engine.context - config.max_tokens - len(asked) - 128  # which the template and the verdict may take
        limit = max(min(config.max_transcript_tokens, room), 2)
        for shown in (_observations, getattr(self.solver.task, "excerpts", _observations)):
            steps = zip(shown(source), source.turns, strict=True)
            text = "\n\n".join(f"Observation: {seen}\nAgent: {turn.reply}" for seen, turn in steps)
            if len(tokens := engine.chat.encode([text])[0]) <= limit:
                return text
        return f"{engine.chat.decode(tokens[: limit // 2])}\n[...]\n{engine.chat.decode(tokens[-(limit // 2) :])}"


def _observations(episode: Episode) -> list[str]:
    """The first with the task's instructions, and of the others only what is new."""
    seen = [latest(turn.observation) for turn in episode.turns]
    if seen and not isinstance(opening := episode.turns[0].observation, str):
        seen[0] = "\n".join(str(message.get("content")) for message in opening if not message.get("prefix"))
    return seen


class _Writing(Task):
    """As episodes, extractions are batched, counted and trained on like any others."""

    def __init__(self, prompts: list[Messages]) -> None:
        super().__init__(CustomConfig())
        self.prompts = prompts

    def factory(self, problem: Problem) -> Callable[[], Any]:
        return partial(_OneReply, self.prompts[problem.seed])


@dataclass
class _OneReply:
    prompt: Messages

    def reset(self, seed: int) -> tuple[Messages, dict[str, Any]]:
        return self.prompt, {}

    def step(self, reply: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        return "", 0.0, True, False, {}
