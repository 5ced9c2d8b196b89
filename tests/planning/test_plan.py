"""`esopt plan` against measured rows, against the real scheduler's counts, and as a user meets it."""

import functools
from dataclasses import replace
from pathlib import Path

import pytest

import esopt
from benchmarks.counted import H100_GB, count
from esopt import EsoptError
from esopt.cli import main
from experiments.command import ROOT
from experiments.efficiency import cells, models
from experiments.efficiency.protocol import SCALES
from experiments.efficiency.scripts import ScriptedTask

H100_ROWS = {(r["workload"], r["contender"]): r for r in esopt.read_rows(ROOT / "results/efficiency/paper.csv")}


@pytest.fixture(scope="module")
def shape(tmp_path_factory):
    """A folder with a config and a tokenizer, and no weights."""

    @functools.cache
    def folder(name):
        models.shape(name).save_pretrained(path := tmp_path_factory.mktemp("shape"))
        models._stand_in_tokenizer(1024).save_pretrained(path)
        return str(path)

    return folder


@pytest.fixture
def plan_of(shape):
    def plan(workload, contender):
        task = ScriptedTask([workload.script], workload.problems)
        config = cells.configure(workload, contender, task)
        config.model.name, config.batch = shape(workload.model), esopt.BatchConfig(cache_gb=workload.cache_gb)
        return esopt.plan(config, gpu_gb=workload.memory_gb or H100_GB, reply_tokens=4096, task=task)

    return plan


@pytest.mark.parametrize(
    "cell",
    [
        ("sudoku", "shared"),
        ("sudoku", "independent"),
        ("decode_16x16", "shared"),
        ("math_part", "shared"),
        ("27B", "shared"),
        ("memory_8_layers", "grpo"),
    ],
    ids="-".join,
)
def test_seconds_are_within_a_factor_of_two_of_an_h100s(plan_of, cell):
    assert 0.5 < plan_of(SCALES["paper"][cell[0]], cell[1]).costs[1].seconds / float(H100_ROWS[cell]["seconds"]) < 2


@pytest.mark.parametrize("workload", ["memory_4_layers", "memory_8_layers"])
def test_grpos_memory_is_that_of_an_h100(plan_of, workload):
    measured = float(H100_ROWS[workload, "grpo"]["peak_memory_bytes"])
    assert plan_of(SCALES["paper"][workload], "grpo").memory[1] == pytest.approx(measured, rel=0.15)


@pytest.mark.parametrize(
    ("name", "members", "most_gb"),
    [("sudoku", 4, 14), ("sudoku_12gb", 2, 11.5), ("27B", 8, 62), ("math_part_24gb", 16, 23.5)],
)
def test_the_scheduler_keeps_to_its_targets_and_the_plan_foresees_it(plan_of, name, members, most_gb):
    workload = replace(SCALES["paper"][name], members=members)
    counted = count(workload)
    assert counted["estimated_peak_bytes"] < most_gb * 1e9
    assert plan_of(workload, "low_rank").memory[1] == pytest.approx(counted["estimated_peak_bytes"], rel=0.15)
    if name != "math_part_24gb":  # the rules at the top of each prompt are computed about once for each member
        assert counted["computed_tokens"] < 565 * 15 * members * workload.problems


def test_the_command_says_what_fits_and_what_would(shape, capsys):
    def plan(*words, model="4B"):
        assert main(["plan", f"model.name={shape(model)}", "task=sudoku", "sampling.max_tokens=8", *words]) == 0
        return capsys.readouterr().out

    assert "8.4 GB of weights" in (text := plan("gpu_gb=12")) and "It fits." in text and "Estimates" in text
    assert "would fit with: model.dtype=bfloat16" in plan("gpu_gb=12", "model.dtype=float32")
    assert "engine=vllm vllm.tensor_parallel_size=4 on 4 GPUs" in plan("gpu_gb=24", model="27B")
    assert "fewest GPUs   2" in (text := plan("gpu_gb=80", "method=grpo")) and "would fit with: on 2 GPUs" in text
    assert "It fits." in plan("gpu_gb=80", "method=grpo", "gpus=2")
    assert "no number is enough" in plan("gpu_gb=24", "method=ppo")


def test_train_refuses_what_does_not_fit_before_it_looks_for_weights(shape, train):
    with pytest.raises(EsoptError, match=r"needs at least 1\d\.\d GB, and the machine has 14.0 GB.*dtype=bfloat16"):
        train(f"model.name={shape('4B')}", "batch.memory_gb=14")
    assert not Path("run").exists()


def test_a_measured_plan_goes_by_real_replies_and_leaves_nothing(arguments):
    config = esopt.configure(
        *arguments, "es.population=64", "sampling.max_tokens=300", "sampling.stop=[a,b,c,d,e,f,g,h]"
    )
    guessed, measured = esopt.plan(config), esopt.plan(config, measure=True)
    assert "replies of 8 to 300 tokens" in guessed.basis and "as measured" in measured.basis
    assert guessed.memory[0] < measured.memory[0] == measured.memory[1] < guessed.memory[1]
    assert not any(Path().iterdir())


@pytest.mark.parametrize(
    "wrong", [{"gpu_gb": "a"}, {"gpu_gb": -1}, {"gpus": 1.5}, {"measure": "yes"}, {"measure": True, "gpu_gb": 8}]
)
def test_wrong_keys_are_named(arguments, wrong):
    with pytest.raises(EsoptError, match=next(iter(wrong))):
        esopt.plan(esopt.configure(*arguments), **wrong)
