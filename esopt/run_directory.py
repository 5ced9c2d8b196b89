"""A run's files, and the rules for coming back to them. docs/runs.md describes the format."""

import csv
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from esopt.config import Config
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
    return f"runs/{config.task.name}-{digest(settings)}"


class RunDirectory:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.history = History(self.path / "history.jsonl")

    @contextmanager
    def locked(self) -> Iterator[None]:
        is_new = not self.path.exists()
        if not is_new and self.saved_settings() is None:
            ours = self.path.is_dir() and all(file.name.startswith(".") for file in self.path.iterdir())
            if not ours:
                raise EsoptError(f"{self.path} holds other files and no config.yaml. Choose another run_dir.")
        with exclusive(self.path):
            self.history = History(self.history.path)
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
        was, now = _training_settings(saved), _training_settings(config.in_use())
        changed = [key for key in was | now if was.get(key) != now.get(key)]
        changed = [key for key in changed if key in ("method", "task.name")] or changed  # these explain the rest
        if changed:
            self._refuse("; ".join(f"{key} was {was.get(key)!r} and is now {now.get(key)!r}" for key in changed))
        done, wanted, origin = len(self.history), config.schedule.generations, self.history.origin
        if wanted < done:
            self._refuse(f"it has {done} generations already, more than {config.sections[0]}.generations={wanted}")
        decaying = origin and done < origin.decay_generations and config.es.sigma_end != config.es.sigma
        if config.method == "es" and origin and decaying and wanted != origin.decay_generations:
            self._refuse(f"its sigma decays over es.generations={origin.decay_generations}; finish those, then extend")

    def check_task(self, fingerprint: dict[str, Any]) -> None:
        if origin := self.history.origin:
            for part, name in (("data", "training data"), ("code", "environment or reward code")):
                if origin.task[part] != fingerprint[part]:
                    self._refuse(f"its {name} has changed")
            pairs = zip(origin.task["problems"], fingerprint["problems"], strict=False)
            if any(was and now and was != now for was, now in pairs):
                self._refuse("the same seeds now give other training problems")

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
    check_format(settings.pop("format"), path)
    return settings


def _training_settings(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if key in ("task.env", "task.reward", "hook") and value:
            flat[key] = value.rpartition(":")[2]  # the file may move, but not give way to another class or function
        elif key not in FREE_SETTINGS.split():
            flat |= _training_settings(value, f"{key}.") if isinstance(value, dict) else {key: value}
    return flat
