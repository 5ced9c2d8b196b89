"""Scores the unperturbed model on held-out problems, and chooses among a run's generations."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field, fields
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from esopt.config import Config, validate
from esopt.config.compose import configure
from esopt.config.stored import saved_settings
from esopt.errors import EsoptError
from esopt.io import read_rows
from esopt.rollout import Rollout, check_template
from esopt.runs.directory import RunDirectory
from esopt.runs.history import History
from esopt.runs.policy import Policy
from esopt.runs.stopping import reason_to_stop
from esopt.seeds import derive_seed, digest
from esopt.tasks import Task, make_task
from esopt.tasks.check import check_task
from esopt.tasks.episode import FAILURES, Ending, Episode
from esopt.training.accounting import METRIC_PREFIX, mean_metrics, success_rate
from esopt.training.diagnostics import Diagnostics, breakdown
from esopt.training.progress import episode_bar

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Score:
    generation: int
    reward: float
    success: float | None
    episodes: int  # that were scored
    failed_episodes: int  # among those, with the failure reward
    dropped_episodes: int  # lost to the infrastructure, and in no mean
    drift: float | None = field(default=None, compare=False)  # only training measures it, for its last generation
    metrics: dict[str, float] = field(default_factory=dict, compare=False)  # the means of the numbers in `info`

    def as_row(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "metrics"} | self.metrics

    def __str__(self) -> str:
        success = "" if self.success is None else f"success {self.success:.1%}, "
        failed = f", {self.failed_episodes} of them failed" if self.failed_episodes else ""
        dropped = f", {self.dropped_episodes} more were lost" if self.dropped_episodes else ""
        episodes = f"{self.episodes} episodes{failed}{dropped}"
        return f"{success}reward {self.reward:.4g} (generation {self.generation}, {episodes})"


class Scoreboard:
    """eval.csv or validation.csv. All its rows come from one setup, so that they can be compared."""

    def __init__(self, run: RunDirectory, config: Config, task: Task, split: str) -> None:
        self.run, self.config, self.split, self.name = run, config, split, f"{split}.csv"
        self.problems = task.held_out_problems(split, config.eval.episodes)
        arguments = getattr(config.task, "eval_args", None) if split == "eval" else None
        self._setup = "s" + digest([len(self.problems), task.data(split), arguments])  # text, also to a spreadsheet
        self.scores: dict[int, Score] = {}
        try:
            rows = read_rows(run.path / self.name)
            self._outdated = next((row["setup"] for row in rows if row["setup"] != self._setup), None)
            if not self._outdated:
                self.scores = {s.generation: s for s in map(parse_score, rows) if s.generation <= len(run.history)}
        except (KeyError, TypeError, ValueError, EsoptError):
            self._outdated = "damaged"

    def missing(self, up_to: int, last: int) -> list[int]:
        """The generations up to `up_to` that are due and have no score, in a run that ends at `last`."""
        due = {*range(0, last, self.config.eval.every or last or 1), last}
        gone = set(range(len(self.run.history))) - set(self.run.history.restorable())
        return sorted(generation for generation in due - gone - set(self.scores) if generation <= up_to)

    def add(self, score: Score) -> None:
        if self._outdated:
            path = self.run.path / self.name
            kept = path.replace(path.with_stem(f"{path.stem}-{self._outdated}"))
            log.warning(f"{self.name} is from other evaluation settings or is damaged. It is kept as {kept.name}.")
            self._outdated = None
        self.scores[score.generation] = score
        rows = [score.as_row() | {"setup": self._setup} for _, score in sorted(self.scores.items())]
        self.run.write_table(self.name, rows)


class Evaluations:
    """The tables that training fills, and the generation at which it ends."""

    def __init__(self, run: RunDirectory, config: Config, task: Task) -> None:
        if config.eval.patience and not config.eval.every:
            raise EsoptError("eval.patience counts evaluations during training. Set eval.every to 1 or more.")
        self._run, self._config = run, config
        # Validation comes first, since its score decides whether a generation is the last.
        splits = dict.fromkeys(["validation"] * bool(config.eval.patience) + [config.eval.split])
        self.boards = [Scoreboard(run, config, task, split) for split in splits]
        self.board = self.boards[-1]  # that of eval.split

    @property
    def early_stop(self) -> str | None:
        """Why the run ends at the history's latest generation, though more were planned."""
        records = self._run.history.records
        if len(records) >= self._config.schedule.generations:
            return None
        rewards = {generation: score.reward for generation, score in self.boards[0].scores.items()}
        return reason_to_stop(self._config.eval, [record.stats["seconds"] for record in records], rewards)

    @property
    def last(self) -> int:
        return len(self._run.history) if self.early_stop else self._config.schedule.generations

    def missing(self, up_to: int) -> list[tuple[int, Scoreboard]]:
        """In the order of generations."""
        due = [(generation, board) for board in self.boards for generation in board.missing(up_to, self.last)]
        return sorted(due, key=lambda pair: pair[0])


def parse_score(row: dict[str, str]) -> Score:
    counts: dict[str, Any] = {field.name: int(row[field.name]) for field in fields(Score) if field.type is int}
    success, drift = (float(text) if text else None for text in (row["success"], row.get("drift")))
    metrics = {name: float(text) for name, text in row.items() if name.startswith(METRIC_PREFIX) and text}
    return Score(reward=float(row["reward"]), success=success, drift=drift, metrics=metrics, **counts)


def score(rollout: Rollout, policy: Policy, config: Config, split: str) -> tuple[Score, list[Episode]]:
    """Every generation gets the same problems and the same sampling seeds."""
    rollout.skill = policy.skill
    problems = rollout.task.held_out_problems(split, config.eval.episodes)
    [episodes] = rollout.play([None], problems, derive_seed(config.seed, split))
    kept = [episode for episode in episodes if episode.ending is not Ending.INFRASTRUCTURE]
    dropped = len(episodes) - len(kept)
    # A trained model that fails every episode is a result. A base model that does points to a broken task.
    if (cause := breakdown(episodes, dropped / len(episodes))) and (dropped or policy.generation == 0):
        raise EsoptError(f"Stopping: in the evaluation of generation {policy.generation}, {cause}")
    if dropped:
        log.warning(f"{dropped} of {len(episodes)} evaluation episodes had infrastructure errors and are not scored.")
    failed = sum(episode.ending in FAILURES for episode in kept)
    reward, metrics = fmean(episode.reward for episode in kept), mean_metrics(kept)
    return Score(policy.generation, reward, success_rate(kept), len(kept), failed, dropped, metrics=metrics), episodes


def evaluate(
    config: Config | str | Path, generation: int | str = "last", skill: str | None = None, task: Task | None = None
) -> Score:
    """Score a generation of a run, given its directory or settings; or a plain model, if they name no run_dir."""
    config = as_config(config)
    with playing(config, generation, skill, task) as (rollout, policy):
        with episode_bar(rollout, len(rollout.task.held_out_problems(config.eval.split, config.eval.episodes))):
            result, episodes = score(rollout, policy, config, config.eval.split)
        Diagnostics(config).check_episodes(episodes)
        return result


def as_config(config: Config | str | Path) -> Config:
    config = config if isinstance(config, Config) else configure(f"run_dir={config}")
    validate(config)
    return config


def chosen_skill(config: Config, skill: str | None) -> str | None:
    """The skill that the user asks for in place of the run's own, if any."""
    saved = saved_settings(Path(config.run_dir).expanduser()) if config.run_dir else None
    return config.skill if skill is None and saved and config.skill != saved["skill"] else skill


@contextmanager
def playing(
    config: Config, generation: int | str, skill: str | None = None, task: Task | None = None
) -> Iterator[tuple[Rollout, Policy]]:
    """The task, checked first, and then the model at that generation."""
    history, number = choose(config, generation, task)
    task = task or _task_of(config)
    with task.environments() as environments:
        samples = check_task(task, environments).samples
        check = partial(check_template, task, samples, config.skill, config.sampling.thinking)
        with closing(Policy(config, history, check=check)) as policy:
            policy.fixed_skill = chosen_skill(config, skill)
            policy.advance(number)
            rollout = policy.rollout(task, environments, config.sampling)
            rollout.skill = policy.skill
            yield rollout, policy


def _task_of(config: Config) -> Task:
    if config.run_dir:
        run = RunDirectory(config.run_dir)
        config, saved = run.settled(config), run.saved_settings() or {}
        unnamed = run.history.origin.task.get("object") if run.history.origin else None
        if unnamed and asdict(config.task) == saved.get("task"):
            raise EsoptError(
                f"{run.path} was trained on a {unnamed} object, and not on task={config.task.name}. Pass that object "
                "as task=..., or name its class with task=custom task.env=my_module:MyTask."
            )
    return make_task(config.task)


def choose(config: Config, generation: int | str, task: Task | None = None) -> tuple[History | None, int]:
    """The run's history, and the number that `last`, `best` or a number means in it."""
    run = RunDirectory(config.run_dir) if config.run_dir else None
    if run and run.saved_settings() is None and not run.history:
        raise EsoptError(f"run_dir: there is no run in {run.path}.")
    last = len(run.history) if run else 0
    if generation == "best" and run:
        return run.history, _best(run, config, task)
    number = str(last if generation == "last" else generation)
    if not (number.isdecimal() and int(number) <= last):
        allowed = f"last, best or a number from 0 to {last}" if run else "left out when there is no run_dir"
        raise EsoptError(f"generation must be {allowed}, not {generation}.")
    if run and int(number) not in (kept := run.history.restorable()):
        raise EsoptError(f"{run.path} kept the weights of generations {', '.join(map(str, kept))}, not of {number}.")
    return run.history if run else None, int(number)


def _best(run: RunDirectory, given: Config, task: Task | None) -> int:
    """By validation reward under the run's own settings, the later of equals. Scores are kept in validation.csv."""
    config = configure(f"run_dir={run.path}")
    for key in ("model", "batch", "engine", "workers", "cluster", "vllm"):  # where and how it runs
        setattr(config, key, getattr(given, key))
    task = task or _task_of(config)
    board, last = Scoreboard(run, config, task, "validation"), len(run.history)
    if missing := board.missing(last, last):
        log.info(f"Scoring {len(missing)} generations on validation problems, to find the best.")
        with (
            run.locked(),
            playing(config, 0, task=task) as (rollout, policy),
            episode_bar(rollout, len(missing) * len(board.problems)),
        ):
            run.check_task(check_task(rollout.task, rollout.environments).fingerprints)  # else scores would not compare
            for generation in missing:
                policy.advance(generation)
                board.add(score(rollout, policy, config, "validation")[0])
    candidates = board.scores.keys() & run.history.restorable()
    return max(candidates, key=lambda generation: (board.scores[generation].reward, generation))
