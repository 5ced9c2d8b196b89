"""Which commas of a sweep's arguments separate values."""

from pathlib import Path

import pytest

import esopt
from esopt.cli import main


@pytest.fixture
def cells(monkeypatch):
    """The settings of each cell, by the name of its folder."""

    def sweep(*arguments):
        configs = []

        def run(self, jobs):
            configs.extend(esopt.configure(*job.work.args[0]) for job in jobs)
            return [True] * len(jobs)

        monkeypatch.setattr(esopt.CellRunner, "run", run)
        assert main(["train", "-m", "run_dir=sweep", *arguments]) == 0
        return {Path(config.run_dir).name: config for config in configs}

    return sweep


@pytest.mark.parametrize("text", ["Be brief, be exact", "brief,exact", '"Stop", he said', "1,2", "Don't guess, ask"])
def test_prose_is_not_split_at_commas(cells, text):
    keys = ("skill", "evolving.instructions", "evolving.prefix")
    found = cells("method=evolving_rl", "seed=0,1", *(f"{key}={text}" for key in keys))
    assert list(found) == ["seed=0", "seed=1"]
    assert {(c.skill, c.evolving.instructions, c.evolving.prefix) for c in found.values()} == {(text,) * 3}


@pytest.mark.slow
def test_finished_rl_cells_keep_no_optimizer_state_unless_asked(arguments, capfd):
    def size(folder):
        return sum(path.stat().st_size for path in Path(folder).rglob("*.safetensors"))

    words = [word for word in arguments if not word.startswith(("es.", "run_dir"))]
    words += ["method=grpo", "rl.generations=2", "rl.group=2", "rl.batch=1", "eval.every=1"]
    assert main(["train", "-m", "run_dir=sweep", *words]) == 0
    assert main(["train", "run_dir=alone", *words]) == 0
    assert size("sweep") == size("alone/weights") / 2 < size("alone") / 4
    assert esopt.export("sweep/run", "out").exists()
    assert main(["train", "run_dir=sweep/run", "rl.generations=3"]) == 1
    assert "rl.keep_optimizer=false" in capfd.readouterr().err


def test_quoted_texts_are_swept(cells):
    assert [c.skill for c in cells("""skill="Be brief, be exact",'Ask',\"\"""").values()] == [
        "Be brief, be exact",
        "Ask",
        "",
    ]
    found = cells("method=evolving_rl", 'evolving.instructions=null,"Sum up, briefly"')
    assert [config.evolving.instructions for config in found.values()] == [None, "Sum up, briefly"]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("Be brief, be exact", ["Be brief, be exact"]),
        ("Yes, please", ["Yes, please"]),
        ("easy,hard", ["easy", "hard"]),
        ("1, 2", [1, 2]),
        ("none,'Be brief, be exact'", ["none", "Be brief, be exact"]),
        ("choice(New York, Paris)", ["New York", "Paris"]),
    ],
)
def test_an_environments_argument_is_prose_if_it_has_words_and_spaces(cells, text, values):
    assert [c.task.args["hint"] for c in cells("task=gym", f"task.args.hint={text}").values()] == values


def test_names_are_swept_and_a_path_that_exists_is_not(cells):
    assert list(cells("model.name=a,b")) == ["model.name=a", "model.name=b"]
    Path("seed=0,es.batch=2/export").mkdir(parents=True)
    assert list(cells("seed=0,1", "model.name=seed=0,es.batch=2/export")) == ["seed=0", "seed=1"]
