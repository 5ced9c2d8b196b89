"""Writes a generation as an ordinary model folder, or as an adapter."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError

from esopt.commands.model_card import write_card
from esopt.config import Config
from esopt.engines.model_files import SKILL, download_side_files
from esopt.errors import EsoptError
from esopt.io import exclusive
from esopt.runs.history import Record
from esopt.runs.policy import Policy, base_model
from esopt.seeds import digest
from esopt.training.evaluation import as_config, choose, chosen_skill

log = logging.getLogger(__name__)

RUN_FOLDERS = ("weights", "state", "episodes", "tensorboard", "wandb")  # training writes and deletes in these


def export(
    run: Config | str | Path,
    out: str | Path,
    generation: int | str = "last",
    skill: str | None = None,
    adapter: bool = False,
) -> Path:
    """The base model's folder with the trained weights, which loads in the run's dtype. Or else a PEFT adapter."""
    config, out = as_config(run), Path(out).expanduser()
    # Finding the best generation replays the history, so it waits until all else has been checked.
    history, _ = choose(config, 0 if generation == "best" else generation)
    if history is None:
        raise EsoptError("export needs run_dir=DIR.")
    if not isinstance(adapter, bool):
        raise EsoptError(f"adapter must be true or false, not {adapter}.")
    if adapter and not history.focus:
        raise EsoptError(
            "Only a run with es.focus can be exported as an adapter. For the whole model, leave out adapter."
        )
    with _drafted(out, history.path.parent) as draft:
        from esopt.engines.adapter_writer import write_adapter
        from esopt.engines.checkpoint import Checkpoint
        from esopt.engines.model_writer import most_bytes, write_model

        checkpoint = Checkpoint(base_model(config, history))
        if adapter and checkpoint.adapter:
            raise EsoptError(f"{checkpoint.name} is itself an adapter. For the whole model, leave out adapter.")
        if checkpoint.weights_revision and not adapter:
            download_side_files(checkpoint.weights_name, checkpoint.weights_revision)
        if not adapter and (size := most_bytes(checkpoint)) > (free := shutil.disk_usage(draft).free):
            raise EsoptError(f"Cannot write {out}: it needs {size / 1e6:,.1f} MB, and {free / 1e6:,.1f} MB are free.")
        _, number = choose(config, generation)
        policy = Policy(replace(config, engine="transformers", workers=1), history)  # which checks the base model
        policy.fixed_skill = chosen_skill(config, skill)
        policy.advance(number)
        with _writing(out):
            if adapter and history.focus:
                updates = [record.update for record in history.records[:number] if isinstance(record, Record)]
                write_adapter(checkpoint, policy.model, history.focus, updates, draft)
            else:
                write_model(checkpoint, policy.model, draft)
            if policy.skill:
                (draft / SKILL).write_text(policy.skill, encoding="utf-8")
            notes = ["It was chosen for its reward on the validation split."] * (generation == "best")
            notes += ["The scores were measured with another skill."] * (policy.fixed_skill is not None)
            write_card(draft, config, history, number, adapter, notes)
    why = ", the best on validation problems" if generation == "best" else ""
    log.info(f"Exported generation {number} of {len(history)}{why}.")
    return out


@contextmanager
def _drafted(out: Path, run_dir: Path) -> Iterator[Path]:
    """An empty folder whose content goes to `out` if all goes well, so that `out` is never half a model."""
    target = Path(os.path.realpath(out))
    if any(target.is_relative_to(run_dir.resolve() / name) for name in RUN_FOLDERS):
        raise EsoptError(f"{out} is where the run keeps its own files. Choose another folder for out.")
    with ExitStack() as stack:
        with _writing(out):
            nearest = next(path for path in (target, *target.parents) if path.is_symlink() or path.exists())
            # It is on the disk of `out`. The name is the same each time, so what a kill has left is cleared.
            scratch = nearest / f".export-{digest(str(target))}"
            _check_unused(out, target, scratch)
            stack.enter_context(exclusive(scratch))
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
            draft = scratch / "model"
            shutil.rmtree(draft, ignore_errors=True)
            (draft / target.relative_to(nearest)).mkdir(parents=True)  # also shows that the names are possible
        yield draft / target.relative_to(nearest)
        with _writing(out):
            _check_unused(out, target, scratch)
            if nearest == target:  # not replaced, since it may be a mount point or a shell's working directory
                for path in sorted(draft.iterdir(), key=lambda path: path.name == "config.json"):
                    path.rename(target / path.name)  # nothing loads the folder until config.json is there
            else:
                target.parent.mkdir(parents=True, exist_ok=True)
                (draft / target.relative_to(nearest)).rename(target)


def _check_unused(out: Path, target: Path, scratch: Path) -> None:
    if os.path.lexists(target) and not (target.is_dir() and set(target.iterdir()) <= {scratch}):
        raise EsoptError(f"{out} exists already. Choose a new or empty folder for out.")


@contextmanager
def _writing(out: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise EsoptError(f"Cannot write {out}: {error}") from error
