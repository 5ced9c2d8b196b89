"""The adapters, on the real GEM, TextArena, reasoning-gym and Gymnasium. No game here downloads anything."""

import builtins
import inspect
import re
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from esopt import EsoptError
from esopt.cli import main
from esopt.tasks.libraries import EVALUATED_ANSWERS, GEM, Gymnasium, ReasoningGym, TextArena
from tests.support import ROOT
from tests.support.documents import blocks
from tests.support.needs import missing
from tests.support.runs import table

MODULES = {"GEM": "gem", "TextArena": "textarena", "ReasoningGym": "reasoning_gym", "Gymnasium": "gymnasium"}


@pytest.fixture
def needs(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / ".venv/gem")  # its pins clash with ours, so it has a folder of its own

    def check(adapter):
        if not find_spec(MODULES[adapter]):
            missing(f"needs {MODULES[adapter]}: see docs/libraries.md")

    return check


@pytest.mark.parametrize("adapter", MODULES)
def test_the_documented_line_trains(needs, adapter, model_folder, monkeypatch, capsys):
    needs(adapter)
    monkeypatch.setattr("esopt.training.reporting.Reporter._draw_curve", lambda _: None)
    [line] = [line for line in blocks("libraries.md", "sh")[0].splitlines() if f":{adapter} " in line]
    short = "run_dir=run es.generations=1 es.population=2 es.batch=1 eval.episodes=2 sampling.max_tokens=3"
    short += " task.horizon=2 task.processes=1 model.device=cpu"
    assert main([*shlex.split(line)[1:], f"model.name={model_folder()}", *short.split()]) == 0
    [row] = table("run/train.csv")
    assert row["success_mean"] == table("run/eval.csv")[0]["success"] == "0.0" and row["failed_episodes"] == "0"
    assert "two different problems" not in capsys.readouterr().err


def bisect(environment, seed, highest, form):
    """Plays a number-guessing game well, after thinking of a wrong move."""
    environment.reset(seed=seed)
    low, high = 1, highest
    while True:
        guess = (low + high) // 2
        observation, reward, terminated, _, info = environment.step(f"<think>{form % 99}</think>{form % guess}")
        if terminated:
            return reward, info["success"]
        assert not info["success"]
        is_higher = re.findall("higher|lower", str(observation))[-1] == "higher"
        low, high = (guess + 1, high) if is_higher else (low, guess - 1)


def test_gem_tells_a_win_from_a_near_miss(needs):
    needs("GEM")
    assert {bisect(GEM("game:GuessTheNumber-v0-easy"), seed, 10, r"\boxed{%d}") for seed in range(9)} == {(1, True)}
    hurried = [bisect(GEM("game:GuessTheNumber-v0-easy", max_turns=1), seed, 10, r"\boxed{%d}") for seed in range(9)]
    assert all(success == (reward == 1) for reward, success in hurried) and any(0 < reward < 1 for reward, _ in hurried)
    games = [path for path in Path(find_spec("gem").origin).parent.glob("envs/game_env/*.py") if path.stem[0] != "_"]
    assert len(games) >= 10 and all('"Congratulations' in path.read_text() for path in games)
    with pytest.raises(EsoptError, match="one of GEM's games"):
        GEM("code:CodeContest")


def test_textarena_pays_at_the_end_and_refuses_two_players(needs):
    needs("TextArena")
    assert {bisect(TextArena("GuessTheNumber-v0"), seed, 20, "[%d]") for seed in range(9)} == {(1, True)}
    (game := TextArena("GuessTheNumber-v0")).reset(seed=0)
    game.step("")
    assert game.step("")[1:] == (0, True, False, {"success": False, "invalid_move": True})
    with pytest.raises(EsoptError, match="single-player"):
        TextArena("TicTacToe-v0").reset(seed=0)


@pytest.mark.parametrize("name", ["chain_sum", *EVALUATED_ANSWERS])
def test_reasoning_gym_accepts_right_answers_and_runs_no_code(needs, name):
    needs("ReasoningGym")
    environment = ReasoningGym(name)
    for seed in range(3):
        environment.reset(seed=seed)
        answer = environment._entry["answer"]
        assert environment.step(f"<answer>{answer}</answer>")[1:] == (
            1,
            True,
            False,
            {"success": True, "answer_in_tags": True},
        )
        assert environment.step(answer)[1] == 1
        assert not environment.step(f"<think><answer>{answer}</answer>")[4]["success"]
    for code in ("open('ran', 'w')", 'sin(\'open("ran", "w")\')', "__import__('os').mkdir('ran') + 3!"):
        assert not environment.step(f"<answer>{code}</answer>")[4]["success"] and not Path("ran").exists()
    environment.step("<answer>[0 for __builtins__['assigned'] in [1]]</answer>")
    assert not hasattr(builtins, "assigned")


def test_every_reasoning_gym_scorer_that_evaluates_the_answer_is_guarded(needs):
    needs("ReasoningGym")
    from reasoning_gym.factory import DATASETS

    evaluates = re.compile(r"\b(eval|exec|parse_expr|sympify)\(\s*answer")
    found = {name for name, (kind, _) in DATASETS.items() if evaluates.search(inspect.getsource(kind.score_answer))}
    assert found == EVALUATED_ANSWERS.keys()


def test_gymnasium_shows_the_board_and_reads_numbered_actions(needs):
    needs("Gymnasium")
    lake = Gymnasium("FrozenLake-v1", "Reach G.", is_slippery=False)
    assert (
        lake.reset(seed=0)[0]
        == "Reach G.\n\nReply with your action, a number from 0 to 3.\n\n[S: red]FFF\nFHFH\nFFFH\nHFFG"
    )
    steps = [lake.step(f"Not 0, but {action}.") for action in (1, 1, 2, 1, 2, 2)]
    assert "[F: red]HFH" in steps[0][0] and [step[4]["success"] for step in steps] == [False] * 5 + [True]
    lake.reset(seed=0)
    assert [lake.step(reply)[4]["invalid_actions"] for reply in ("left", "4", "9" * 5000)] == [1, 2, 3]
    with pytest.raises(EsoptError, match="only Discrete or Text"):
        Gymnasium("Pendulum-v1")


def test_gymnasium_runs_a_text_environment_that_a_module_registers(needs):
    needs("Gymnasium")
    Path("echo.py").write_text(
        "import gymnasium\n"
        "class Echo(gymnasium.Env):\n"
        "    observation_space = action_space = gymnasium.spaces.Text(9)\n"
        "    def reset(self, seed=None, options=None):\n"
        "        super().reset(seed=seed)\n"
        "        return 'hello', {}\n"
        "    def step(self, action):\n"
        "        return 'bye', float(action == 'hello'), True, False, {}\n"
        "gymnasium.register('Echo-v0', Echo)\n"
    )
    sys.path.insert(0, ".")
    echo = Gymnasium("echo:Echo-v0")
    assert [(echo.reset(seed=0)[0], echo.step(reply)[4]["success"]) for reply in ("hello", "hi")] == [
        ("hello", True),
        ("hello", False),
    ]


def test_a_missing_library_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "textarena", None)
    with pytest.raises(EsoptError, match="pip install textarena"):
        TextArena("GuessTheNumber-v0")
