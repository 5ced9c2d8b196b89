"""The documentation's examples, run as written but on a tiny model, and its links and table of settings."""

import io
import random
import re
import shlex
import shutil
import sys
from contextlib import closing
from pathlib import Path

import pytest

import esopt
from docs import generate_settings
from esopt.cli import main
from esopt.config import TASKS
from esopt.config.arguments import parse_arguments
from esopt.config.fields import settings_of
from esopt.config.methods import all_methods
from esopt.config.sweeps import sweep_cells
from tests.support import ROOT
from tests.support.documents import DOCS, blocks
from tests.support.needs import missing


@pytest.fixture(autouse=True)
def tiny_default_model(monkeypatch, model_folder):
    monkeypatch.setattr("esopt.engines.model_files.locate", lambda *_: (Path(model_folder()), None))


@pytest.mark.slow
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


def test_the_variant_of_the_rule(history):
    [command] = blocks("strategies.md", "sh")[0].splitlines()
    assert main([*shlex.split(command)[1:], "es.generations=1", "eval.episodes=2"]) == 0
    [line] = history("runs/variant")
    assert len(set(line["seeds"])) == 8  # pairs


def test_the_sweep_has_the_folders_that_the_page_names():
    command = blocks("sweeps.md", "sh")[0].splitlines()[0]
    folders = sweep_cells(parse_arguments(shlex.split(command)[2:]))
    assert len(folders) == 6 and f"`{min(folders)}`" in (DOCS / "sweeps.md").read_text()


def test_the_sandboxed_environment():
    if not shutil.which("bwrap"):
        missing("needs bubblewrap: apt install bubblewrap")
    exec(blocks("sandbox.md", "python")[0], names := {})
    with closing(names["Shell"]()) as shell:
        shell.reset(seed=7)
        assert shell.step("echo 8 | tee answer")[:3] == ("8\n", 0, False)
        assert shell.step("echo 7 > answer")[1:3] == (1, True)


def test_the_table_of_settings_is_current():
    assert generate_settings.PAGE.read_text() == generate_settings.page(), "Run python docs/generate_settings.py"


def test_every_setting_has_a_description():
    sections = generate_settings.page().split("\n## ")
    configs = [esopt.Config(task=task()) for task in TASKS.values()] + [method() for method in all_methods()]
    for config in configs:
        text = "".join(s for s in sections if not s.startswith("`task=") or f"`task={config.task.name}`" in s)
        assert [key for key, _ in settings_of(config) if f"\n| `{key}`" not in text] == ["task.name"]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_relative_link_and_anchor_resolves():
    folders = ("analysis", "baselines", "benchmarks", "docs", "esopt", "experiments", "results")
    pages = [*ROOT.glob("*.md"), *(page for folder in folders for page in (ROOT / folder).rglob("*.md"))]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page))]
    broken = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert links
    assert broken == []
