"""Reads questions from files with the columns of DAPO-Math, AIME or DocVQA, or with plain ones."""

import io
import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from PIL import Image

import esopt
from esopt import EsoptError

QUESTION = ("question", "problem", "prompt")
MAX_IMAGE_BYTES = 50 * 10**6
# What a spreadsheet makes of a math answer, and no right reply would match: 0,5 or 2-Jan for 1/2, or an error.
_RESPELT = re.compile(r"[-+]?\d[\d.\s]*,\d+|\d\d?-[A-Z][a-z]{2}|\d+/\d+/\d{4}|\d{4}-\d\d-\d\d|#[A-Z/0]+[!?]?")


@dataclass(frozen=True)
class Question:
    text: str
    golds: tuple[str, ...]
    image: bytes = b""  # not a path, so that it reaches workers on other machines


def read_questions(file: str, images: bool) -> list[Question]:
    """With `images`, each row has a page and may have several right answers."""
    folder, page = Path(file).expanduser().parent, cache(_page)  # many questions share a page
    from_spreadsheet, questions = Path(file).suffix.lower() in (".csv", ".tsv"), []
    for place, record in esopt.read_records(file, *QUESTION).items():
        row = {key.lower(): value for key, value in record.items()}
        try:
            text, golds, image = question_text(row), _golds(row, images), row.get("image")
            image = image.get("bytes") or image.get("path") if isinstance(image, dict) else image  # the hub's Parquet
            if images and not (image and isinstance(image, str | bytes)):
                raise ValueError("there is no 'image'")
            if from_spreadsheet and not images and _RESPELT.fullmatch(golds[0]):
                raise ValueError(
                    f"a spreadsheet may have respelt the answer {golds[0]}. Write a number as 1234.5, a fraction as "
                    "\\frac{1}{2}, and a list as 3, 4"
                )
            questions.append(Question(text, golds, page(image, folder) if images else b""))
        except ValueError as error:
            raise EsoptError(f"{place}: {error}.") from error
    return questions


def question_text(row: dict[str, Any]) -> str:
    text = next(row[column] for column in QUESTION if column in row)
    if isinstance(text, list) and isinstance(text[-1], dict):  # chat messages
        text = text[-1].get("content")
    if not (isinstance(text, str) and text.strip()):
        raise ValueError("the question must be text")
    return text.strip()


def _golds(row: dict[str, Any], several: bool) -> tuple[str, ...]:
    reward_model = row.get("reward_model")
    gold = reward_model.get("ground_truth") if isinstance(reward_model, dict) else row.get("answers", row.get("answer"))
    if several and "answers" in row and isinstance(gold, str) and gold.lstrip().startswith("["):  # a list, in a CSV
        try:
            gold = json.loads(gold)
        except ValueError:
            raise ValueError('several answers must be written as JSON, such as ["one", "two"]') from None
    golds = gold if several and isinstance(gold, list) else [gold]
    usable = [g for g in golds if isinstance(g, str | int) or (isinstance(g, float) and math.isfinite(g))]
    if not golds or len(usable) < len(golds) or not all(str(g).strip() for g in golds):
        raise ValueError(f"'answer' must be text or a number, not {gold!r:.80}")
    return tuple(str(g).strip() for g in golds)


def _page(image: str | bytes, folder: Path) -> bytes:
    if isinstance(image, str):
        path = folder / Path(image.strip().replace("\\", "/")).expanduser()
        if not path.is_file():
            raise ValueError(f"there is no image {path}")
        with path.open("rb") as file:
            image = file.read(MAX_IMAGE_BYTES + 1)
    if len(image) <= MAX_IMAGE_BYTES:
        with suppress(OSError, SyntaxError, Image.DecompressionBombError):
            Image.open(io.BytesIO(image)).verify()
            return image
    raise ValueError(f"the image must be a picture, such as PNG or JPEG, of {MAX_IMAGE_BYTES // 10**6} MB at most")
