"""Episodes through real worker processes, and what happens when environments misbehave."""

import random
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import esopt
from esopt import ES, ESConfig, GymConfig, SamplingConfig
from esopt.tasks import Problem
from esopt.tasks.episode import Ending
from tests.support import ENVS
from tests.support.reference import model_of

SAMPLING = SamplingConfig(max_tokens=6, temperature=0)
PROBLEMS = [Problem("train", seed) for seed in range(4)]


@pytest.fixture
def play(load):
    def run(env, engine=None, sampling=SAMPLING, problems=PROBLEMS, members=(None,), skill="", **settings):
        task = esopt.make_task(GymConfig(env=f"{ENVS}:{env}", **{"processes": 1} | settings))
        with task.environments() as environments:
            run.rollout = esopt.Rollout(engine or load(), task, environments, sampling)
            run.rollout.skill = skill
            return [episode for row in run.rollout.play(members, problems, seed=0) for episode in row]

    return run


def prompts(play, episode):
    return [play.rollout.engine.chat.tokenizer.decode(list(turn.prompt)) for turn in episode.turns]


def alive(pattern):
    pids = [int(file.name.split("-")[1]) for file in Path().glob(pattern)]
    assert pids
    time.sleep(0.2)
    return [pid for pid in pids if psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE]


def test_an_episode_is_a_conversation_and_its_reward_is_the_sum(play):
    episode = play("Letters", args={"bonus": 1.0}, skill="Be brief.")[1]
    assert prompts(play, episode)[1] == (
        "<|im_start|>system\nBe brief.<|im_end|><|im_start|>user\nProblem 1.<|im_end|>"
        f"<|im_start|>assistant\n{episode.turns[0].reply}<|im_end|>"
        "<|im_start|>user\nTurn 1.<|im_end|><|im_start|>assistant\n"
    )
    assert episode.reward == sum(turn.reward for turn in episode.turns) >= 2


def test_tools_and_tool_messages_reach_the_template(play):
    first, second = prompts(play, play("Tools")[0])
    assert "calculator" in first and "42" not in first
    assert "calculator" in second and "<|im_start|>tool\n42" in second


def test_a_suffix_follows_only_the_newest_observation(play):
    first, second = prompts(play, play("GlobalDice")[0])
    assert "Problem 0.\n\nYour move." in first
    assert "Again." in second and "Your move." not in second


def test_reseeding_the_global_generators_affects_nobody_else(play):
    random.seed(99)
    before = random.getstate()
    for episode in play("GlobalDice", args={"turns": 3}):
        own, own_numpy = random.Random(episode.problem.seed), np.random.RandomState(episode.problem.seed)
        assert [turn.observation for turn in episode.turns[1:]] == [
            f"{own.random()} {own_numpy.random()}" for _ in "12"
        ]
    assert random.getstate() == before


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5"])
@pytest.mark.parametrize("thinking", [False, True])
def test_a_template_that_rewrites_earlier_turns_uses_no_stale_cache(play, load, architecture, thinking):
    engine, members = load(architecture), ES(ESConfig(population=2, sigma=0.05), 1).ask()
    sampling = replace(SAMPLING, thinking=thinking)
    episodes = play("Letters", engine, sampling, PROBLEMS[:1], members, args={"turns": 4})
    for episode, member in zip(episodes, members, strict=True):
        last = prompts(play, episode)[-1]
        assert last.count("<think>") == 1 and last.endswith("<think>" if thinking else "</think>")
        model = model_of(engine, member)
        for turn in episode.turns:  # the recorded tokens are the sampled ones, on the recorded prompt
            logits = model(torch.tensor([[*turn.prompt, *turn.tokens]])).logits[0, len(turn.prompt) - 1 : -1]
            assert logits.argmax(-1).tolist() == turn.tokens
    tail = engine.chat.rewritten_tail(thinking)
    once = sum(len(e.turns[-1].prompt) + e.generated_tokens + 3 * tail for e in episodes)
    assert play.rollout.computed_tokens <= once  # the unchanged prefix was not computed twice


def test_budgets_end_an_episode_and_keep_its_reward(play):
    long = {"turns": 50, "bonus": 1.0}
    for settings in ({"horizon": 3}, {"sampling": replace(SAMPLING, max_turns=3)}):
        episode = play("Letters", args=long, **settings)[0]
        assert (episode.ending, len(episode.turns)) == (Ending.TURN_BUDGET, 3)
        assert episode.reward >= 3
    episode = play("Letters", sampling=replace(SAMPLING, max_episode_tokens=15), args=long)[0]
    assert (episode.ending, episode.generated_tokens) == (Ending.TOKEN_BUDGET, 15)


def test_an_overflowing_observation_ends_only_its_episode(play):
    episodes = play("Overflowing")
    assert [episode.ending for episode in episodes] == [Ending.CONTEXT, Ending.DONE] * 2
    assert episodes[0].reward == 0 and "4,096" in episodes[0].error


@pytest.mark.parametrize("how", ["raise", "nan", "crash", "offline"])
def test_a_passing_failure_is_retried_and_leaves_no_mark(play, how):
    flaky, sound = play("Faulty", args={"how": how, "once": True}), play("Letters")
    assert Path("failed-0").exists()
    assert [(e.ending, e.reward, e.turns) for e in flaky] == [(e.ending, e.reward, e.turns) for e in sound]


@pytest.mark.parametrize(
    ("how", "ending", "cause"),
    [
        ("raise", Ending.EXCEPTION, "cannot parse that"),
        ("exit", Ending.EXCEPTION, "SystemExit"),
        ("crash", Ending.EXCEPTION, "died"),
        ("nan", Ending.INFRASTRUCTURE, "was nan"),
        ("none", Ending.INFRASTRUCTURE, "was None"),
        ("offline", Ending.INFRASTRUCTURE, "no verdict"),
    ],
)
def test_a_recurring_failure_is_put_down_to_the_reply_or_the_machinery(play, how, ending, cause):
    episodes = play("Faulty", args={"how": how})
    assert [episode.ending for episode in episodes] == [ending, Ending.DONE] * 2
    assert cause in episodes[0].error
    assert Path("closed-1").exists() and (how == "crash" or Path("closed-0").exists())


def test_an_exception_that_also_hits_a_known_good_episode_is_the_machinery(load):
    task = esopt.make_task(GymConfig(env=f"{ENVS}:Outage", processes=1))
    with task.environments() as environments:
        rollout = esopt.Rollout(load(), task, environments, SAMPLING)
        assert rollout.play([None], PROBLEMS[:1], 0)[0][0].ending is Ending.DONE
        Path("outage").touch()
        assert rollout.play([None], PROBLEMS[1:2], 0)[0][0].ending is Ending.INFRASTRUCTURE


def test_failing_does_not_pay_where_rewards_are_negative(play):
    failed, *others = play("Faulty", args={"how": "raise", "every": 4, "bonus": -3.0})
    assert failed.reward == min(episode.reward for episode in others) < 0
    assert play("Faulty", args={"how": "raise"}, failure_reward=-7.0)[0].reward == -7


@pytest.mark.parametrize("how", ["hang", "deaf"])
@pytest.mark.slow
def test_a_step_that_never_returns_is_stopped_and_leaves_no_process(play, how):
    earlier = set(psutil.Process().children(recursive=True))  # such as another test's fork server
    episodes = play("Faulty", problems=PROBLEMS[:2], args={"how": how}, timeout=0.3)
    assert [episode.ending for episode in episodes] == [Ending.TIMEOUT, Ending.DONE]
    assert not alive("child-*")
    assert set(psutil.Process().children(recursive=True)) <= earlier


def test_a_slow_environment_does_not_hold_up_generation(play):
    episodes = play("Waiting", problems=PROBLEMS[:2], processes=2, slow=True, timeout=10)
    assert [episode.ending for episode in episodes] == [Ending.DONE] * 2


def test_batches_do_not_depend_on_timing(play, load):
    def batches(processes):
        engine, record = load(rows=3), []
        logits = engine.network.logits
        engine.network.logits = lambda chunks, cache: record.append([c.tokens for c in chunks]) or logits(chunks, cache)
        problems = [Problem("train", seed) for seed in range(12)]
        play("Jittery", engine, SamplingConfig(max_tokens=30, stop=list("abcdefgh")), problems, processes=processes)
        return record

    assert batches(1) == batches(3)


def test_rewards_are_computed_on_a_main_thread(load):
    Path("rows.csv").write_text("prompt,answer\nWho?,007\nWhat?,7\n")
    files = {"train": "rows.csv", "eval": "rows.csv", "held_out": 0}
    task = esopt.make_task(esopt.PromptsConfig(**files, reward=f"{ENVS}:on_main_thread"))
    with task.environments() as environments:
        [episodes] = esopt.Rollout(load(), task, environments, SAMPLING).play([None], PROBLEMS[:2], 0)
    assert [(episode.reward, episode.success) for episode in episodes] == [(1, 1), (0, 0)]
