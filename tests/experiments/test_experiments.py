from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers

import esopt
from analysis import memory_figures
from analysis.data import read, where
from analysis.quickstart import seconds_to_goal
from esopt import read_rows
from experiments.command import ROOT
from experiments.efficiency import cells, contenders, models, scripts, study
from experiments.efficiency.protocol import SCALES, Workload
from tests.support.cells import run_experiment_here


@pytest.mark.slow
def test_contenders_do_the_same_work(monkeypatch):
    """The command gives each cell a process, which is slow, so it measures only one here."""
    short, long = (partial(scripts.fresh_prompts, prompt_words=16, reply=reply) for reply in (2, 12))
    workloads = {
        "sudoku": Workload("tiny", 3, 1, partial(scripts.sudoku, static_first=True), timed_members={"reference": 2}),
        "math": Workload("tiny", 2, 2, partial(scripts.math_like, longest=16), ("reference", "shared"), warm_up=short),
        "decode": Workload("tiny", 2, 2, long, ("shared",), shorter=short),
        "memory": Workload("tiny", 2, 1, partial(scripts.sudoku, turns=1), ("ppo",)),
        "latency": Workload("tiny", 16, 2, None, ("grpo",), latency=0.01),
    }
    monkeypatch.setitem(SCALES, "desk", workloads)
    run_experiment_here("efficiency", f"out={Path.cwd()}", "workloads=decode", monkeypatch=monkeypatch)
    rows = {(row["workload"], row["contender"]): row for row in read_rows(Path("desk.csv"))}
    monkeypatch.chdir(ROOT)
    for name, contender in [cell for cell, row in rows.items() if row["status"] == "not measured"]:
        rows[name, contender] = cells._measure(workloads[name], contender, "cpu")
    for workload in ("sudoku", "math"):
        work = {(row["prompt_tokens"], row["generated_tokens"]) for (name, _), row in rows.items() if name == workload}
        assert len(work) == 1
    shared, reference, inference = (rows["sudoku", name] for name in ("shared", "reference", "inference"))
    assert int(shared["generated_tokens"]) == 3 * 15 * 8
    assert 650 < int(shared["prompt_tokens"]) / (3 * 15) < 750
    assert float(rows["decode", "shared"]["step_ms"]) and int(rows["memory", "ppo"]["generated_tokens"]) == 2 * 8
    assert int(rows["latency", "grpo"]["generated_tokens"]) == 4 * 2 * 3 * 4
    assert shared["computed_tokens"] == inference["computed_tokens"]
    assert int(shared["computed_tokens"]) < 0.6 * int(reference["computed_tokens"])


def test_a_users_own_study_is_measured_and_drawn(model_folder, monkeypatch):
    words = [f"model={model_folder()}", "task=clues", "horizons=2,1", "populations=2", "methods=es,grpo", "rows=1"]
    monkeypatch.setattr(study, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))  # a process each is slow
    run_experiment_here(
        "efficiency", *words, "settings=es.batch=3 rl.kl=0.1", f"out={(folder := Path.cwd())}", monkeypatch=monkeypatch
    )
    rows = read(folder / "study.csv")
    by_horizon = where(rows, axis="horizon")[["method", "horizon", "turns"]].to_numpy().tolist()
    assert by_horizon == [["es", 1, 6], ["grpo", 1, 6], ["es", 2, 12], ["grpo", 2, 12]]
    grpo = where(rows, method="grpo").iloc[0]
    assert grpo["optimizer_bytes"] == 4 * grpo["weight_bytes"]  # two moments, a gradient and the base model
    assert len(memory_figures.against(rows, "horizon").axes[0].lines) == 2
    assert memory_figures.by_method(rows) and not memory_figures.against(rows, "model")
    assert len(memory_figures.time_for_memory(rows, pd.DataFrame()).axes) == 1


def test_the_time_to_the_goal_lies_between_two_evaluations():
    curve = pd.DataFrame({"seconds": [0, 10, 20, 30], "success": [0.4, 0.8, 1.0, 0.7]})
    assert seconds_to_goal(curve) == pytest.approx(15) and seconds_to_goal(curve[:2]) is None


@pytest.mark.parametrize(("name", "count"), [("4B", 4_205_751_296), ("27B", 26_895_998_464)])
def test_the_shapes_are_the_published_ones(name, count):
    with torch.device("meta"):
        assert transformers.AutoModelForCausalLM.from_config(models.shape(name)).num_parameters() == count


def test_every_token_of_a_published_shape_decodes_to_text_of_its_own():
    tokenizer = models._stand_in_tokenizer(248_320)
    assert len({tokenizer.decode([token]) for token in range(300, 248_320, 997)}) == 249


def test_the_reference_replies_as_the_engine_does_on_the_same_weights():
    model, tokenizer = models.load("tiny", "cpu", fixed_lengths=True)
    prompts = [next(scripts.fresh_prompts(seed, 5 + 9 * seed, 1))[0] for seed in range(3)]
    replies = [
        esopt.complete(
            contenders.make(name, model, tokenizer, esopt.BatchConfig()),
            [None] * 3,
            prompts,
            esopt.SamplingConfig(6, 0),
        )
        for name in ("reference", "shared")
    ]
    assert replies[0] == replies[1]
