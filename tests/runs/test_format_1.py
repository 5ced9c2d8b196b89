"""Work that the first release stored opens in every later one. format_1/make.py made it, with commit b4bd274."""

import json
import shutil
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import pytest

import esopt
from experiments.skills import Skill
from tests.format_1 import cases
from tests.support import tiny
from tests.support.needs import missing

RECORDED = json.loads((cases.STORED / "recorded.json").read_text())
EACH_RUN = pytest.mark.parametrize("name", RECORDED["runs"])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    cases.save_models(folder := tmp_path_factory.mktemp("models"), tiny)
    return folder


@pytest.fixture(autouse=True)
def stored(own_directory, models, monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)  # slower than these runs
    for folder in (cases.STORED, models):
        shutil.copytree(folder, ".", dirs_exist_ok=True)
    Path("run_dirs").rename("runs")


def plays_alike_on_every_cpu(name):
    """In bfloat16, rounding that differs between CPUs can change a sampled token. Replay is exact all the same."""
    return "bfloat16" not in name


@EACH_RUN
def test_a_run_evaluates_and_exports_as_it_did(name):
    recorded, score = RECORDED["runs"][name], asdict(esopt.evaluate(f"runs/{name}"))
    for key in recorded["score"].keys() - (set() if plays_alike_on_every_cpu(name) else {"reward", "success"}):
        assert score[key] == pytest.approx(recorded["score"][key]), key
    assert cases.bits(cases.exported(f"runs/{name}", "out")) == recorded["weights"]
    skills = [path.read_text() for path in Path("out").glob("skill.md")]
    assert skills == (["Use letters."] if "hook" in name else [])


@EACH_RUN
def test_a_run_goes_on_as_it_would_have(name):
    if name == "grpo" and not find_spec("trl"):
        missing("needs TRL: pip install '.[baselines]'")
    recorded, run = RECORDED["runs"][name], f"runs/{name}"
    before, line, after = cases.exported(run, "before"), cases.extend(run), cases.exported(run, "after")
    for key in recorded["next"].keys() - (set() if plays_alike_on_every_cpu(name) else {"rewards"}):
        assert line[key] == (recorded["next"][key] if key == "seeds" else pytest.approx(recorded["next"][key])), key
    # The step's length tells whether GRPO kept its optimiser's state. That of ES hardly depends on the rewards.
    assert (after.float() - before.float()).norm().item() == pytest.approx(recorded["next_step_norm"], rel=0.03)


def test_the_same_settings_find_their_run_without_a_run_dir():
    then = ["es.noise=shared", "es.parameters=auto", "es.alpha_decay=0"]
    before = {path: path.read_bytes() for path in Path("runs").glob("*/history.jsonl")}
    summary = esopt.train(esopt.configure(*cases.WITHOUT_RUN_DIR, *then))
    assert {path: path.read_bytes() for path in Path("runs").glob("*/history.jsonl")} == before
    assert asdict(summary.after).items() >= RECORDED["runs"][RECORDED["default_name"]]["score"].items()


def test_a_search_ends_as_it_would_have():
    if not shutil.which("bwrap"):
        missing("needs bubblewrap: apt install bubblewrap")
    kept = {path: path.read_bytes() for path in Path("search/batches").iterdir()}
    assert cases.search() == RECORDED["search"]
    assert all(path.read_bytes() == content for path, content in kept.items())


def test_a_skill_loads():
    skill = Skill.load("skill.json")
    assert {key: getattr(skill, key) for key in RECORDED["skill"]} == RECORDED["skill"]
