"""The documentation's examples, run as written but on a tiny model."""

import io
import random
import shlex
import sys
from pathlib import Path

import pytest

import esopt
from esopt.cli import main
from esopt.config import TASKS
from esopt.config.fields import settings_of
from esopt.config.methods import all_methods
from tests.support.documents import DOCS, blocks


@pytest.fixture(autouse=True)
def tiny_default_model(monkeypatch, model_folder):
    monkeypatch.setattr("esopt.engines.model_files.locate", lambda *_: (Path(model_folder()), None))


def test_the_environment_guide(monkeypatch, capsys):
    Path("largest.py").write_text(blocks("environments.md", "python")[0])
    generator = random.Random(2_000_000)  # the first training problem
    first = max(generator.randint(100, 999), generator.randint(100, 999))
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"It is {first}.\nno\nno\n"))
    for command in blocks("environments.md", "sh")[0].replace("\\\n", "").splitlines():
        assert main(shlex.split(command)[1:]) == 0
    shown = capsys.readouterr()
    assert "Episode reward 0.333333, success 0." in shown.out and "Trained 12 generations" in shown.out
    assert shown.out.count("Which is the largest so far?") == 6  # three by hand, three watched
    assert "two different problems" not in shown.err and "not held out" not in shown.err


def test_the_planning_page(capsys):
    for command in blocks("planning.md", "sh")[0].splitlines():
        assert main(shlex.split(command)[1:]) == 0
    assert capsys.readouterr().out.count("It fits.") == 3


def test_the_python_page():
    names = {}
    for block in blocks("python.md", "python"):
        exec(block, names)
    assert Path("short-model/model.safetensors").exists()
    assert "two places" in Path("runs/hooked/history.jsonl").read_text()
    assert names["engine"].fingerprint() != esopt.load_engine("any").fingerprint()


def test_every_setting_is_documented():
    text = (DOCS / "configuration.md").read_text()
    for config in (*(esopt.Config(task=task()) for task in TASKS.values()), *(method() for method in all_methods())):
        assert [key for key, _ in settings_of(config) if f"`{key}`" not in text] == ["task.name"]
