"""From the user's data to checked examples, in a training, a validation and an evaluation split."""

import json
import logging
import re
from typing import Any, NamedTuple

from esopt.config import HELD_OUT_SHARE, PromptsConfig
from esopt.errors import EsoptError
from esopt.seeds import derive_seed
from esopt.tasks.environments.protocol import Observation
from esopt.tasks.hub_data import is_data_set, open_data_set, read_split
from esopt.tasks.records import Splits, decoded_chat, is_missing, named_columns, read_file, read_prompt, unique_keys
from esopt.text.messages import Message, plain_messages

log = logging.getLogger(__name__)

MOST_HELD_OUT = 256
PROMPT_COLUMNS = ("prompt", "messages")  # the first that a row has
USUAL_SPLITS = {"train": "train", "eval": "test", "validation": "validation"}  # ours, and a data set's name for each


class Example(NamedTuple):
    place: str  # in its file or data set
    row: dict[str, Any]  # for the reward function
    prompt: Observation  # for the model
    tools: list[Any] | None
    columns: tuple[str, ...]  # that this row, or any other from the same source, has

    @property
    def reference(self) -> Any:
        """The content of the assistant message that ends the row's chat, which the model does not see."""
        whole = self.row["prompt"]
        ends_in_answer = isinstance(whole, list) and len(whole) > len(self.prompt)
        return whole[-1].get("content") if ends_in_answer else None


def read_splits(config: PromptsConfig) -> Splits:
    """What the user does not give is held out from the training rows."""
    splits = _given_splits(config)
    if "eval" not in splits:  # first, so that these rows do not depend on the settings for validation
        splits["train"], splits["eval"] = _hold_out(splits["train"], HELD_OUT_SHARE)
        if not splits["eval"]:
            raise EsoptError(f"{config.train} has only one prompt, so none can be held out. Give task.eval.")
        log.info(f"There is no evaluation data, so {len(splits['eval'])} rows of {config.train} are held out for it.")
    has_validation_split = "validation" in splits and not config.validation
    splits["train"], held_out = _hold_out(splits["train"], 0 if has_validation_split else config.held_out_share)
    if held_out and "validation" in splits:
        # A run that held rows out may be given a validation file later. It must go on training on the same rows.
        log.info(f"Validation uses {config.validation}, so the rows of task.held_out are not used at all.")
    elif held_out:
        splits["validation"] = held_out
        log.info(
            f"{len(held_out)} rows of {config.train} are held out for validation, and {len(splits['train'])} train."
        )
    return splits


def as_chat(prompt: Observation) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def wording(prompt: Observation) -> str:
    """Equal for prompts that reach the model alike."""
    return json.dumps(plain_messages(as_chat(prompt)), sort_keys=True)


def _given_splits(config: PromptsConfig) -> Splits:
    columns = (config.prompt_column,) if config.prompt_column else PROMPT_COLUMNS
    names: dict[str, Any] = {ours: getattr(config, ours) or config.train for ours in USUAL_SPLITS}
    data_sets = [name for name in dict.fromkeys(names.values()) if is_data_set(name)]
    opened = {name: open_data_set(name, config.data_config if name == data_sets[0] else None) for name in data_sets}
    found, taken = Splits(), set()
    for ours, name in names.items():
        split, is_named = getattr(config, f"{ours}_split"), bool(getattr(config, ours))
        if name in opened:
            # Unless the user asks for it, no split serves two purposes.
            free = [own for own in opened[name] if (name, own) not in taken]
            split = split or (free[0] if is_named and len(opened[name]) == len(free) == 1 else None)
            if not (split := split or (USUAL_SPLITS[ours] if USUAL_SPLITS[ours] in free else None)):
                if is_named:
                    raise EsoptError(f"Choose a split of {name} with task.{ours}_split: {', '.join(opened[name])}.")
                continue
            taken |= {(name, own) for own in re.findall(r"[\w.]+", split)}
            found[ours] = _examples(read_split(name, opened[name], split), columns, fills_in_nulls=True)
            log.info(f"task.{ours} is the split {split} of {name}, with {len(found[ours]):,} rows.")
        elif split:
            raise EsoptError(f"task.{ours}_split chooses a split of a data set, but {name} is a single file.")
        elif is_named:
            found[ours] = _examples(read_file(name, columns), columns, name.lower().endswith(".parquet"))
    return found


def _examples(rows: dict[str, Any], prompt_columns: tuple[str, ...], fills_in_nulls: bool) -> list[Example]:
    """Arrow and Parquet give every object the keys of all its column's objects, with null where it had none."""
    chosen = {
        place: named_columns(row, prompt_columns, place, "Name the prompt's column with task.prompt_column.")[0]
        for place, row in rows.items()
    }
    examples, columns = [], tuple({key: None for row in rows.values() for key in row})
    for place, row in rows.items():
        try:
            whole = decoded_chat(given := row[chosen[place]])
            if chosen[place] == "messages" and not isinstance(whole, list):  # as text, it would show the answer
                raise EsoptError(f"'messages' must be a list of chat messages, not {whole!r:.80}.")
            prompt = read_prompt(whole)
            tools = _tools(_without_nulls(row.get("tools")) if fills_in_nulls else row.get("tools"))
            if fills_in_nulls and isinstance(given, list) and isinstance(prompt, list):
                cleaned = [message | _without_nulls(message) for message in prompt]
                # Most nulls never reach a template. Those stay, since stored runs know their prompts by a hash.
                prompt = prompt if cleaned == prompt or wording(cleaned) == wording(prompt) else cleaned
            json.dumps([prompt, tools], allow_nan=False)
        except EsoptError as error:
            raise EsoptError(f"{place}: {error}") from error
        except (TypeError, ValueError) as error:
            raise EsoptError(f"{place}: the prompt and the tools must be plain JSON data ({error}).") from error
        examples.append(Example(place, row | {chosen[place]: whole, "prompt": whole}, prompt, tools, columns))
    return examples


def _hold_out(examples: list[Example], share: float) -> tuple[list[Example], list[Example]]:
    """The rows that stay, and those held out. The choice depends on the prompts alone: not on a seed or a format."""
    groups: dict[str, list[int]] = {}
    for index, example in enumerate(examples if share else ()):
        groups.setdefault(wording(example.prompt), []).append(index)
    if len(groups) <= 1:
        return examples, []
    wanted = min(max(round(share * len(examples)), 1), MOST_HELD_OUT)
    shuffled = [groups[text] for text in sorted(groups, key=lambda text: derive_seed("held out", text))]
    held: set[int] = set()
    for group in shuffled:
        if len(held) + len(group) <= wanted:
            held.update(group)
    if not held:  # every prompt is repeated more often than that
        held = set(min(shuffled, key=lambda group: len(group)))
    train = [example for index, example in enumerate(examples) if index not in held]
    return train, [examples[index] for index in sorted(held)][:MOST_HELD_OUT]


def _tools(value: Any) -> list[Any] | None:
    if isinstance(value, str) and value.lstrip().startswith(("[", "null")):
        value = json.loads(value, object_pairs_hook=unique_keys)
    if is_missing(value):
        return None
    if not (isinstance(value, list) and all(isinstance(tool, dict) for tool in value)):
        raise EsoptError(f"'tools' must be a list of tool schemas, not {value!r:.80}. Rename a column that is not.")
    return value


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
