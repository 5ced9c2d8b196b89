"""The JSON files of skills and cached replies."""

import json
from pathlib import Path
from typing import Any

from esopt import EsoptError, write_whole

FORMAT = 1


def write(path: Path, content: dict[str, Any]) -> None:
    write_whole(path, json.dumps({"format": FORMAT} | content, indent=1))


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
