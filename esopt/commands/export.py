"""Writes a generation as an ordinary model folder."""

import tempfile
from pathlib import Path

from esopt.config import Config
from esopt.errors import EsoptError
from esopt.evaluation import as_config, choose
from esopt.loading import Policy, base_model


def export(run: Config | str | Path, out: str | Path, generation: int | str = "last") -> Path:
    """The base's own architecture, tokenizer and template, with the trained weights in the run's dtype."""
    config, out = as_config(run), Path(out).expanduser()
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise EsoptError(f"{out} exists already. Choose a new or empty folder for out.")
    history, number = choose(config, generation)
    if history is None:
        raise EsoptError("export needs run_dir=DIR.")
    from safetensors import SafetensorError

    from esopt.checkpoint import Checkpoint

    checkpoint = Checkpoint(base_model(config, history))
    engine = checkpoint.engine(config.batch, history.path.parent)
    policy = Policy(config, history, engine)
    policy.advance(number)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".export-") as scratch:
        draft = Path(scratch, "model")  # so that `out` is never half a model
        draft.mkdir()
        try:
            checkpoint.save(engine.model, draft)
        except SafetensorError as error:
            raise EsoptError(f"Cannot write {out}: {error}") from error
        if policy.skill:
            (draft / "skill.md").write_text(policy.skill, encoding="utf-8")
        draft.replace(out)
    return out
