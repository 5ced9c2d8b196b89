import math
import subprocess
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest
import torch

import esopt
from esopt import read_rows
from esopt.tasks.episode import Episode, Turn
from experiments.command import ROOT
from experiments.rehearsal.sizes import shrunk
from experiments.sudoku import probes
from experiments.sudoku.protocol import METHODS, SCALES
from experiments.sudoku.starting_model import Recipe
from experiments.sudoku.tables import Tables, useful_horizons
from tests.support import tiny
from tests.support.cells import run_experiment_here


def run(*arguments):
    return subprocess.run([sys.executable, "-m", *arguments], cwd=ROOT, check=True, capture_output=True, text=True)


@pytest.mark.slow
def test_a_small_grid_feeds_the_notebooks_and_runs_nothing_twice(monkeypatch):
    desk, recipes = (
        shrunk(SCALES["desk"], {"task.puzzles": 16, "eval.episodes": 16}),
        {"sudoku-16": Recipe(16, 1, 100, 4)},
    )
    small = {"models": (*recipes,), "recipes": recipes, "noises": ("shared",), "horizons": (1,)}
    monkeypatch.setitem(SCALES, "desk", replace(desk, **small, candidates={"esopt": desk.candidates["esopt"]}))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # as the experiment does, but so that it is undone
    here = Path.cwd()
    command = ["sudoku", f"runs={here / 'runs'}", f"out={here / 'sudoku'}"]
    run_experiment_here(*command, monkeypatch=monkeypatch)
    rows = read_rows(Path("sudoku/desk/horizons.csv"))
    assert {row["method"] for row in rows} == {*METHODS, "base_greedy"}
    starts = {
        row["success"]
        for row in rows
        if (row["model"], row["generation"]) == ("sudoku-16", "0") and row["method"] != "base_greedy"
    }
    assert len(starts) == 1  # every method meets the same test
    assert all(row["hardware"] and row["commit"] for row in rows)

    written = {path: path.stat().st_mtime_ns for path in Path("runs").rglob("*.json*")}
    run_experiment_here(*command, "tables=horizons", "methods=esopt", "seeds=0,1", monkeypatch=monkeypatch)
    assert written == {path: path.stat().st_mtime_ns for path in written}
    more = read_rows(Path("sudoku/desk/horizons.csv"))
    assert [row for row in more if row not in rows] == [row for row in more if row["seed"] == "1"] != []
    assert all(row in more for row in rows)

    run("analysis", f"results={here}")
    [line] = [line for line in Path("sudoku/tables/desk_success.md").read_text().splitlines() if "ESOpt" in line]
    assert line.count("n=2)") == 2
    assert "| 53.13 | not run |" in Path("sudoku/tables/paper_success.md").read_text()
    for name in ("success", "learning_curves", "landscapes", "variance", "success_by_flops", "success_by_seconds"):
        assert Path(f"sudoku/figures/desk_{name}.pdf").exists() and Path(f"sudoku/figures/desk_{name}.png").exists()


@pytest.fixture
def paper(monkeypatch):
    monkeypatch.chdir(ROOT)
    return Tables(SCALES["paper"], METHODS)


def test_the_paper_grid_has_the_published_settings(paper):
    cells = {(c.labels["model"][-3:], c.labels["method"], c.labels["horizon"]): c for c in paper.horizons((5, 10, 15))}
    sigmas = {"esopt": (1e-3, 2.5e-4), "vanilla_es": (1e-3, 1e-3), "esopt_sigma_to_zero": (1e-3, 0)}
    longest = {"esopt": (7e-4, 5e-4), "vanilla_es": (5e-4, 5e-4), "esopt_sigma_to_zero": (7e-4, 0)}
    assert len(cells) == 3 * 8
    for (_, method, horizon), cell in cells.items():
        config = esopt.configure(*cell.arguments)
        sampling, es, rl = config.sampling, config.es, getattr(config, "rl", None)
        assert (config.model.name, config.task.horizon) == (cell.labels["model"], horizon)
        assert (config.task.size, config.task.puzzles, config.task.end_early, config.eval.episodes) == (
            9,
            32,
            False,
            96,
        )
        assert (sampling.temperature, sampling.top_p, sampling.top_k) == (0.7, 0.8, 20)
        assert (sampling.presence_penalty, sampling.max_tokens, sampling.thinking) == (1.5, 64, False)
        if method in sigmas:
            assert (es.sigma, es.sigma_end) == (longest if horizon == 15 else sigmas)[method]
            assert (es.population, es.batch, es.generations, es.alpha, es.noise) == (32, 32, 100, 5e-4, "independent")
        elif method != "base":
            assert (config.method, rl.temperature) == (method.partition("_")[0], 0.7 if method == "grpo_a" else 1)
            assert (rl.group, rl.batch, rl.learning_rate, rl.clip, rl.kl) == (8, 32, 1e-6, 0.2, 1e-3)

    table_6 = [esopt.configure(*cell.arguments) for cell in paper.populations(15)]
    assert {(c.model.name[-2:], c.es.population) for c in table_6} == set(product(("4B", "9B"), (8, 16)))
    assert {(c.es.sigma, c.es.sigma_end, c.es.alpha, c.es.batch) for c in table_6} == {(5e-4, 5e-4, 5e-4, 8)}


def test_tuning_gives_every_method_as_many_tries_and_sees_no_test_puzzle(monkeypatch):
    monkeypatch.chdir(ROOT)
    tables = Tables(SCALES["desk"], METHODS, {"sudoku-64": Path("model")})
    cells = tables.tuning(4)
    assert [sum(c.labels["method"] == m for c in cells) for m in ("esopt", "ppo", "grpo_a", "grpo_b")] == [9] * 4
    assert {esopt.configure(*cell.arguments).eval.split for cell in cells + tables.starting(range(1, 3))} == {
        "validation"
    }
    # The last generation decides, not the first.
    tables.tune([cell.labels | {"success": s} for i, cell in enumerate(cells) for s in (i % 9 == 1, "", i % 9 == 4)])
    assert tables.tuned == {method: candidates[4] for method, candidates in SCALES["desk"].candidates.items()}


def test_horizons_are_neither_too_easy_nor_too_hard():
    scores = [{"horizon": horizon, "success": 0.8**horizon} for horizon in range(1, 20)]
    assert useful_horizons(scores) == (2, 7, 13)


def test_total_variance_is_the_trace_of_the_covariance():
    generator = torch.Generator().manual_seed(0)
    rewards, scores = torch.rand(50, generator=generator), torch.randn(50, 7, generator=generator) + 1
    found = probes.total_variance(rewards.tolist(), (list(score.split(4)) for score in scores))
    assert found["variance"] == pytest.approx(((rewards - rewards.mean())[:, None] * scores).T.cov().trace().item())


def test_the_score_function_is_the_slope_of_the_replies_log_probability():
    model, episode = tiny.model("llama").double(), Episode(0, esopt.Problem("train", 0), 0)
    episode.turns = [Turn("", [1, 2, 3], tokens=[4, 5]), Turn("", [9, 8], tokens=[7])]

    def log_probability():
        pairs = (([1, 2, 3], 4), ([1, 2, 3, 4], 5), ([9, 8], 7))
        return sum((model(torch.tensor([ids])).logits[0, -1] / 0.5).log_softmax(0)[next].item() for ids, next in pairs)

    gradient = probes.score_function(model, episode, temperature=0.5)
    before, step = log_probability(), 1e-6
    for tensor, slope in zip(model.parameters(), gradient, strict=True):
        tensor.data += step * slope
    assert math.isclose(log_probability() - before, step * sum(g.square().sum() for g in gradient), rel_tol=0.02)
