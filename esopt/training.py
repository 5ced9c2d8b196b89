"""The training loop. `Trainer.generation` is the algorithm."""

import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from statistics import fmean, pstdev
from typing import Any

from esopt.accounting import Meter, success_rate, tally
from esopt.config import Config, validate
from esopt.diagnostics import Diagnostics
from esopt.engines import Engine
from esopt.environments.protocol import import_named
from esopt.environments.sessions import Environments
from esopt.episode import Episode, without_lost_problems
from esopt.errors import EsoptError
from esopt.evaluation import Scoreboard, score
from esopt.history import Origin, Record
from esopt.loading import Policy
from esopt.optimizer import ES, Member
from esopt.progress import episode_bar
from esopt.reporting import Reporter, Summary
from esopt.rollout import Rollout
from esopt.run_directory import RunDirectory
from esopt.seeds import derive_seed, digest
from esopt.tasks import Task, make_task
from esopt.tasks.check import check_task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Generation:
    """What a hook is shown. The engine still holds the weights that these members were drawn around."""

    number: int
    members: list[Member]
    episodes: list[list[Episode]]  # [member][problem], without dropped problems
    rewards: list[float] | None  # None if every problem was dropped
    skill: str
    engine: Engine


Hook = Callable[[Generation], str | None]  # returns the skill from now on, or None to keep it


def train(config: Config, hook: Hook | None = None) -> Summary:
    """Train, or resume the run in `config.run_dir`."""
    validate(config)
    hook = hook or (import_named(config.hook, "hook") if config.hook else None)
    task = make_task(config.task)
    run = RunDirectory(config.run_dir or f"runs/{config.task.name}-{digest(asdict(config))}")
    reporter = Reporter(run, config.log)
    with task.environments() as environments:
        fingerprint = check_task(task, environments)
        with run.locked():
            run.check_settings(config)
            run.check_task(fingerprint)
            board = Scoreboard(run, config, task, config.eval.split)
            last, saved = config.es.generations, run.saved_settings()
            if (
                saved
                and saved["model"] == asdict(config.model)
                and len(run.history) == last
                and not board.missing(last, last)
            ):
                log.info(f"{run.path} is finished already. To extend it, raise es.generations.")
            else:
                Trainer(config, task, fingerprint, environments, board, reporter, hook).run_to_end()
            return reporter.finish(config.eval.split, board.scores)


class Trainer:
    def __init__(
        self,
        config: Config,
        task: Task,
        fingerprint: dict[str, Any],
        environments: Environments,
        board: Scoreboard,
        reporter: Reporter,
        hook: Hook | None,
    ) -> None:
        self.config, self.task, self.board, self.reporter, self.hook = config, task, board, reporter, hook
        self.history = board.run.history
        self.policy = Policy(config, self.history)
        self.engine = self.policy.engine
        self.origin = self.history.origin or Origin(self.policy.base, fingerprint, config.es.generations)
        schedule = replace(config.es, generations=self.origin.decay_generations)
        self.es = ES(schedule, self.engine.parameter_count, config.seed, completed=len(self.history))
        self.rollout = Rollout(self.engine, task, environments, config.sampling)
        self.diagnostics = Diagnostics(config)
        board.run.save_settings(replace(config, run_dir=None))
        verb = "Resuming" if self.history else "Training"
        log.info(f"{verb} {config.model.name} on {config.task.name} in {board.run.path}")

    def generation(self) -> Record:
        """Ask for members, roll out, score, tell, record."""
        config, number = self.config, self.es.completed + 1
        self.rollout.skill, self.rollout.computed_tokens = self.policy.skill, 0
        with Meter() as meter:
            members = self.es.ask()
            problems = self.task.training_problems(config.seed, number - 1, config.es.batch)
            seed = derive_seed(config.seed, "sampling", number)
            played = self.rollout.play(members, problems, seed, config.es.common_sampling)

            kept = without_lost_problems(played)
            rewards = [fmean(episode.reward for episode in row) for row in kept] if kept[0] else None
            self.diagnostics.check_generation(played, kept, members[0].sigma)

            skill = self._call_hook(Generation(number, members, kept, rewards, self.policy.skill, self.engine))
            update = self.es.tell(rewards or [0.0] * len(members))
            seeds, sigma, table = [member.seed for member in members], members[0].sigma, members[0].table
            record = Record(number, seeds, rewards, sigma, update.alpha, table, skill)
            self.policy.apply(record)  # training and replay are one code path

        episodes = [episode for row in played for episode in row]
        stats = {
            "reward_mean": rewards and fmean(rewards),
            "reward_std": rewards and pstdev(rewards),
            "success_mean": success_rate([episode for row in kept for episode in row]),
            "sigma": sigma,
            **tally(episodes, self.engine.parameter_count),
            "dropped_problems": len(problems) - len(kept[0]),
            "computed_tokens": self.rollout.computed_tokens,
            **meter.readings,
        }
        self.history.append(replace(record, stats=stats, origin=self.origin if number == 1 else None))
        self.reporter.generation(episodes)
        return self.history.records[-1]

    def run_to_end(self) -> None:
        es, done = self.config.es, len(self.history)
        last = es.generations
        episodes = (last - done) * es.population * es.batch + len(self.board.missing(last, last)) * len(
            self.board.problems
        )
        with episode_bar(self.rollout, episodes) as bar:
            self._evaluate_due()
            self.policy.advance(done)
            self.diagnostics.base_reward = self.board.scores[0].reward
            while len(self.history) < last:
                stats = self.generation().stats
                reward = "none" if stats["reward_mean"] is None else f"{stats['reward_mean']:.3f}"
                speed = (stats["prompt_tokens"] + stats["generated_tokens"]) / stats["seconds"]
                bar.set_description(f"generation {len(self.history)}/{last}", refresh=False)
                bar.set_postfix_str(f"reward {reward}, {speed:,.0f} tokens/s")
                self._evaluate_due()

    def _evaluate_due(self) -> None:
        """On resuming this also fills in earlier scores that are missing, as the history replays."""
        split = self.config.eval.split
        for generation in self.board.missing(len(self.history), self.config.es.generations):
            self.policy.advance(generation)
            result, episodes = score(self.rollout, self.policy, self.config, split)
            self.diagnostics.check_episodes(episodes)
            self.board.add(result)
            self.reporter.evaluation(split, result, episodes)

    def _call_hook(self, generation: Generation) -> str | None:
        skill = self.hook(generation) if self.hook else None
        if not isinstance(skill, str | None):
            raise EsoptError(f"A hook must return the new skill as text, or None; it returned {skill!r:.200}.")
        return None if skill == generation.skill else skill
