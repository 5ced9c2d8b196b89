"""WebArena and MiniWoB++, for `task=custom task.env=experiments.webarena.tasks:WebArena` and the presets."""

import json
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from browsergym.core.task import AbstractBrowserTask
from browsergym.miniwob import ALL_MINIWOB_TASKS
from playwright.sync_api import Page

import esopt
from esopt import EsoptError, Splits, unique_keys
from experiments.skills import Endpoint
from experiments.webarena import data
from experiments.webarena.agent import Rules, WebEpisode
from experiments.webarena.browser import Chromium, visit
from experiments.webarena.data import Record
from experiments.webarena.evaluators import Evaluation, requirements
from experiments.webarena.judge import Judge
from experiments.webarena.prompts import PROMPTS
from experiments.webarena.sites import SITES, Sites

MINIWOB = {task.subdomain: task for task in ALL_MINIWOB_TASKS}
MAX_FILE_BYTES = 10**8


class WebTask(esopt.UserCodeTask):
    code_key = "env"
    own_arguments: tuple[str, ...]

    def __init__(self, config: esopt.CustomConfig) -> None:
        super().__init__(config)
        shared = [field.name for field in fields(Rules)]
        if unknown := config.args.keys() - {*shared, *self.own_arguments}:
            raise EsoptError(
                f"There is no task.args.{min(unknown)}. Known: {', '.join([*shared, *self.own_arguments])}."
            )
        self.rules = rules = Rules(**{key: value for key, value in config.args.items() if key in shared})
        if rules.prompt not in list(PROMPTS):
            raise EsoptError(f"task.args.prompt must be {' or '.join(PROMPTS)}.")
        if not _is_count(rules.actions):
            raise EsoptError("task.args.actions must be a whole number above 0.")
        if not (isinstance(rules.pause, int | float) and 0 <= rules.pause < config.timeout / 2):
            raise EsoptError(f"task.args.pause must be seconds, under half of task.timeout={config.timeout:g}.")
        if not (isinstance(rules.seconds, int | float) and rules.seconds > 0):
            raise EsoptError("task.args.seconds must be a number above 0.")

    def site(self, problem: esopt.Problem) -> str:
        """The column under which the problem is reported."""
        raise NotImplementedError

    def restore(self) -> None:
        """Undo what episodes have changed."""

    def check_logins(self) -> None:
        """Refuse sites on which episodes cannot be logged in side by side."""


class MiniWoB(WebTask):
    """The seed picks one of `task.args.tasks`, in turn, and its instance."""

    own_arguments = ("tasks", "problems")

    def __init__(self, config: esopt.CustomConfig) -> None:
        super().__init__(config)
        self.names, self.problems = config.args.get("tasks", []), config.args.get("problems")
        if not (isinstance(self.names, list) and self.names and all(name in list(MINIWOB) for name in self.names)):
            raise EsoptError(
                f"task.args.tasks must be a list, as in [click-button,login-user], of {', '.join(MINIWOB)}."
            )
        if not (self.problems is None or _is_count(self.problems)):
            raise EsoptError("task.args.problems, the size of each split, must be a whole number above 0.")
        self.chromium = Chromium.find()

    def seeds(self, split: str) -> range:
        return super().seeds(split)[: self.problems]

    def data(self, split: str) -> Any:
        return self.problems and list(self.seeds(split))

    def site(self, problem: esopt.Problem) -> str:
        return self.names[problem.seed % len(self.names)]

    def factory(self, problem: esopt.Problem) -> Callable[[], WebEpisode]:
        return partial(WebEpisode, miniwob_task(self.site(problem)), self.chromium, self.rules)


def miniwob_task(name: str) -> Callable[..., AbstractBrowserTask]:
    pages = Path(str(distribution("miniwob").locate_file("miniwob/html/miniwob")))
    # The page's own clock would also count the wait for the model.
    return partial(MINIWOB[name], base_url=f"{pages.as_uri()}/", episode_max_time=2**31 - 1)


class WebArena(WebTask):
    """The paper's splits, or the files `task.train`, `task.validation` and `task.eval`, on the user's own sites."""

    own_arguments = ("judge",)

    def __init__(self, config: esopt.CustomConfig) -> None:
        super().__init__(config)
        if config.train and config.eval:
            chosen = {"train": config.train, "validation": config.validation, "eval": config.eval}
            self.tasks = Splits({split: read_tasks(Path(file)) for split, file in chosen.items() if file})
        elif config.train or config.eval or config.validation:
            raise EsoptError("Give both task.train and task.eval, or no file for the paper's splits.")
        else:
            self.tasks = Splits(data.splits())
        every = [task for tasks in self.tasks.values() for task in tasks]
        self.sites = Sites.configured(every)
        self.chromium = Chromium.find(self.sites.servers)
        self.sites.check()
        judged = any("fuzzy_match" in required for task in every for required in requirements(task))
        self.judge = _judge(config) if judged else None

    def seeds(self, split: str) -> range:
        return range(len(self.tasks[split]))

    def data(self, split: str) -> Any:
        return self.tasks[split]

    def identity(self, item: Any) -> str:
        return str([item["intent"], item["start_url"]])

    def site(self, problem: esopt.Problem) -> str:
        return self.tasks[problem.split][problem.seed]["sites"][0]

    def restore(self) -> None:
        self.sites.reset()

    def check_logins(self) -> None:
        if any(task.get("require_login", True) for tasks in self.tasks.values() for task in tasks):
            with self.chromium.briefly() as browser:
                self.sites.check_logins(browser)

    def factory(self, problem: esopt.Problem) -> Callable[[], WebEpisode]:
        task = self.sites.placed(self.tasks[problem.split][problem.seed])
        evaluation = Evaluation(task, self.sites, self.judge, self.rules.pause)
        return partial(WebEpisode, partial(ArenaTask, evaluation=evaluation), self.chromium, self.rules)


class ArenaTask(AbstractBrowserTask):
    """A WebArena task for BrowserGym. Unlike BrowserGym's own, it is scored once, when the agent has answered."""

    def __init__(self, seed: int, evaluation: Evaluation) -> None:
        super().__init__(seed)
        self.evaluation, self.timeout = evaluation, 30_000

    def setup(self, page: Page) -> tuple[str, dict[str, Any]]:
        task = self.evaluation.task
        for site in task["sites"] if task.get("require_login", True) else ():
            self.evaluation.sites.log_in(page, site)
        visit(page, task["start_url"].split(" |AND| ")[0])  # no action could reach the other tabs
        return task["intent"], {}

    def validate(self, page: Page, chat: list[dict[str, str]]) -> tuple[float, bool, str, dict[str, Any]]:
        return float(bool(chat) and self.evaluation.passed(page, chat[-1]["message"])), bool(chat), "", {}


def read_tasks(path: Path) -> list[Record]:
    """A JSON list of tasks in WebArena's format. One that could not be played or scored is refused now."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is over {MAX_FILE_BYTES // 10**6} MB")
        tasks = json.loads(path.read_bytes(), object_pairs_hook=unique_keys)
        if not (isinstance(tasks, list) and tasks):
            raise ValueError("it holds no list")
    except (OSError, ValueError, RecursionError) as error:
        raise EsoptError(f"Cannot read {path} as a JSON list of tasks: {error}") from error
    for number, task in enumerate(tasks, 1):
        try:
            if not (isinstance(task["sites"], list) and task["sites"] and set(task["sites"]) <= set(SITES)):
                raise ValueError(f"sites must list some of {', '.join(SITES)}")
            if not (task["intent"].strip() and task["start_url"].startswith(("__", "http"))):
                raise ValueError("it needs an intent, and a start_url such as __SHOPPING__/page")
            requirements(task)
        except (KeyError, TypeError, AttributeError, ValueError, SyntaxError) as error:
            reason = f"it has no {error}" if isinstance(error, KeyError) else error
            raise EsoptError(f"{path}, task {number} of {len(tasks)}: {reason}.") from error
    return tasks


def _judge(config: esopt.CustomConfig) -> Judge:
    given = config.args.get("judge")
    if not (isinstance(given, dict) and given.get("url") and given.keys() <= {"url", "model", "key_variable", "cache"}):
        raise EsoptError(
            "Some tasks need a judge. Give judge.url, judge.model and, if it takes a key, judge.key_variable. "
            "For `esopt train`, put task.args. before each."
        )
    named: dict[str, Any] = {"model": "", "cache": data.DATA.with_name("judge")} | given
    seconds = config.timeout / 3
    judge = Judge(Endpoint(**named, options={"temperature": 0}, retries=3, timeout=seconds / 2), seconds)
    judge.check()
    return judge


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0
