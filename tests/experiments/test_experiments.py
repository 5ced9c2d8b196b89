from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers

import esopt
from analysis import memory_figures
from analysis.data import read, where
from analysis.quickstart import race, seconds_to_goal, success_by_seconds
from esopt import read_rows
from experiments.command import ROOT
from experiments.efficiency import cells, contenders, models, scripts, study
from experiments.efficiency.protocol import SCALES
from tests.support.cells import run_experiment_here


@pytest.fixture
def experiment(monkeypatch):
    def run(name, *arguments):
        run_experiment_here(name, "scale=smoke", f"out={Path.cwd()}", *arguments, monkeypatch=monkeypatch)
        return read_rows(Path("smoke.csv"))

    return run


def test_contenders_do_the_same_work(experiment, monkeypatch):
    """The command gives each cell a process, which is slow, so it measures only one here."""
    rows = {(row["workload"], row["contender"]): row for row in experiment("efficiency", "workloads=decode")}
    monkeypatch.chdir(ROOT)
    for name, contender in [cell for cell, row in rows.items() if row["status"] == "not measured"]:
        rows[name, contender] = cells._measure(SCALES["smoke"][name], contender, "cpu")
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


def test_the_quickstart_is_timed_as_a_command_and_drawn(monkeypatch):
    folders = [f"out={Path('results/quickstart').absolute()}", f"runs={Path('runs').absolute()}"]
    run_experiment_here("quickstart", "scale=smoke", "seeds=4", *folders, monkeypatch=monkeypatch)
    rows = read(Path("results/quickstart/smoke/race.csv"))
    before, after = rows.to_dict("records")
    assert (before["generation"], after["seed"], after["episodes"]) == (0, 4, 2) and after["commit"]
    assert after["command_seconds"] > after["seconds"] > 0 and after["drift"] >= 0
    assert race(rows).rows[0]["Method"] == "ES" and len(success_by_seconds(rows).axes) == 2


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
