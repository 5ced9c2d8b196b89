"""What gradient methods have in common: their updates cannot be replayed, so each generation is stored."""

import logging
import shutil
from abc import abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any

from esopt import Config, EsoptError, Generation, Snapshot, Trainer, free_memory, save_tensors

from .settings import GradientSettings

log = logging.getLogger(__name__)

NO_STATE = "not-kept"  # a file in place of the state


class GradientTrainer(Trainer):
    """A subclass gives `play`, `learn`, `save_state` and `load_state`. It trains `policy.model` in place."""

    config: GradientSettings
    if_tied = "Raise rl.temperature or rl.group."

    @classmethod
    def own_code(cls, config: Config) -> list[Any]:
        return [] if cls.__module__.startswith(f"{__package__}.") else [cls]

    def __post_init__(self) -> None:
        super().__post_init__()
        folder = self._state_folder(done := len(self.history))
        if 0 < done < self.config.rl.generations and (folder / NO_STATE).exists():
            raise EsoptError(
                f"Cannot extend {self.board.run.path}: it ended with rl.keep_optimizer=false, as the runs of a sweep "
                "do by default. Train a longer run in another run_dir."
            )

    @abstractmethod
    def learn(self, generation: Generation) -> dict[str, Any]:
        """Update the weights, and return any further columns of train.csv."""

    @abstractmethod
    def save_state(self, folder: Path) -> None:
        """Write what resuming needs besides the policy's weights."""

    @abstractmethod
    def load_state(self, folder: Path) -> None: ...

    def check_room(self, memory: int, state: int) -> None:
        """Refuse a run that cannot fit. In bytes: what it adds to the model on the device, and one saved state."""
        model, last = self.policy.model, self.config.rl.generations
        if memory > (free := free_memory(model.device)):
            raise EsoptError(
                f"method={self.config.method} needs {memory / 1e9:.1f} GB besides the model and its activations, and "
                f"the {model.device.type} has {free / 1e9:.1f} GB free. Use more GPUs or a smaller model."
            )
        weights, free = self.engine.parameter_count * model.dtype.itemsize, shutil.disk_usage(self.board.run.path).free
        needed = (state + weights) * (1 if self.history else 2)  # a generation is written before the last one goes
        if needed > free and len(self.history) < last:
            raise EsoptError(f"The run needs {needed / 1e9:.3g} GB more on disk, and {free / 1e9:.3g} GB are free.")
        needed += weights * sum(len(self.history) < generation < last for generation in self.board.missing(last, last))
        if needed > free and self.config.rl.keep == "evaluated":
            log.warning("The disk will fill up before the run ends. Consider rl.keep=last, or a larger eval.every.")

    def ask(self) -> list[None]:
        return [None] * self.config.rl.group

    def tell(self, generation: Generation, skill: str | None) -> Snapshot:
        line = Snapshot(generation.number, generation.rewards, skill=skill, stats=self.learn(generation))
        self.policy.apply(line)
        return line

    def record(self, line: Any) -> None:
        """Files, then the history line that makes them count, and only then is the generation before let go."""
        folder = self._state_folder(line.generation)
        shutil.rmtree(folder, ignore_errors=True)  # what a kill left
        folder.mkdir(parents=True)
        if self.config.rl.keep_optimizer or line.generation < self.config.rl.generations:
            self.save_state(folder)
        else:
            (folder / NO_STATE).touch()
        self._save_weights(folder / "weights.part", self.history.weights_path(line.generation))
        super().record(replace(line, fingerprint=self.engine.fingerprint()))
        self._prune()

    def resume(self) -> None:
        super().resume()
        if 0 < len(self.history) < self.config.rl.generations:
            self.load_state(self._state_folder(len(self.history)))
        self._prune()

    def _save_weights(self, draft: Path, path: Path) -> None:
        """The draft is in the state's folder, so that what a kill leaves of it is removed with that."""
        save_tensors(dict(self.policy.model.named_parameters()), draft)
        path.parent.mkdir(exist_ok=True)
        draft.replace(path)

    def _state_folder(self, generation: int) -> Path:
        return self.board.run.path / "state" / f"{generation:04}"

    def _prune(self) -> None:
        """Decides once about each generation's weights, so later settings never delete what was kept."""
        for generation in range(1, len(self.history)):
            if (folder := self._state_folder(generation)).exists():
                if not (self.config.rl.keep == "evaluated" and generation in self.board.scores):
                    self.history.weights_path(generation).unlink(missing_ok=True)
                shutil.rmtree(folder)
