"""Evolving-RL in esopt's training loop. `EvolvingLearner.play` and update.py are the algorithm."""

from collections.abc import Sequence
from itertools import islice
from statistics import fmean
from typing import Any

import yaml

from esopt import Engine, Episode, EsoptError, Generation, Hook, Member, Problem, Rollout, Summary, Task, tally

from ..distributed.learner import Learner
from ..distributed.team import Team
from ..grpo import GRPO
from ..settings import EvolvingRLSettings
from ..trainer import GRPOTrainer
from .extractor import Extractor, Round
from .library import Library
from .update import EvolvingRL, skill_rewards


class EvolvingLearner(Learner):
    def __init__(
        self, algorithm: type[GRPO], model: Any, evaluation: Rollout, config: EvolvingRLSettings, team: Team
    ) -> None:
        super().__init__(algorithm, model, evaluation, config, team)
        self.retrieved = config.evolving.retrieved
        self.library, self.extractor = Library(self.rollout, config.evolving), Extractor(self.rollout, config.evolving)
        if self.retrieved > (known := len(self.library.problems)):
            raise EsoptError(f"evolving.retrieved={self.retrieved} is more than the {known} training problems.")

    def play_own(self, problems: list[Problem], seed: int) -> list[Round]:
        """Solve each source, write skills from that, and try every skill on every problem that is like the source."""
        rounds = self.extractor.extract(problems, self.group, seed)
        alike = self.library.nearest(problems, self.retrieved, seed)
        pairs = [(p, s.text) for round, near in zip(rounds, alike, strict=True) for s in round.skills for p in near]
        [played] = self.rollout.play([None], [p for p, _ in pairs], seed, skills=[text for _, text in pairs])
        self.rollout.computed_tokens += self.extractor.computed_tokens
        unread = iter(played)
        for round in rounds:
            round.trials = [list(islice(unread, self.retrieved)) for _ in round.skills]
        return rounds


class EvolvingTrainer(GRPOTrainer):
    """To the loop a round is one problem, with a member for each trial. A lost episode thus drops its whole round."""

    config: EvolvingRLSettings
    algorithm, learner_class = EvolvingRL, EvolvingLearner

    @classmethod
    def train(cls, config: Any, hook: Hook | None, engine: Engine | None, task: Task | None) -> Summary:
        if config.rl.group < 2:
            raise EsoptError("Evolving-RL compares the skills from one episode, so rl.group must be at least 2.")
        if not (config.evolving.extractor_weight or config.evolving.solver_weight):
            raise EsoptError("With evolving.extractor_weight and evolving.solver_weight both 0, nothing is trained.")
        return super().train(config, hook, engine, task)

    def ask(self) -> list[None]:
        return [None] * (self.config.rl.group * self.config.evolving.retrieved)

    def play(self, members: Sequence[Member | None], problems: list[Problem], seed: int) -> list[list[Episode]]:
        self._rounds: list[Round] = self.gather(problems, seed)
        columns = [list(round) for round in self._rounds]
        for round, column in zip(self._rounds, columns, strict=True):
            for member, episode in enumerate(column):
                episode.member = member
            if round.source.ending == "machinery":  # its skills come from a broken episode
                column[0] = round.source
        return [list(row) for row in zip(*columns, strict=True)]

    def learn(self, generation: Generation) -> dict[str, Any]:
        rounds = [round for round in self._rounds if round.trials[0][0] in generation.episodes[0]]
        self._log_skills(rounds, generation.number)
        skills = [skill for round in rounds for skill in round.skills]
        means: dict[str, Sequence[float]] = {
            "source_reward": [round.source.reward for round in rounds],
            "skill_reward": [reward for round in rounds for reward in skill_rewards(round, self.config.evolving)],
            "skills_parsed": [skill.parsed for skill in skills],
            "skills_clean": [skill.clean for skill in skills],
        }
        columns = self.update(rounds, generation.number) | self._costs()
        return columns | {name: fmean(values) if values else None for name, values in means.items()}

    def _costs(self) -> dict[str, Any]:
        """In place of the loop's, which knows of the trials only. What is not trained on takes one pass."""
        config, size = self.config.evolving, self.engine.parameter_count
        roles = [
            ([round.source for round in self._rounds], 0.0),
            ([episode for round in self._rounds for episode in round.extractions], config.extractor_weight),
            ([episode for round in self._rounds for episode in round], config.solver_weight),
        ]
        counts = [tally(episodes, size * (self.passes if weight else 1)) for episodes, weight in roles]
        return {name: sum(count[name] for count in counts) for name in counts[0]}

    def _log_skills(self, rounds: list[Round], generation: int) -> None:
        wanted = self.config.log.episodes
        entries = [
            {"source": round.source.problem.seed, "reward": reward, **skill._asdict()}
            for round in (rounds if wanted < 0 else rounds[:wanted])
            for skill, reward in zip(round.skills, skill_rewards(round, self.config.evolving), strict=True)
        ]
        if entries:
            text = yaml.safe_dump(entries, sort_keys=False, allow_unicode=True, width=120)
            self.board.run.write(f"episodes/skills-{generation:04}.yaml", text.encode())
