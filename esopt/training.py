"""The training loop. `Trainer.generation` is the algorithm."""

import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from statistics import fmean, pstdev

from esopt.accounting import Meter, success_rate, tally
from esopt.config import Config, validate
from esopt.diagnostics import Diagnostics
from esopt.engines import Engine
from esopt.environments.protocol import import_named
from esopt.episode import Episode, member_rewards, without_lost_problems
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


def train(config: Config, hook: Hook | None = None, engine: Engine | None = None, task: Task | None = None) -> Summary:
    """Train, or resume the run in `config.run_dir`. An `engine` or a `task` stands in for the one that it names."""
    validate(config)
    hook = hook or (import_named(config.hook, "hook") if config.hook else None)
    task = task or make_task(config.task)
    run = RunDirectory(config.run_dir or f"runs/{config.task.name}-{digest(asdict(config))}")
    reporter = Reporter(run, config.log)
    with task.environments() as environments:
        fingerprint = check_task(task, environments)
        with run.locked():
            run.check_settings(config)
            run.check_task(fingerprint)
            board = Scoreboard(run, config, task, config.eval.split)
            last = config.es.generations
            same_model = engine is None and (run.saved_settings() or {}).get("model") == asdict(config.model)
            if same_model and len(run.history) == last and not board.missing(last, last):
                log.info(f"{run.path} is finished already. To extend it, give it as run_dir with more es.generations.")
            else:
                policy = Policy(config, run.history, engine)
                run.save_settings(replace(config, run_dir=None))
                verb = "Resuming" if run.history else "Training"
                log.info(f"{verb} {config.model.name} on {config.task.name} in {run.path}")
                origin = run.history.origin or Origin(policy.base, fingerprint, last)
                rollout = Rollout(policy.engine, task, environments, config.sampling)
                Trainer(config, origin, policy, rollout, board, reporter, hook).run_to_end()
            return reporter.finish(config.eval.split, board.scores)


@dataclass
class Trainer:
    config: Config
    origin: Origin
    policy: Policy
    rollout: Rollout
    board: Scoreboard
    reporter: Reporter
    hook: Hook | None

    def __post_init__(self) -> None:
        self.history, self.engine, self.task = self.board.run.history, self.policy.engine, self.rollout.task
        schedule = replace(self.config.es, generations=self.origin.decay_generations)
        self.es = ES(schedule, self.engine.parameter_count, self.config.seed, completed=len(self.history))
        self.diagnostics = Diagnostics(self.config)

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
            rewards = member_rewards(kept) if kept[0] else None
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
        to_evaluate = len(self.board.missing(last, last)) * len(self.board.problems)
        with episode_bar(self.rollout, (last - done) * es.population * es.batch + to_evaluate) as bar:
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
