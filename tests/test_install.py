"""The package as users get it, away from the checkout."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT
from tests.support.documents import blocks

PIP = [sys.executable, "-m", "pip", "--quiet"]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_an_installed_copy_trains(source, arguments, tmp_path):
    for name in ("esopt", "baselines", "configs", "analysis"):
        shutil.copytree(ROOT / name, f"source/{name}", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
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
    assert all(path.name.startswith(("esopt", "agentic_esopt", "bin")) for path in Path("site").iterdir())
    program = "import esopt as a, esopt_baselines as b, esopt_configs as c; print(a.__file__, b.__file__, c.__file__)"
    assert run(sys.executable, "-c", program, env=environment).count(str(tmp_path / "site")) == 3

    def train(*words):
        return run("site/bin/esopt", "train", *words, env=environment)

    assert "method: ppo" in train("preset=sudoku_ppo", "--cfg")
    Path("sums.py").write_text(blocks("data.md", "python")[0])
    runpy.run_path("sums.py", run_name="__main__")
    own = [word for word in arguments if not word.startswith("task.env")]
    own += ["task=prompts", "task.train=sums", "task.reward=sums:reward_funcs"]
    short = ["es.generations=1"] if source == "wheel" else ["method=grpo", "rl.generations=1", "rl.batch=2"]
    assert "Trained 1" in train(*own, *short)
    assert "reward/brief" in Path("run/train.csv").read_text()
