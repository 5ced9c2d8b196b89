"""What the person at the terminal sees."""

import io
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import esopt
from esopt.cli import main
from tests.support import ENVS


@pytest.fixture
def cli(capsys):
    def run(*arguments, status=0):
        assert main(arguments) == status
        return capsys.readouterr()

    return run


def test_a_run_shows_speed_time_left_and_a_summary(cli, arguments):
    shown = cli("train", *arguments, "run_dir=my runs/été, 007")
    assert re.search(r"generation 2/2.*\d\d:\d\d left, reward \d\.\d+, [\d,]+ tokens/s", shown.err)
    assert "hit their token limit" in shown.err
    after = re.search(r"before  success .*\n  after   (success .*)", shown.out)[1]
    assert cli("eval", "run_dir=my runs/été, 007").out.strip() == after
    assert "finished already" in cli("train", "run_dir=my runs/été, 007").err
    cli("export", "run_dir=my runs/été, 007", "out=2024", "generation=1")
    assert "generation 0" in cli("eval", *arguments[1:], "model.name=2024").out


def test_members_that_are_all_alike_are_reported(cli, arguments):
    assert re.search(r"all alike.*Raise es.sigma", cli("train", *arguments, "es.sigma=1e-9").err)
    assert "all alike" not in cli("train", *arguments, "run_dir=other").err


@pytest.mark.slow
def test_members_that_collapse_are_reported(cli):
    small = ["es.generations=1", "es.population=3", "es.batch=3", "eval.episodes=6"]
    assert re.search(r"collapsed at sigma 0.1.*Lower es.sigma", cli("train", *small, "es.sigma=0.1").err)


def test_probe_tells_sigmas_apart(cli, arguments):
    shown = cli("probe", *arguments[1:], "sigmas=[1e-9,0.05]", "es.batch=8").out
    assert re.search(r"1e-09.*0%  too small", shown) and "Try es.sigma=0.05 es.alpha=0.12," in shown
    assert not Path("runs").exists()
    command = shlex.split(shown.splitlines()[-1])
    suggested = esopt.configure(*command[2:]).es
    assert command[:2] == ["esopt", "train"] and (suggested.sigma, suggested.alpha, suggested.batch) == (0.05, 0.12, 8)
    longer = esopt.probe(esopt.configure(*command[2:], "es.generations=100", "es.sigma_end=0.025"), [0.04])
    assert longer.settings == pytest.approx({"es.sigma": 0.04, "es.alpha": 0.016, "es.sigma_end": 0.02})


def test_playing_by_hand(cli, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("abcdef\n123\n"))
    shown = cli("play", "task=gym", f"task.env={ENVS}:Letters").out
    assert "[user] Turn 1." in shown and "Episode reward 0.5, success 0." in shown


def test_watching_a_model_cannot_drive_the_terminal(cli, model_folder):
    shown = cli("play", f"model.name={model_folder()}", "~preset", "sampling.temperature=9", "sampling.top_k=0").out
    assert shown.count("[assistant]") == 4 and "\\x" in shown
    assert not re.search(r"[\x00-\x08\x0b-\x1f]", shown)


@pytest.mark.slow
def test_the_cells_of_a_sweep_fail_independently(cli, arguments):
    shown = cli("train", "-m", *arguments, "es.generations=1", "es.population=1,3", status=1).out
    assert shown.split() == ["failed", "run/es.population=1", "done", "run/es.population=3"]
    assert yaml.safe_load(Path("run/es.population=3/config.yaml").read_text())["es"]["population"] == 3


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ("es.popluation=3", "Did you mean es.population?"),
        ("sigma=3", "Did you mean es.sigma?"),
        ("es.population=many", "es.population cannot be 'many'"),
        ("es.population=1", "es.population must be a finite number from 2"),
        ("es.sigma=nan", "es.sigma must be a finite number above 0"),
        ("es.noise=loud", "shared or independent"),
        ("sampling.stop=end", "sampling.stop cannot be"),
        ("seed=1,2", "Add -m"),
        ("task=chess", "task must be one of"),
        ("task=clues", "task.env is a setting of task=gym"),
        ("preset=nothing", "no preset nothing"),
        ("fast", "key=value"),
        ("task.env=nowhere:Env", "No module named 'nowhere'"),
        ("task.env=nowhere.py:Env", "no file nowhere.py"),
        (f"task.env={ENVS}:Absent", "has no class or function Absent"),
        (f"task.env={ENVS}:OldGym", "step() must return (observation, reward, terminated, truncated, info)"),
        (f"task.env={ENVS}:NumberObservation", "must be a string or a list of chat messages"),
        (f"task.env={ENVS}:BrokenReset", "KeyError: 'level'"),
        ("task.args.colour=red", "unexpected keyword argument 'colour'"),
        ("hook=nowhere:hook", "hook: cannot import nowhere"),
        ("model.name=./no such/folder", "there is no folder"),
    ],
    ids=lambda value: value.rpartition("/")[2][:30],
)
def test_a_mistake_is_named_before_the_model_loads(cli, arguments, monkeypatch, mistake, cause):
    monkeypatch.setattr("esopt.engines.checkpoint.Checkpoint.load", lambda _: pytest.fail("the model was loaded"))
    shown = cli("train", *arguments, mistake, status=1).err
    assert cause in shown and len(shown.splitlines()) < 8
    assert not Path("run").exists()


def test_other_commands_name_their_mistakes(cli, arguments):
    assert "no run in" in cli("eval", "run_dir=absent", status=1).err
    assert "no command trian" in cli("trian", status=1).err
    assert "Did you mean seed?" in cli("train", "-m", "sed=1,2", status=1).err
    cli("train", *arguments)
    assert "from 0 to 2" in cli("eval", "run_dir=run", "generation=3", status=1).err
    assert "out=DIR" in cli("export", "run_dir=run", status=1).err


@pytest.mark.parametrize(("env", "warning"), [("Unseeded", "two different problems"), ("OneProblem", "not held out")])
def test_doubtful_environments_are_warned_of(cli, arguments, env, warning):
    assert warning in cli("train", *arguments, f"task.env={ENVS}:{env}", "model.name=./none", status=1).err
    assert warning not in cli("train", *arguments, "model.name=./none", status=1).err


def test_a_mistake_is_reported_without_importing_torch():
    program = "import sys, esopt.cli; esopt.cli.main(['train', 'task=prompts']); print('torch' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "needs task.train" in result.stderr and result.stdout.strip() == "False"
