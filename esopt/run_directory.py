"""A run's files, and the rules for coming back to them. docs/runs.md describes the format."""

import csv
import math
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from esopt.config import Config, PromptsConfig
from esopt.errors import EsoptError
from esopt.files import exclusive, write_rows, write_whole
from esopt.history import FORMAT, History, check_format
from esopt.seeds import digest

# Settings that may change on resuming. Models, data and code are compared by content, so they may move.
FREE_SETTINGS = (
    "run_dir engine workers cluster vllm eval batch log es.generations model.name model.revision model.device "
    "task.eval_args task.train task.eval task.validation task.processes task.timeout task.slow "
    "rl.generations rl.micro_batch_tokens rl.gradient_checkpointing rl.keep"
)


def default_path(config: Config) -> str:
    settings = config.in_use()
    # Not in the names that earlier runs have, which the same command must find.
    del settings["batch"]["kernels"], settings["cluster"], settings["vllm"]
    if settings["task"].get("held_out", 0) is None:
        del settings["task"]["held_out"]
    return f"runs/{config.task.name}-{digest(settings)}"


class RunDirectory:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self._read_history()

    def _read_history(self) -> None:
        """The tables are written after the history, so a row beyond it shows that a part of it was lost."""
        reached = [0]
        for name in ("train.csv", "eval.csv", "validation.csv") if self.saved_settings() else ():
            with suppress(KeyError, TypeError, ValueError, csv.Error):  # a damaged table is repaired later
                reached += [int(row["generation"]) for row in self.read_table(name)]
        self.history = history = History(self.path / "history.jsonl")
        if max(reached) > len(history) + history.is_torn:
            raise EsoptError(
                f"{history.path} has {len(history)} generations, but the run's CSV files show {max(reached)}. "
                f"Restore the history from a backup. To go on from generation {len(history)}, delete those CSV files."
            )
        began, saved = history.origin.settings if history.origin else {}, self.saved_settings()
        if saved and (changes := _changes(began, training_settings(saved), only_known=True)):
            raise EsoptError(f"{self.path / 'config.yaml'} was edited after training began: {changes}. Undo that.")

    def settled(self, config: Config) -> Config:
        """With the run's own value wherever a setting leaves the choice open."""
        if not (isinstance(task := config.task, PromptsConfig) and task.held_out is None):
            return config
        share = (self.saved_settings() or {}).get("task", {}).get("held_out")
        return replace(config, task=replace(task, held_out=task.held_out_share if share is None else share))

    @contextmanager
    def locked(self) -> Iterator[None]:
        is_new = not self.path.exists()
        if not is_new and self.saved_settings() is None:
            ours = self.path.is_dir() and all(file.name.startswith(".") for file in self.path.iterdir())
            if not ours:
                raise EsoptError(f"{self.path} holds other files and no config.yaml. Choose another run_dir.")
        with exclusive(self.path):
            self._read_history()
            try:
                yield
            finally:
                if is_new and [file.name for file in self.path.iterdir()] == [".lock"]:  # the run never began
                    shutil.rmtree(self.path)

    def saved_settings(self) -> dict[str, Any] | None:
        return saved_settings(self.path)

    def save_settings(self, config: Config) -> None:
        text = yaml.safe_dump({"format": FORMAT} | config.in_use(), sort_keys=False, allow_unicode=True)
        self.write("config.yaml", text.encode())

    def check_settings(self, config: Config) -> None:
        """Refuse to go on with other training settings than the run began with."""
        if (saved := self.saved_settings()) is None:
            return
        if changes := _changes(training_settings(saved), training_settings(config.in_use())):
            self._refuse(changes)
        done, wanted, origin = len(self.history), config.schedule.generations, self.history.origin
        if wanted < done:
            self._refuse(f"it has {done} generations already, more than {config.sections[0]}.generations={wanted}")
        decaying = origin and done < origin.decay_generations and config.es.sigma_end != config.es.sigma
        if config.method == "es" and origin and decaying and wanted != origin.decay_generations:
            self._refuse(f"its sigma decays over es.generations={origin.decay_generations}; finish those, then extend")

    def check_task(self, fingerprint: dict[str, Any]) -> None:
        if origin := self.history.origin:
            code = "environment or reward code"
            for part, name in (("data", "training data"), ("code", code), ("sources", code)):
                if origin.task.get(part, fingerprint[part]) != fingerprint[part]:
                    self._refuse(f"its {name} has changed")
            pairs = zip(origin.task["problems"], fingerprint["problems"], strict=False)
            if any(was and now and was != now for was, now in pairs):
                self._refuse("the same seeds now give other training problems")

    def check_hook(self, fingerprint: str | None, generations: int) -> None:
        """A run may gain a hook, and may lose one that has never changed the skill."""
        if (origin := self.history.origin) and origin.hook not in (None, fingerprint):
            if fingerprint:
                self._refuse("its hook's code has changed")
            if len(self.history) < generations and any(record.skill is not None for record in self.history.records):
                self._refuse("its skill comes from a hook, and that hook is not given now")

    def _refuse(self, reason: str) -> None:
        raise EsoptError(f"Cannot resume {self.path}: {reason}. For a new run, choose another run_dir.")

    def read_table(self, name: str) -> list[dict[str, str]]:
        if not (self.path / name).exists():
            return []
        with (self.path / name).open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    def write_table(self, name: str, rows: Sequence[dict[str, Any]]) -> None:
        write_rows(self.path / name, rows)

    def write(self, name: str, content: bytes) -> None:
        write_whole(self.path / name, content)


def saved_settings(run_dir: Path) -> dict[str, Any] | None:
    path = run_dir / "config.yaml"
    if not path.is_file():
        return None
    try:
        settings = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise EsoptError(f"{path} is damaged: {error}") from error
    if not (isinstance(settings, dict) and "format" in settings):
        raise EsoptError(f"{path} was not written by esopt. Choose another run_dir.")
    check_format(version := settings.pop("format"), path)
    if version == 1 and settings.get("task", {}).get("name") == "prompts":
        settings["task"]["held_out"] = 0.0  # it trains on every row
    return settings


def _changes(was: dict[str, Any], now: dict[str, Any], only_known: bool = False) -> str:
    def same(old: Any, new: Any) -> bool:  # a sigma of format 1 has been through its schedule
        return old == new or (
            isinstance(old, float) and isinstance(new, float) and math.isclose(old, new, rel_tol=1e-14)
        )

    changed = [key for key in (was if only_known else was | now) if not same(was.get(key), now.get(key))]
    changed = [key for key in changed if key in ("method", "task.name")] or changed  # these explain the rest
    return "; ".join(f"{key} was {was.get(key)!r} and is now {now.get(key)!r}" for key in changed)


def training_settings(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if key in ("task.env", "task.reward", "hook") and value:
            flat[key] = value.rpartition(":")[2]  # the file may move, but not give way to another class or function
        elif key not in FREE_SETTINGS.split():
            flat |= training_settings(value, f"{key}.") if isinstance(value, dict) else {key: value}
    return flat
