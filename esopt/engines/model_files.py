"""A model's folder: where it is, which of its files are weights, and whether they have changed.

Nothing here needs torch or transformers, so a command that has finished can check its model at once.
"""

import gc
import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from hashlib import sha256
from pathlib import Path
from typing import Any

from esopt.config import ModelConfig
from esopt.errors import EsoptError

log = logging.getLogger(__name__)

INDEX = "model.safetensors.index.json"
SKILL = "skill.md"  # in an export
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# What it takes to run a model from the hub. In a pattern, * also matches /.
NEEDED_PATTERNS = ["model*.safetensors", "*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]
NEEDLESS_PATTERNS = ["*/*[!a]", ADAPTER_CONFIG]  # the first: all in sub-folders but .jinja templates
# Weights in any format, with their indexes, and an adapter's settings.
WEIGHT_PATTERNS = (
    *(f"*.{suffix}" for suffix in ("safetensors", "bin", "pt", "pth", "ckpt*", "h5", "msgpack", "npz", "ot", "onnx*")),
    *(f"*.{suffix}" for suffix in ("gguf", "ggml", "llamafile", "tflite", "mlmodel", "pte", "nemo", "keras", "distcp")),
    *(f"{folder}/*" for folder in ("onnx", "original", "openvino", "coreml", "checkpoint-*")),
    *(f"*.{suffix}.index*.json" for suffix in ("safetensors", "bin", "h5", "msgpack")),
    ADAPTER_CONFIG,
)
TRAINER_SETTINGS = "training_args.bin"  # named like weights, but holds none
# These say how a file was saved. They do not change what the model computes in a given dtype.
BOOKKEEPING = {"transformers_version", "dtype", "torch_dtype", "use_cache", "name_or_path", "is_local"}
BOOKKEEPING |= {"_name_or_path", "_commit_hash", "_attn_implementation_autoset", "local_files_only"}
VOCABULARY_PATTERNS = ("vocab.*", "merges.txt", "tekken.json", "*.model", "tokenizer.model.*", "*.tiktoken")


def locate(config: ModelConfig, with_weights: bool = True) -> tuple[Path, str | None]:
    """The model's folder, and its commit if it comes from the hub."""
    if (folder := Path(config.name).expanduser()).is_dir():
        return folder, None
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", config.name, re.ASCII):
        raise EsoptError(f"model.name: there is no folder {config.name}.")
    try:
        needless = NEEDLESS_PATTERNS + ["*.safetensors"] * (not with_weights)
        folder = _download(config.name, config.revision, allow_patterns=NEEDED_PATTERNS, ignore_patterns=needless)
        if not (folder / "config.json").exists():
            _download(config.name, folder.name, allow_patterns=[ADAPTER_CONFIG, ADAPTER_WEIGHTS])
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise EsoptError(f"model.name: {config.name} is not a folder, and its download failed ({reason})") from error
    return folder, folder.name


def base_of_adapter(folder: Path) -> ModelConfig | None:
    """None unless the folder holds a PEFT adapter, and no model."""
    if (folder / "config.json").exists() or not (settings := read_json(folder / ADAPTER_CONFIG)):
        return None
    if not isinstance(name := settings.get("base_model_name_or_path"), str) or not name:
        raise EsoptError(f"{folder / ADAPTER_CONFIG} does not name its base model in base_model_name_or_path.")
    return ModelConfig(name, settings.get("revision"))


def download_side_files(name: str, commit: str) -> None:
    """Complete a hub model's folder with the files that only an export needs, such as its licence."""
    try:
        _download(name, commit, ignore_patterns=list(WEIGHT_PATTERNS))
        _download(name, commit, allow_patterns=["config.json", TRAINER_SETTINGS])
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        log.warning(
            f"The export may lack optional files of {name}, such as its licence: their download failed ({reason})."
        )


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers takes the weights from: one file, or an index and then the shards that it names."""
    single = folder / "model.safetensors"
    named = read_json(folder / "config.json").get("transformers_weights")
    first = folder / named if named else single if single.is_file() else folder / INDEX
    if not first.is_file():
        raise EsoptError(f"{folder} has no weights in model.safetensors, and no {INDEX}.")
    if first.suffix != ".json":
        return [first]
    shards = sorted(set(read_json(first).get("weight_map", {}).values()))
    if not shards:
        raise EsoptError(f"{first} is damaged: it names no weights.")
    for shard in shards:
        if Path(shard).is_absolute() or ".." in Path(shard).parts or not (folder / shard).is_file():
            raise EsoptError(f"{first} names {shard}, which is not in that folder.")
    return [first, *(folder / shard for shard in shards)]


def side_files(folder: Path) -> list[Path]:
    """The files that stay true when the weights change, such as the tokenizer, the licence and the model's code."""

    def is_weights(path: Path) -> bool:
        name = path.relative_to(folder).as_posix().lower()
        return path.name != TRAINER_SETTINGS and any(fnmatch(name, pattern) for pattern in WEIGHT_PATTERNS)

    def is_separate(subfolder: Path) -> bool:
        """A tool's own folder such as .git, a run, another model, or a link back to a folder above."""
        return (
            subfolder.name.startswith(".")
            or (subfolder / "history.jsonl").exists()
            or (any(subfolder.glob("*.json")) and any(map(is_weights, subfolder.iterdir())))
            or any(subfolder.samefile(above) for above in subfolder.absolute().parents)
        )

    def walk(parent: Path) -> Iterator[Path]:
        for path in sorted(parent.iterdir()):
            if path.is_dir() and not is_separate(path):
                yield from walk(path)
            elif path.is_file() and not is_weights(path) and path != folder / SKILL:
                yield path

    return list(walk(folder))


def weights_stamp(folder: Path) -> str:
    """Changes when a weight file is written, without reading any. A copy of the same weights may change it too."""
    return _digest([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in weight_files(folder)])


def fingerprints(folder: Path) -> dict[str, str]:
    """A hash of each thing besides the weights that decides what the model computes. The files' layout is ignored."""
    config, tokenizer = _settings(folder / "config.json"), _settings(folder / "tokenizer_config.json")
    ends = config.get("text_config", {}).pop("eos_token_id", None)
    ends = config.pop("eos_token_id", ends)
    generation_ends = read_json(folder / "generation_config.json").get("eos_token_id", ends)
    special_tokens = read_json(folder / "special_tokens_map.json")
    tokenizer_ends = [tokenizer.pop("eos_token", None), special_tokens.pop("eos_token", None)]
    templates = _templates(folder, tokenizer.pop("chat_template", None))
    added_tokens = read_json(folder / "added_tokens.json")
    with _garbage_collection_paused():  # a large vocabulary's many small lists would trigger it again and again
        vocabulary = _vocabulary(folder)
    return {
        "chat template": _digest(templates),
        "tokenizer": _digest([tokenizer, special_tokens, added_tokens, vocabulary]),
        "config": _digest(config),
        "end token": _digest([_ids(ends), _ids(generation_ends), tokenizer_ends]),
    }


def read_json(path: Path, **options: Any) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        content = json.loads(path.read_bytes(), **options) if path.exists() else {}
    except ValueError as error:
        raise EsoptError(f"{path} is damaged: {error}") from error
    if not isinstance(content, dict):
        raise EsoptError(f"{path} is damaged: it holds no JSON object.")
    return content


def _download(name: str, revision: str | None, **patterns: Any) -> Path:
    from huggingface_hub import snapshot_download  # slow to import, and a folder does not need it
    from huggingface_hub.utils import tqdm

    class DelayedBar(tqdm):
        """Appears only if there is something to wait for."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 2})

    return Path(snapshot_download(name, revision=revision, tqdm_class=DelayedBar, **patterns))


def _settings(path: Path) -> dict[str, Any]:
    return read_json(
        path,
        object_hook=lambda section: {key: value for key, value in section.items() if key not in BOOKKEEPING},
        parse_float=lambda text: int(number) if (number := float(text)).is_integer() else number,  # 1e4 is 10000
    )


def _templates(folder: Path, inline: str | list[dict[str, str]] | None) -> dict[str, Any]:
    """By name, wherever they are stored. As in transformers, any template file hides those in the settings."""
    default = folder / "chat_template.jinja"
    files = {"default": default} if default.exists() else {}
    files |= {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if files:
        return {name: path.read_text("utf-8", "surrogateescape") for name, path in files.items()}
    return {entry["name"]: entry["template"] for entry in inline} if isinstance(inline, list) else {"default": inline}


def _vocabulary(folder: Path) -> dict[str, Any]:
    """transformers reads the older formats only where there is no tokenizer.json."""
    if whole := read_json(folder / "tokenizer.json"):
        model = whole.get("model", {})  # a merge is stored as a pair or as one string, depending on the version
        model["merges"] = [merge if isinstance(merge, str) else " ".join(merge) for merge in model.get("merges", [])]
        if isinstance(ids := model.get("vocab"), dict):  # files are in this order, so it is far quicker than by name
            model["vocab"] = [sorted(ids, key=ids.__getitem__), sorted(ids.values())]
        return whole
    return {
        path.name: read_json(path) if path.suffix == ".json" else sha256(path.read_bytes()).hexdigest()
        for pattern in VOCABULARY_PATTERNS
        for path in folder.glob(pattern)
    }


@contextmanager
def _garbage_collection_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _ids(tokens: int | list[int] | None) -> list[int]:
    return [tokens] if isinstance(tokens, int) else sorted(set(tokens or []))


def _digest(content: object) -> str:
    return sha256(json.dumps(content, sort_keys=True, check_circular=False).encode()).hexdigest()[:16]
