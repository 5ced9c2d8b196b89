"""A run's files, and the rules for coming back to them. docs/runs.md describes the format."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from esopt.config import Config, PromptsConfig
from esopt.config.stored import changes_between, flattened, saved_settings, training_settings
from esopt.errors import EsoptError
from esopt.io import FORMAT, exclusive, read_rows, write_rows, write_whole
from esopt.runs.history import History
from esopt.runs.origin import Origin


class RunDirectory:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self._read_history()

    def _read_history(self) -> None:
        """The tables are written after the history, so a row beyond it shows that a part of it was lost."""
        reached = [0]
        for name in ("train.csv", "eval.csv", "validation.csv") if self.saved_settings() else ():
            with suppress(KeyError, TypeError, ValueError, EsoptError):  # a damaged table is repaired later
                reached += [int(row["generation"]) for row in read_rows(self.path / name)]
        self.history = history = History(self.path / "history.jsonl")
        if max(reached) > len(history) + history.is_torn:
            raise EsoptError(
                f"{history.path} has {len(history)} generations, but the run's CSV files show {max(reached)}. "
                f"Restore the history from a backup. To go on from generation {len(history)}, delete those CSV files."
            )
        began, saved = history.origin.settings if history.origin else {}, self.saved_settings()
        stored = dict(flattened(saved or {}))
        if saved and (changes := changes_between(began, {key: stored.get(key) for key in began})):
            raise EsoptError(f"{self.path / 'config.yaml'} was edited after training began: {changes}. Undo that.")

    def settled(self, config: Config) -> Config:
        """With the run's own value wherever a setting leaves the choice open."""
        saved = self.saved_settings() or {}
        if config.es.parameters == "auto" and "parameters" in saved.get("es", {}):
            config = replace(config, es=replace(config.es, parameters=saved["es"]["parameters"]))
        if isinstance(task := config.task, PromptsConfig) and task.held_out is None:
            share = saved.get("task", {}).get("held_out")
            config = replace(config, task=replace(task, held_out=task.held_out_share if share is None else share))
        return config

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
        if changes := changes_between(training_settings(config, saved), training_settings(config)):
            self._refuse(changes)
        done, wanted, origin = len(self.history), config.schedule.generations, self.history.origin
        if wanted < done:
            self._refuse(f"it has {done} generations already, more than {config.sections[0]}.generations={wanted}")
        decaying = origin and done < origin.decay_generations and config.es.decays
        if config.method == "es" and origin and decaying and wanted != origin.decay_generations:
            self._refuse(f"its schedule spans es.generations={origin.decay_generations}; finish those, then extend")

    def check_task(self, fingerprints: dict[str, Any]) -> None:
        if self.history.origin and (change := self.history.origin.task_change(fingerprints)):
            self._refuse(change)

    def check_code(self, now: Origin, generations: int) -> None:
        """A run may gain a hook, and may lose one that has never changed the skill."""
        was = self.history.origin or now
        if was.method != now.method:
            self._refuse("the code of its shaping, strategy or trainer has changed")
        if was.hook not in (None, now.hook):
            if now.hook:
                self._refuse("its hook's code has changed")
            if len(self.history) < generations and any(record.skill is not None for record in self.history.records):
                self._refuse("its skill comes from a hook, and that hook is not given now")

    def _refuse(self, reason: str) -> None:
        raise EsoptError(f"Cannot resume {self.path}: {reason}. For a new run, choose another run_dir.")

    def write_table(self, name: str, rows: Sequence[dict[str, Any]]) -> None:
        write_rows(self.path / name, rows)

    def write(self, name: str, content: bytes) -> None:
        write_whole(self.path / name, content)
