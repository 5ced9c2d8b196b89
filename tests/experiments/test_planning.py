"""Every cell at the paper's scale can run on the paper's hardware, by the arithmetic of `esopt plan`."""

from importlib import import_module

import pytest
import torch
import transformers

from esopt import EsoptError
from experiments.planning import plan
from experiments.planning.shapes import SHAPES
from tests.support.cells import run_experiment_here

EXPERIMENTS = ("sudoku", "math_docvqa", "webarena", "heuristics", "es_at_scale", "evolving_rl", "fair_evaluation")


@pytest.fixture
def plan_of(monkeypatch):
    def make(name, *arguments):
        made = []
        monkeypatch.setattr(
            import_module("experiments.planning"), "print", lambda found, **_: made.append(found), raising=False
        )
        monkeypatch.setattr(plan, "gpus", lambda: 0)
        run_experiment_here(name, "scale=paper", "plan=true", *arguments, monkeypatch=monkeypatch)
        return made[0]

    return make


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_every_cell_fits_four_and_eight_h100s(plan_of, name):
    plans = [plan_of(name, f"gpus={count}") for count in (4, 8)]
    for made in plans:
        assert made.every and set(made.models) <= SHAPES.keys()
        assert [cell for own in made.estimates.values() for cell, e in own.items() if e.fewest_gpus > made.gpus] == []
    four, eight = (sum(estimate.hours for estimate in made.every) for made in plans)
    assert 0.45 * four < eight < four and "H100-hours" in str(plans[0])


def test_a_sudoku_run_costs_what_was_measured(plan_of):
    made = plan_of("sudoku", "tables=horizons", "methods=esopt,grpo_a", "horizons=15", "gpus=1")
    es, grpo = made.every
    assert es.hours == pytest.approx(100 * 179 / 3600, rel=0.25) and es.fewest_gpus == 1 < grpo.fewest_gpus
    with pytest.raises(EsoptError, match="1 cells do not fit 1 of these GPUs"):
        made.check()


def test_what_a_grid_lacks_is_named_before_it_starts(plan_of, monkeypatch, tmp_path):
    def gated(name):
        raise OSError("You need a token.")

    made = plan_of("math_docvqa", f"runs={tmp_path}", "methods=es")
    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", gated)
    with pytest.raises(EsoptError, match=r"Qwen3\.5-4B: You need a token"):
        made.check()
    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", SHAPES.get)
    with pytest.raises(EsoptError, match=r"train\.jsonl"):
        made.check()


@pytest.mark.parametrize(
    ("name", "count"), [("Qwen/Qwen2.5-7B-Instruct", 7.61), ("meta-llama/Llama-3.1-8B-Instruct", 8.03)]
)
def test_the_largest_trained_shapes_have_their_published_sizes(name, count):
    with torch.device("meta"):
        assert transformers.AutoModelForCausalLM.from_config(SHAPES[name]).num_parameters() / 1e9 == pytest.approx(
            count, abs=0.01
        )
