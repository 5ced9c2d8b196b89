"""The training loop, which every method shares. `Trainer.generation` is the algorithm."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from statistics import fmean, pstdev

from esopt.config import Config
from esopt.config.stored import default_path, training_settings
from esopt.engines.protocol import Engine
from esopt.errors import EsoptError
from esopt.es.strategy import Member
from esopt.rollout import Rollout, check_template
from esopt.rollout.meter import Meter
from esopt.runs.directory import RunDirectory
from esopt.runs.history import Line, Origin
from esopt.runs.policy import Policy, is_untouched
from esopt.seeds import derive_seed
from esopt.tasks import Problem, Task, make_task
from esopt.tasks.check import check_task
from esopt.tasks.environments.code import load_named
from esopt.tasks.environments.fingerprints import code_fingerprint
from esopt.tasks.episode import Episode, member_rewards, without_lost_problems
from esopt.training.accounting import success_rate, tally
from esopt.training.diagnostics import Diagnostics
from esopt.training.evaluation import Scoreboard, score
from esopt.training.progress import episode_bar
from esopt.training.reporting import Reporter, Summary

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Generation:
    """What a hook is shown. The engine still holds the weights that these members were drawn around."""

    number: int
    members: Sequence[Member | None]  # None is the unperturbed model, which plays every row in GRPO and PPO
    episodes: list[list[Episode]]  # [member][problem], without dropped problems
    rewards: list[float] | None  # None if every problem was dropped
    skill: str
    engine: Engine


Hook = Callable[[Generation], str | None]  # returns the skill from now on, or None to keep it


@dataclass
class Trainer(ABC):
    """A method says who plays (`ask`, `play`) and what is learnt from it (`tell`)."""

    config: Config
    origin: Origin
    policy: Policy
    rollout: Rollout
    board: Scoreboard
    reporter: Reporter
    hook: Hook | None

    passes = 1  # for the estimate of FLOPs: how many forward passes' worth of work a token takes

    def __post_init__(self) -> None:
        self.history, self.engine, self.task = self.board.run.history, self.policy.engine, self.rollout.task
        self.diagnostics = Diagnostics(self.config)

    @classmethod
    def train(cls, config: Config, hook: Hook | None, engine: Engine | None, task: Task | None) -> Summary:
        """Check the task and the run directory, and only then load the model and do what is left of the run."""
        hook = hook or (load_named(config.hook, "hook") if config.hook else None)
        hook_code = code_fingerprint(hook) if hook else None
        run = RunDirectory(config.run_dir or default_path(config))
        unnamed = {"object": type(task).__name__} if task and task.config != config.task else {}
        config = run.settled(config)
        task, last = task or make_task(config.task), config.schedule.generations
        reporter = Reporter(run, config.log)
        with task.environments() as environments, ExitStack() as stack:
            trial = check_task(task, environments)
            stack.enter_context(run.locked())
            run.check_settings(config)
            run.check_task(trial.fingerprints)
            run.check_hook(hook_code, last)
            board = Scoreboard(run, config, task, config.eval.split)
            finished = len(run.history) == last and not board.missing(last, last)
            same_model = engine is None and (run.saved_settings() or {}).get("model") == asdict(config.model)
            if not (finished and same_model and is_untouched(config, run.history)):
                check = partial(check_template, task, trial.samples, config.skill, config.sampling.thinking)
                policy = stack.enter_context(closing(Policy(config, run.history, engine, check)))
                settings = training_settings(config.in_use())
                origin = Origin(policy.base, trial.fingerprints | unnamed, last, settings, hook_code)
                origin = run.history.origin.completed_by(origin) if run.history.origin else origin
                rollout = policy.rollout(task, environments, config.sampling)
                trainer = cls(config, origin, policy, rollout, board, reporter, hook)
                run.save_settings(replace(config, run_dir=None))
                if not finished or engine:  # an engine that was given ends with the trained weights
                    verb = "Resuming" if run.history else "Training"
                    log.info(f"{verb} {config.model.name} on {config.task.name} in {run.path}")
                    trainer.run_to_end()
            if finished:
                more = f"{config.sections[0]}.generations"
                log.info(f"{run.path} is finished already. To extend it, give it as run_dir with more {more}.")
            return reporter.finish(config.eval.split, board.scores)

    def generation(self) -> Line:
        """Ask for members, roll out, score, tell, record."""
        config, number = self.config, len(self.history) + 1
        self.rollout.skill, self.rollout.computed_tokens = self.policy.skill, 0
        with Meter(self.engine) as meter:
            members = self.ask()
            self.task.recall(self.history.records[-1].stats if self.history else {})
            problems = self.task.training_problems(config.seed, number - 1, config.schedule.batch)
            played = self.play(members, problems, derive_seed(config.seed, "sampling", number))

            kept = without_lost_problems(played)
            rewards = member_rewards(kept) if kept[0] else None
            sigma = members[0].sigma if members[0] else None
            self.diagnostics.check_generation(played, kept, sigma)

            generation = Generation(number, members, kept, rewards, self.policy.skill, self.rollout.engine)
            line = self.tell(generation, self._call_hook(generation))

        episodes = [episode for row in played for episode in row]
        stats = {
            "reward_mean": rewards and fmean(rewards),
            "reward_std": rewards and pstdev(rewards),
            "success_mean": success_rate([episode for row in kept for episode in row]),
            "sigma": sigma,
            **tally(episodes, self.passes * self.engine.parameter_count),
            "dropped_problems": len(problems) - len(kept[0]),
            "computed_tokens": self.rollout.computed_tokens,
            **meter.readings,
            **self.task.review(kept),
            **line.stats,
        }
        self.record(replace(line, stats=stats, origin=None if self.origin == self.history.origin else self.origin))
        self.reporter.generation(episodes)
        return self.history.records[-1]

    @abstractmethod
    def ask(self) -> Sequence[Member | None]: ...

    @abstractmethod
    def play(self, members: Sequence[Member | None], problems: list[Problem], seed: int) -> list[list[Episode]]:
        """Every member plays every problem: [member][problem]."""

    @abstractmethod
    def tell(self, generation: Generation, skill: str | None) -> Line:
        """Move the policy on by this generation. Returns its history line, with any columns of the method's own."""

    def record(self, line: Line) -> None:
        self.history.append(line)

    def resume(self) -> None:
        """Take up the history's last generation."""
        self.policy.advance(len(self.history))

    def run_to_end(self) -> None:
        last = self.config.schedule.generations
        to_train = (last - len(self.history)) * len(self.ask()) * self.config.schedule.batch
        to_evaluate = len(self.board.missing(last, last)) * len(self.board.problems)
        with episode_bar(self.rollout, to_train + to_evaluate) as bar:
            self._evaluate_due()
            self.resume()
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
        for generation in self.board.missing(len(self.history), self.config.schedule.generations):
            self.policy.advance(generation)
            result, episodes = score(self.rollout, self.policy, self.config, split)
            self.diagnostics.check_episodes(episodes)
            self.board.add(result)
            self.reporter.evaluation(split, result, episodes)

    def _call_hook(self, generation: Generation) -> str | None:
        if not self.hook:
            return None
        weights = self.engine.checksum()
        skill = self.hook(generation)
        if self.engine.checksum() != weights:
            raise EsoptError(
                f"Stopping: the hook changed the model's weights in generation {generation.number}. The history cannot "
                "record that, so evaluation and export would get another model. A hook may change only the skill."
            )
        if not isinstance(skill, str | None):
            raise EsoptError(f"A hook must return the new skill as text, or None; it returned {skill!r:.200}.")
        skill = skill and skill.encode(errors="replace").decode()  # half a surrogate pair cannot be saved
        return None if skill == generation.skill else skill
