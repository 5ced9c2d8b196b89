"""Nothing that a result depends on changes unnoticed."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import esopt
from esopt import EsoptError
from esopt.cli import main
from experiments.grid import Cell, Grid
from tests.support import FORMAT_1

TASK = """
import esopt
from grading import grade


class Game:
    def reset(self, seed):
        return f"NAME {seed}", {}

    def step(self, reply):
        from late import BONUS

        return "", grade(reply) + BONUS, True, False, {}


class T(esopt.Task):
    def factory(self, problem):
        return Game
"""


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def write_task(folder, name="Problem", grade="len(set(reply))"):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "task.py").write_text(TASK.replace("NAME", name))
    Path(folder, "grading.py").write_text(f"def grade(reply):\n    return {grade}\n")
    Path(folder, "late.py").write_text("BONUS = 0\n")


@pytest.fixture(autouse=True)
def forget_modules():
    yield
    for name in ("task", "grading", "late", "hooks"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("kind", ["task=custom task.env=v1/task.py:T", "task=gym task.env=v1/task.py:Game"])
@pytest.mark.parametrize(("file", "old", "new"), [("grading.py", "len(set(reply))", "1.0"), ("late.py", "0", "100")])
def test_an_edited_grader_is_refused_wherever_it_runs_and_whenever_it_is_imported(train, kind, file, old, new):
    write_task("v1")
    train(*kind.split())
    edit(f"v1/{file}", "\n", "  # A remark.\n")
    train(*kind.split(), "es.generations=3")
    edit(f"v1/{file}", old, new)
    with pytest.raises(EsoptError, match="reward code has changed"):
        train(*kind.split(), "es.generations=4")


def test_an_edited_hook_is_refused(train):
    Path("hooks.py").write_text("def advise(generation):\n    return 'Be brief.'\n")
    train("hook=hooks.py:advise")
    edit("hooks.py", "brief", "thorough")
    with pytest.raises(EsoptError, match="hook's code has changed"):
        train("hook=hooks.py:advise", "es.generations=3")


def test_a_hook_that_gave_the_skill_cannot_be_left_out(train):
    train(hook=lambda _: "Be brief.")
    with pytest.raises(EsoptError, match="that hook is not given now"):
        train("es.generations=3")


SCRIPT = """
from esopt.usercode.fingerprints import code_fingerprint

ADVICE, generations, calls = ["Be brief."], 2, 0


def choose():
    return ADVICE[0]


def hook(generation):
    global calls
    calls += 1
    return choose()


before = code_fingerprint(hook)
hook(None)
assert code_fingerprint(hook) == before
print(before)
"""


def test_in_a_script_only_what_the_hook_uses_counts():
    def fingerprint(old="", new=""):
        Path("script.py").write_text(SCRIPT.replace(old, new))
        return subprocess.run([sys.executable, "script.py"], check=True, capture_output=True).stdout

    assert fingerprint() == fingerprint('"], 2', '"], 20')
    assert len({fingerprint(), fingerprint("brief", "long"), fingerprint("[0]", "[-1]")}) == 3


def test_two_files_of_one_name_are_each_their_own():
    write_task("v1", "First", grade="1.0")
    write_task("v2", "Second", grade="2.0")
    for kind, name in ((esopt.CustomConfig, "T"), (esopt.GymConfig, "Game")):
        for folder, opening, reward in [("v1", "First 0", 1), ("v2", "Second 0", 2), ("v1", "First 0", 1)]:
            task = esopt.make_task(kind(env=f"{folder}/task.py:{name}", processes=1))
            with task.environments() as environments:
                session = environments.open(task.factory(esopt.Problem("eval", 0)), 0)
                assert session.advance().result().observation == opening
                assert session.advance("Hello.").result().reward == reward


def test_a_file_that_was_edited_in_this_process_is_read_again():
    for name in ("First", "The second"):
        write_task("v1", name)
        assert esopt.make_task(esopt.CustomConfig(env="v1/task.py:T")).factory(0)().reset(0)[0] == f"{name} 0"


@pytest.mark.parametrize(
    ("file", "old", "new", "part"),
    [
        ("chat_template.jinja", "assistant", "model", "template"),
        ("tokenizer.json", '"add_prefix_space": false', '"add_prefix_space": true', "tokenizer"),
        ("config.json", '"rope_theta": 10000.0', '"rope_theta": 500.0', "config"),
    ],
)
def test_an_edit_to_the_base_models_files_is_refused(train, model_folder, file, old, new, part):
    shutil.copytree(model_folder(), "base")
    train("model.name=base")
    edit(f"base/{file}", old, new)
    for command in (
        lambda: train("model.name=base"),
        lambda: esopt.evaluate("run"),
        lambda: esopt.export("run", "out"),
    ):
        with pytest.raises(EsoptError, match=f"its {part} differs"):
            command()


def test_a_finished_command_notices_other_weights_and_loads_none_otherwise(train, model_folder, monkeypatch):
    shutil.copytree(model_folder(), "base")
    summary = train("model.name=base")
    with monkeypatch.context() as patch:
        patch.setattr("transformers.AutoModelForCausalLM.from_pretrained", None)
        assert train("model.name=base") == summary
    shutil.copy(esopt.export("run", "out") / "model.safetensors", "base")
    with pytest.raises(EsoptError, match="its weights differ"):
        train("model.name=base")


@pytest.mark.parametrize("skill", ["Mine.", ""])
def test_a_skill_that_is_asked_for_replaces_the_hooks(train, monkeypatch, skill):
    train(hook=lambda _: "The hook's.")
    skills, play = [], esopt.Rollout.play
    monkeypatch.setattr(esopt.Rollout, "play", lambda self, *given: skills.append(self.skill) or play(self, *given))
    assert main(["eval", "run_dir=run", f"skill={skill}"]) == main(["eval", "run_dir=run"]) == 0
    esopt.evaluate(esopt.configure("run_dir=run", "skill=From Python."))
    assert skills == [skill, "The hook's.", "From Python."]


def test_a_run_on_a_task_object_is_not_scored_on_another_task(arguments):
    write_task("v1")
    task = esopt.make_task(esopt.CustomConfig(env="v1/task.py:T"))
    summary = esopt.train(esopt.configure(*arguments), task=task)
    with pytest.raises(EsoptError, match="trained on a T object"):
        esopt.evaluate("run")
    assert esopt.evaluate("run", task=task) == summary.after


def test_a_hook_that_edits_the_weights_stops_the_run(train):
    def decay(generation):
        next(generation.engine.model.parameters()).mul_(0.99)

    with pytest.raises(EsoptError, match="the hook changed the model's weights"):
        train(hook=decay)


@pytest.mark.parametrize("kept", [0, 1])
def test_a_lost_history_is_refused_and_nothing_is_overwritten(train, kept):
    train()
    history = Path("run/history.jsonl")
    history.write_text(history.read_text().splitlines(keepends=True)[0]) if kept else history.unlink()
    before = {file: file.read_bytes() for file in Path("run").glob("*.*")}
    for command in (train, lambda: esopt.evaluate("run"), lambda: esopt.export("run", "out")):
        with pytest.raises(EsoptError, match=f"has {kept} generations, but the run's CSV files show 2"):
            command()
    assert before == {file: file.read_bytes() for file in Path("run").glob("*.*")}


@pytest.mark.parametrize(("old", "new"), [("alpha: 0.03", "alpha: 0.3"), ("top_k: 20", "top_k: 2")])
def test_an_edited_config_yaml_is_refused(train, old, new):
    train()
    edit("run/config.yaml", "every: 10", "every: 5")
    esopt.train(esopt.configure("run_dir=run"))
    edit("run/config.yaml", old, new)
    with pytest.raises(EsoptError, match=f"config.yaml was edited.*{old.partition(':')[0]} was"):
        esopt.train(esopt.configure("run_dir=run", "es.generations=3"))


def test_a_run_of_format_1_gains_its_fingerprints_when_it_next_trains(model_folder):
    stored = FORMAT_1 / "stored"
    shutil.copytree(stored / "run_dirs" / "shared_float32_hook", "run")
    shutil.copy(stored / "letters.py", ".")
    shutil.copytree(model_folder(), "llama")
    edit("run/config.yaml", "alpha: 0.03", "alpha: 0.3")
    with pytest.raises(EsoptError, match=r"es.alpha was 0.03"):
        esopt.train(esopt.configure("run_dir=run"))
    edit("run/config.yaml", "alpha: 0.3", "alpha: 0.03")
    esopt.train(esopt.configure("run_dir=run", "es.generations=4"))
    lines = list(map(json.loads, Path("run/history.jsonl").read_text().splitlines()))
    assert [bool(line["origin"]) for line in lines] == [True, False, True, False]
    assert yaml.safe_load(Path("run/config.yaml").read_text())["format"] == 3
    edit("llama/chat_template.jinja", "assistant", "model")
    with pytest.raises(EsoptError, match="template differs"):
        esopt.evaluate("run")


def graded(folder, arguments):
    return [{"value": 1}]


def test_the_cells_whose_grader_changed_are_named_as_stale():
    write_task("v1")
    write_task("v2")
    cells = [Cell({"task": v}, graded, [["task=custom", f"task.env={v}/task.py:T"]]) for v in ("v1", "v2")]

    def command():
        return Grid("smoke", Path("runs").absolute(), Path(), 1).run("table", cells)

    rows = command()
    edit("v2/task.py", "import esopt", "import esopt.tasks  # as an upgrade might ask")
    assert command() == rows != []
    edit("v2/grading.py", "len(set(reply))", "1.0")
    with pytest.raises(
        EsoptError, match=r"stale:\n.*/v2-\w+ finished before a change to the code of v2/task.py:T.\nTo"
    ):
        command()
