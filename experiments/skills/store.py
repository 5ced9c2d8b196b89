"""The JSON files of skills and cached replies."""

import json
from pathlib import Path
from typing import Any
from uuid import uuid4

from esopt import EsoptError

FORMAT = 1


def write(path: Path, content: dict[str, Any]) -> None:
    """Whole or not at all, also when several processes share the folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid4().hex}.part")
    draft.write_text(json.dumps({"format": FORMAT} | content, indent=1), encoding="utf-8")
    draft.replace(path)


def read(path: Path, *keys: str) -> list[Any]:
    try:
        content = json.loads(path.read_bytes())
        if content["format"] != FORMAT:
            raise EsoptError(f"{path} is in format {content['format']}, and this version of esopt reads {FORMAT}.")
        return [content[key] for key in keys]
    except OSError as error:
        raise EsoptError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise EsoptError(f"{path} is damaged ({error!r}). Delete it, and it will be made again.") from error
