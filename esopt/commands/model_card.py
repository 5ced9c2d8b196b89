"""The README.md of an export: its base model, its scores and the settings that trained it."""

import logging
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from esopt.config import Config
from esopt.config.stored import saved_settings, shareable
from esopt.engines.model_files import SKILL
from esopt.errors import EsoptError
from esopt.io import read_rows, read_text
from esopt.runs.history import History
from esopt.training.evaluation import parse_score

log = logging.getLogger(__name__)

INHERITED = ("license", "license_name", "license_link", "language")  # from the metadata of the base's card


def write_card(
    folder: Path, config: Config, history: History, generation: int, adapter: bool, notes: list[str]
) -> None:
    """`folder` holds the rest of the export, with any card of the base's."""
    card, run_dir = folder / "README.md", history.path.parent
    base = history.origin.model if history.origin else {"revision": None}
    metadata = _inherited(card) | {"library_name": "peft" if adapter else "transformers"}
    metadata |= {"pipeline_tag": "text-generation", "tags": ["esopt"]}
    source = "the local model that `model.name` names below"
    if base["revision"]:  # it came from the hub, where names have no special characters
        metadata["base_model"] = base["name"]
        source = f"[{base['name']}](https://huggingface.co/{base['name']}), at revision `{base['revision']}`"
    what = "a LoRA adapter that holds " * adapter + f"generation {generation} of a run of {len(history)}"
    sentences = [f"This is {what}, trained with esopt. The base model is {source}.", *notes]
    if (folder / SKILL).exists():
        sentences.append(f"It is meant to be used with the text of `{SKILL}` in its system message.")
    if card.exists():
        sentences.append(f"The base model's own card is `{_set_aside(card).name}`.")
    settings = _as_yaml(shareable(saved_settings(run_dir) or config.in_use()))
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", settings))])  # which no setting can close
    card.write_text(
        f"---\n{_as_yaml(metadata)}---\n\n# Model card\n\n{' '.join(sentences)}\n\n"
        f"## Scores\n\n{_scores(run_dir, generation)}\n\n## Settings\n\n{fence}yaml\n{settings}{fence}\n",
        encoding="utf-8",
    )


def _inherited(card: Path) -> dict[str, Any]:
    with suppress(OSError, EsoptError, yaml.YAMLError):  # the base need not have a card, nor one with metadata
        header = re.match(r"\s*---[ \t]*\n(.*?)\n---", read_text(card), re.DOTALL)
        if header and isinstance(metadata := yaml.safe_load(header[1]), dict):
            return {key: metadata[key] for key in INHERITED if key in metadata}
    return {}


def _set_aside(card: Path) -> Path:
    """The base may be an export too, with its own base's card."""
    if (target := card.with_name(f"base_{card.name}")).exists():
        _set_aside(target)
    return card.rename(target)


def _scores(run_dir: Path, generation: int) -> str:
    lines, scored = [], set()
    for split in ("eval", "validation"):
        try:
            scores = [parse_score(row) for row in read_rows(run_dir / f"{split}.csv")]
        except (KeyError, TypeError, ValueError, EsoptError):
            log.warning(f"{run_dir / split}.csv is damaged, so the model card leaves out its scores.")
            continue
        for score in scores:
            if score.generation in (0, generation):
                who = "This model" if score.generation else "The base model"
                success = "" if score.success is None else f"{score.success:.1%}"
                lost = f", and {score.dropped_episodes} lost" if score.dropped_episodes else ""
                lines.append(f"| {split} | {who} | {score.reward:.4g} | {success} | {score.episodes}{lost} |")
                scored.add(score.generation)
    header = ["| Held-out split | Model | Mean reward | Success | Episodes |", "|---|---|---|---|---|"]
    unscored = [] if generation in scored else ["", "The run did not evaluate this generation."]
    return "\n".join([*header, *lines, *unscored])


def _as_yaml(data: dict[str, Any]) -> str:
    return yaml.safe_dump(data, sort_keys=False, allow_unicode=True, width=120)
