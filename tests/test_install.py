"""The package as users get it, away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

PIP = [sys.executable, "-m", "pip", "--quiet"]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains(source, arguments, tmp_path):
    shutil.copytree(ROOT / "esopt", "source/esopt", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    if source == "wheel":
        run(*PIP, "wheel", "--no-deps", "./source")
        [target] = Path().glob("agentic_esopt-*.whl")
    else:
        for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test"]):
            run("git", "-C", "source", *command)
        target = f"git+{(tmp_path / 'source').as_uri()}"
    run(*PIP, "install", "--no-deps", "--target", "site", str(target))
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    assert str(tmp_path) in run(sys.executable, "-c", "import esopt; print(esopt.__file__)", env=environment)

    short = ["es.generations=1", "es.population=2", "es.batch=1", "eval.episodes=2"]
    assert "Trained 1 generation" in run("site/bin/esopt", "train", *short, env=environment)
    shutil.copy(ROOT / "tests/support/envs.py", "my_own.py")
    assert "Trained 2" in run("site/bin/esopt", "train", *arguments, "task.env=my_own:Letters", env=environment)
