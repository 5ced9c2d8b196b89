"""Reward functions in the conventions of esopt, TRL and verl."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import esopt
from esopt import EsoptError, Problem
from esopt.cli import main
from esopt.tasks.environments.hosts import InlineHost
from esopt.tasks.environments.sessions import Environments
from esopt.text.replies import ReplyFormat
from esopt.usercode.importing import import_named
from tests.support.documents import blocks

REWARDS = "tests.support.rewards"
ASKED, GOLD = {"role": "user", "content": "What is 6 * 7?"}, {"role": "assistant", "content": "42"}
ROW = {"prompt": "What is 6 * 7?", "answer": "42", "kind": "math"}


def task_of(reward, *rows, **settings):
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows or [ROW])))
    name = reward if ":" in reward else f"{REWARDS}:{reward}"
    return esopt.make_task(esopt.PromptsConfig(train="rows.jsonl", eval="rows.jsonl", reward=name, **settings))


def graded(task, reply):
    _, reward, _, _, info = task.factory(Problem("eval", 0))().step(reply)
    return reward, info


def test_a_trl_function_gets_what_trl_gives_it():
    calls = import_named(f"{REWARDS}:spy", "task.reward").__globals__["calls"]
    task = task_of("spy", ROW, {"prompt": "Next.", "rare": 1})
    task.reply_format = ReplyFormat(special_tokens={0: "<pad>"})
    graded(task, "4<pad>2")
    expected = {"prompts": [ROW["prompt"]], "completions": ["42"], "answer": ["42"], "rare": [None]}
    assert calls[-1].items() >= expected.items() and "prompt" not in calls[-1]
    graded(task_of("spy", {"messages": [ASKED, GOLD]}), "41")
    expected = {"prompts": [[ASKED]], "completions": [[GOLD | {"content": "41"}]], "reference": ["42"]}
    assert calls[-1].items() >= expected.items()


def test_trl_s_own_functions_work():
    task = task_of("trl.rewards:think_format_reward", {"prompt": [ASKED]})
    assert [graded(task, reply)[0] for reply in ("<think>\nHm.\n</think>\n42", "42")] == [1, 0]


def test_a_list_is_weighted_and_each_function_is_logged():
    reward, info = graded(task_of("MIXED", reward_weights=[2, 1, 100, -3]), "42")
    assert reward == 2 + 0.5 - 1.5
    halves = {"reward/halves_2": 0.5, "reward/halves_4": 0.5, "reward/judged": 1}
    assert info == {"reward/exact": 1, "success": True} | halves
    assert graded(task_of("MIXED", ROW | {"kind": "code"}), "41")[0] == 2
    assert graded(task_of("only_code"), "42") == (None, {})


def test_verl_s_compute_score():
    row = {
        "prompt": [ASKED],
        "data_source": "sums",
        "reward_model": {"ground_truth": "42"},
        "extra_info": {"points": 3},
    }
    as_in_a_table = {key: json.dumps(value) if isinstance(value, dict) else value for key, value in row.items()}
    for given in (row, as_in_a_table):
        reward, info = graded(task_of("compute_score", given), "42")
        assert (reward, info["success"], info["reward/compute_score/source"]) == (3, True, 4)
    assert graded(task_of("short_compute_score", {"messages": [ASKED, GOLD]}), "42")[0] == 1


@pytest.mark.parametrize(
    ("reward", "cause"),
    [
        ("three", r"three\(prompt, completion, answer\) fits no convention"),
        ("pair", "fits no convention"),
        ("needs_solution", "line 1: missing .*'solution'. The columns are prompt, answer, kind"),
        ("reads_solution", "whose columns are prompt, answer, kind"),
        ("short_compute_score", "missing .*'ground_truth'"),
        ("scalar", "one reward for each completion"),
        ("text", "'good', which is no number"),
        ("ranks", "differently in a batch"),
        ("in_eights", "differently in a batch"),
        ("scheduled", r"trainer_state\.max_steps"),
        ("hidden", "fails on rows.jsonl"),
        ("MODEL_NAMES", "must be a list of functions"),
        ("[a:b,c:d]", "Put the functions in a list"),
    ],
)
def test_a_function_that_cannot_work_is_refused(reward, cause):
    with pytest.raises(EsoptError, match=cause):
        task_of(reward).check_rewards(Environments([InlineHost()]))


@pytest.mark.parametrize("reward", ["noisy", "picky", "MIXED"])
def test_a_function_that_is_random_or_raises_on_a_made_up_reply_is_accepted(reward):
    task = task_of(reward)
    task.check_rewards(Environments([InlineHost()]))
    assert graded(task, "42")[0] > 0


def test_the_refusal_comes_before_the_model_loads():
    task = task_of("MIXED", reward_weights=[1], processes=1)
    with pytest.raises(EsoptError, match=r"has 1 weights, but .* has 4 functions"):
        esopt.train(esopt.Config(task=task.config, model=esopt.ModelConfig("./absent")))


def test_a_function_gets_the_sampled_tokens_and_the_step(arguments):
    config = esopt.configure(*arguments)
    config.task, played = task_of("tokens_and_step", processes=1).config, []
    summary = esopt.train(config, lambda generation: played.append(generation.episodes[0][0]))
    assert [episode.reward - episode.generated_tokens for episode in played] == [0, 1000]
    assert 0 < summary.after.reward <= config.sampling.max_tokens


def test_the_page_on_data(model_folder):
    script, others = blocks("data.md", "python")
    Path("sums.py").write_text(script)
    prepare, train = map(shlex.split, blocks("data.md", "sh")[0].replace("\\\n", "").splitlines())
    subprocess.run([sys.executable, *prepare[1:]], check=True)
    assert main([*train[1:], f"model.name={model_folder()}", "task.processes=1"]) == 0
    last = esopt.read_rows(Path("runs/sums/train.csv"))[-1]
    logged = {key.rpartition("reward/")[2]: float(value) for key, value in last.items() if "reward/" in key}
    assert float(last["reward_mean"]) == pytest.approx(logged["correct"] + 0.2 * logged["brief"])
    Path("others.py").write_text(others)
    row = {"prompt": [ASKED, GOLD], "answer": "42"}
    assert [graded(task_of(f"others.py:{name}", row), "42")[0] for name in ("score", "compute_score")] == [1, 1]
