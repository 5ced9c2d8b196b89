"""Checks the task and the run directory, and only then loads the model and does what is left of the run."""

import logging
from abc import abstractmethod
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from esopt.config import Config
from esopt.config.stored import default_path, training_settings
from esopt.engines import Engine
from esopt.errors import EsoptError
from esopt.rollout import Rollout, check_template
from esopt.runs.directory import RunDirectory
from esopt.runs.origin import Origin
from esopt.runs.policy import Policy, base_model, fitted_to, is_untouched
from esopt.tasks import Task, make_task
from esopt.tasks.check import check_task
from esopt.training.dashboards import check_installed
from esopt.training.evaluation import Evaluations
from esopt.training.hooks import Hook
from esopt.training.reporting import Reporter, Summary
from esopt.usercode.fingerprints import code_fingerprint
from esopt.usercode.importing import load_named

log = logging.getLogger(__name__)


@dataclass
class OpenRun:
    """What a trainer works with."""

    config: Config
    origin: Origin
    policy: Policy
    rollout: Rollout
    evaluations: Evaluations
    reporter: Reporter
    hook: Hook | None

    @abstractmethod
    def run_to_end(self) -> None: ...


def run_with(
    trainer_class: type[OpenRun],
    config: Config,
    hook: Hook | None,
    engine: Engine | None,
    task: Task | None,
    own_code: list[Any],
) -> Summary:
    hook = hook or (load_named(config.hook, "hook") if config.hook else None)
    run, last = RunDirectory(config.run_dir or default_path(config)), config.schedule.generations
    unnamed = {"object": type(task).__name__} if task and task.config != config.task else {}
    config = run.settled(config)
    check_installed(config.log.dashboards)
    task = task or make_task(config.task)
    with task.environments() as environments, ExitStack() as stack:
        checked = check_task(task, environments)
        code = (code_fingerprint(hook) if hook else None, code_fingerprint(*own_code) if own_code else None)
        origin = Origin({}, checked.fingerprints | unnamed, last, training_settings(config), *code)
        stack.enter_context(run.locked())
        run.check_settings(config)
        run.check_task(origin.task)
        run.check_code(origin, last)
        evaluations = Evaluations(run, config, task)
        reporter = stack.enter_context(closing(Reporter(run, config, evaluations)))
        finished = len(run.history) == evaluations.last and not evaluations.missing(last)
        same_model = engine is None and (run.saved_settings() or {}).get("model") == asdict(config.model)
        if not (finished and same_model and is_untouched(config, run.history)):
            check = partial(check_template, task, checked.samples, config.skill, config.sampling.thinking)
            if engine is None and not finished and config.workers == 1:
                _refuse_if_too_large(replace(config, model=base_model(config, run.history)))
            policy = stack.enter_context(closing(Policy(config, run.history, engine, check)))
            config = fitted_to(policy.engine, config)
            origin = replace(origin, model=policy.base, settings=training_settings(config))
            origin = run.history.origin.completed_by(origin) if run.history.origin else origin
            rollout = policy.rollout(task, environments, config.sampling)
            trainer = trainer_class(config, origin, policy, rollout, evaluations, reporter, hook)
            run.save_settings(replace(config, run_dir=None))
            if not finished or engine:  # an engine that was given ends with the trained weights
                verb = "Resuming" if run.history else "Training"
                log.info(f"{verb} {config.model.name} on {config.task.name} in {run.path}")
                trainer.run_to_end()
        if finished:
            more = "a higher limit" if evaluations.early_stop else f"more {config.sections[0]}.generations"
            log.info(f"{run.path} is finished already. To extend it, give it as run_dir with {more}.")
        return reporter.finish()


def _refuse_if_too_large(config: Config) -> None:
    """Before any weights are downloaded. These modules import torch."""
    from esopt.engines.checkpoint import Checkpoint
    from esopt.planning.fit import refusal

    if reason := refusal(config, Checkpoint(config.model, with_weights=False)):
        raise EsoptError(reason)
