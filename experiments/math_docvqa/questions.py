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
from esopt import EsoptError, is_missing, plain_messages, read_prompt, unique_keys
from experiments.math_docvqa.answers import MAX_ANSWER, math_answer, plain

QUESTION = ("question", "problem", "prompt")
_READ = (*QUESTION, "answer", "answers", "reward_model", "image")
MAX_IMAGE_BYTES = 50 * 10**6
# What a spreadsheet makes of a math answer, and no right reply would match.
_SCIENTIFIC = re.compile(r"-?\d(?:\.(\d+))?E([-+]\d\d+)")
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_RESPELT = re.compile(
    r"[-+]?\d[\d.\s]*,\d+"  # 0,5
    rf"|\d\d?[-.] ?(?:[A-Z][a-z]{{2}}|{_MONTH}-\d+)|{_MONTH}-\d+|\d+/\d+/(?:\d\d){{1,2}}|\d\d?\.\d\d?\.\d{{4}}"
    r"|\d{4}-\d\d-\d\d(?:[ T][\d:]+)?|\d\d?:\d\d:00(?: [AP]M)?"  # 1/2 as a date, 3:4 as a time
    r"|#[A-Z/0]+[!?]?|#+"  # an error, or a column too narrow
)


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
        try:
            fields = [(key.strip().lower(), value) for key, value in record.items() if not is_missing(value)]
            row = unique_keys([field for field in fields if field[0] in _READ])
            text, golds, image = question_text(row), _golds(row, images), row.get("image")
            image = image.get("bytes") or image.get("path") if isinstance(image, dict) else image  # the hub's Parquet
            if images and not (image and isinstance(image, str | bytes)):
                raise ValueError("there is no 'image'")
            golds = golds if images else (_math_gold(golds[0], from_spreadsheet),)
            questions.append(Question(text, golds, page(image, folder) if images else b""))
        except (ValueError, EsoptError) as error:
            raise EsoptError(f"{place}: {str(error).removesuffix('.')}.") from error
    return questions


def question_text(row: dict[str, Any]) -> str:
    """Of a chat, the user's message after any system message. The task has a system message of its own."""
    text = read_prompt(next(row[column] for column in QUESTION if not is_missing(row.get(column))))
    if isinstance(text, list):
        messages, prefix = plain_messages(text)
        if prefix or [message["role"] for message in messages] not in (["user"], ["system", "user"]):
            raise ValueError("a chat must ask its question in one user message, with at most a system message before")
        text = "\n\n".join(message["content"] for message in messages)
    if not text.strip():
        raise ValueError("the question must be text")
    return text.strip()


def _golds(row: dict[str, Any], several: bool) -> tuple[str, ...]:
    reward_model = row.get("reward_model")
    if isinstance(reward_model, str) and reward_model.lstrip().startswith("{"):  # an object, in a CSV
        reward_model = _decoded(reward_model, 'reward_model must be written as JSON, such as {"ground_truth": "1"}')
    gold = reward_model.get("ground_truth") if isinstance(reward_model, dict) else row.get("answers", row.get("answer"))
    if several and isinstance(gold, str) and re.match(r"\s*\[" if "answers" in row else r"""\s*\[\s*["']""", gold):
        gold = _decoded(gold, 'several answers must be written as JSON, such as ["one", "two"]')
    golds = gold if several and isinstance(gold, list) else [gold]
    usable = [g for g in golds if isinstance(g, str | int) or (isinstance(g, float) and math.isfinite(g))]
    if not golds or len(usable) < len(golds) or not all(str(g).strip() for g in golds):
        raise ValueError(f"'answer' must be text or a number, not {gold!r:.80}")
    return tuple(str(g).strip() for g in golds)


def _decoded(text: str, complaint: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise ValueError(complaint) from None


def _math_gold(gold: str, from_spreadsheet: bool) -> str:
    """The answer alone, also where the file has a worked solution that ends in it."""
    if _is_rounded(gold, from_spreadsheet) or (from_spreadsheet and _RESPELT.fullmatch(gold)):
        raise ValueError(
            f"a spreadsheet may have respelt the answer {gold}. Write a number in full as 1234.5, a fraction as "
            "\\frac{1}{2}, and a list as 3, 4"
        )
    if result := re.search(r"####[ \t]*([^#\n]+)\Z", gold):  # GSM8K's form
        return result[1]
    if len(gold) > MAX_ANSWER or "\n" in gold or re.search(r"(?<!\\)\b[A-Za-z]{2,} ", plain(gold)):
        gold = math_answer(gold) or gold  # MATH's form, with a box
    if len(gold) > MAX_ANSWER or not plain(gold):
        raise ValueError(f"no reply could match the answer {gold!r:.80}")
    return gold


def _is_rounded(gold: str, from_spreadsheet: bool) -> bool:
    """Spreadsheets shorten long numbers to six digits, as 1.23457E+11. That form outlives a conversion to JSON."""
    if not (number := _SCIENTIFIC.fullmatch(gold)):
        return False
    decimals, exponent = len(number[1] or ""), int(number[2])
    return not 0 <= exponent <= decimals and (from_spreadsheet or decimals == 5)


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
