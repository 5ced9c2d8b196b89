"""A rehearsal's data: made-up questions in the shape of the hub's files, which then go through the download code."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import datasets
from PIL import Image, ImageDraw

from experiments.command import Arguments
from experiments.math_docvqa import data
from experiments.math_docvqa.react import action

# DocVQA has several configurations, which its card lists.
CARD = """---
configs:
- config_name: DocVQA
  data_files:
  - split: validation
    path: DocVQA/validation-*
---
"""


def stage(given: Arguments, stack: ExitStack) -> list[str]:
    """Every answer is 1."""
    if not given["data"]:
        mirror, given["data"] = given.path("runs") / "mirror", str(given.path("runs") / "data")
        datasets.disable_progress_bars()
        datasets.config.HF_DATASETS_CACHE = mirror / "cache"
        _save([_dapo(number) for number in range(600)] * 2, mirror / data.DAPO / "data/dapo-math-17k.parquet")
        aime = [{"problem_idx": number, "answer": 1, "problem": _sum(-number)} for number in range(1, 31)]
        _save(aime, mirror / data.AIME / "data/train-00000-of-00001.parquet")
        _save(list(map(_page, range(200))), mirror / data.DOCVQA / "DocVQA/validation-00000-of-00001.parquet")
        (mirror / data.DOCVQA / "README.md").write_text(CARD)
        for task in ("math", "docvqa"):
            data.download(task, given.path("data"), mirror=mirror)
    command = "if [ -f document.png ]; then tesseract document.png -; else python -c 'print(1)'; fi"
    return [action(command), "Final answer: 1", "Final answer: 2"]


def _sum(number: int) -> str:
    return f"What is {number + 1} minus {number}?"


def _dapo(number: int) -> dict[str, Any]:
    return {
        "data_source": "math_dapo",
        "prompt": [{"content": _sum(number), "role": "user"}],
        "ability": "MATH",
        "reward_model": {"ground_truth": "1", "style": "rule-lighteval/MATH_v2"},
        "extra_info": {"index": f"{number:08x}"},
    }


def _page(number: int) -> dict[str, Any]:
    image = Image.new("L", (320, 60), "white")
    ImageDraw.Draw(image).text((10, 15), f"Order {number}: 1 box", fill="black", font_size=24)
    question = f"How many boxes are in order {number}?"
    return {"questionId": str(number), "question": question, "image": image, "answers": ["1", "one"]}


def _save(rows: list[dict[str, Any]], path: Path) -> None:
    path.parent.mkdir(parents=True)
    datasets.Dataset.from_dict({key: [row[key] for row in rows] for key in rows[0]}).to_parquet(path)
