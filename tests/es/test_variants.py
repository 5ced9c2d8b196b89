"""Each variant of the rule, on weights alone."""

import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from esopt import ES, ESConfig, EsoptError, Member, Update
from esopt.es.selection import select
from esopt.es.shaping import ranks
from esopt.es.weights import Weights
from tests.support import tiny
from tests.support.documents import blocks
from tests.support.reference import noise_of

SHAPES = {"embed.weight": (6, 4), "layers.0.mlp.weight": (5, 4), "layers.0.norm.weight": (4,)}


def zeros(dtype=torch.float32):
    return Weights({name: torch.zeros(shape, dtype=dtype) for name, shape in SHAPES.items()}, Path())


def flat(tensors):
    return torch.cat([tensor.float().flatten() for tensor in tensors.values()])


def plain_strategy(config):
    return ES(config, 1)


def momentum(config):
    exec(blocks("strategies.md", "python")[0], names := {})
    return names["Momentum"](config, 1, 0)


@pytest.mark.parametrize("noise", ["shared", "independent", "low_rank"])
@pytest.mark.parametrize(
    ("strategy", "settings"),
    [
        (plain_strategy, {"shaping": "rank"}),
        (plain_strategy, {"shaping": "signs:above_median"}),
        (plain_strategy, {"mirrored": True}),
        (plain_strategy, {"anchor": 0.01}),
        (plain_strategy, {"parameters": "matrices"}),
        (plain_strategy, {"parameters": ["embed.*", "*.norm.*"], "mirrored": True, "shaping": "rank"}),
        (momentum, {}),
    ],
)
def test_each_variant_estimates_a_known_gradient(strategy, settings, noise, monkeypatch):
    Path("signs.py").write_text(
        "def above_median(r):\n    return [1 if x > sorted(r)[len(r) // 2] else -1 for x in r]\n"
    )
    monkeypatch.syspath_prepend(".")
    monkeypatch.setattr("esopt.es.strategy.MIN_TABLE_SIZE", 256)
    config = ESConfig(population=48, noise=noise, **settings)
    es, weights, generator = strategy(config), zeros(), torch.Generator().manual_seed(0)
    gradient = {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}
    for _ in range(12):
        rewards = [sum((noise_of(m, n, g.shape) * g).sum().item() for n, g in gradient.items()) for m in es.ask()]
        weights.apply(es.tell(rewards))
    trained = select(config.tensors, SHAPES)
    assert [name for name, tensor in weights.tensors.items() if tensor.any()] == trained
    expected = {name: tensor * (name in trained) for name, tensor in gradient.items()}
    assert torch.cosine_similarity(flat(weights.tensors), flat(expected), dim=0) > 0.85


@pytest.mark.parametrize("shaping", ["z_score", "rank"])
def test_the_update_does_not_depend_on_the_rewards_scale(shaping):
    generator = random.Random(0)
    for _ in range(20):
        rewards, scale = [generator.random() for _ in range(6)], 10.0 ** generator.randint(-200, 90)
        plain, scaled = (
            [coefficient for _, coefficient in ES(ESConfig(population=6, shaping=shaping), 1).tell(given).terms]
            for given in (rewards, [reward * scale for reward in rewards])
        )
        assert scaled == pytest.approx(plain, rel=1e-9) and any(plain)


@pytest.mark.parametrize("shaping", ["z_score", "rank"])
@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_differences_that_are_only_rounding_give_no_update(shaping, scale):
    update = ES(ESConfig(population=3, shaping=shaping), 1).tell([(0.1 + 0.2) * scale, 0.3 * scale, 0.3 * scale])
    assert [coefficient for _, coefficient in update.terms] == [0, 0, 0]


def test_equal_rewards_share_a_rank():
    assert ranks([5, 1, 5, 900]) == pytest.approx([0, -(2**0.5), 0, 2**0.5])


@pytest.mark.parametrize("noise", ["shared", "independent", "low_rank"])
def test_a_mirrored_pair_moves_the_weights_towards_its_better_member(noise):
    es, weights = ES(ESConfig(population=2, mirrored=True, noise=noise, alpha=0.5), 1), zeros()
    plus, minus = es.ask()
    weights.apply(es.tell([0, 1]))
    for name, tensor in weights.tensors.items():
        assert torch.equal(noise_of(minus, name, tensor.shape), -noise_of(plus, name, tensor.shape))
        assert torch.equal(tensor, 0.5 * noise_of(minus, name, tensor.shape))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_anchor_pulls_back_by_its_share_and_loses_nothing_to_rounding(dtype):
    weights, member = Weights({"w": torch.ones(50, dtype=dtype)}, Path()), Member(1, 1.0)
    weights.apply(Update([(member, 1.0)], anchor=0.0))
    for _ in range(300):  # each pull is far below what bfloat16 can hold
        weights.apply(Update([], anchor=1e-3))
    expected = 1 + noise_of(member, "w", (50,)) * 0.999**300
    torch.testing.assert_close(weights.tensors["w"], expected.to(dtype), atol=1e-4, rtol=2**-7 * (dtype.itemsize == 2))


def test_an_anchor_that_comes_too_late_is_refused():
    weights, step = zeros(), Update([(Member(1, 1.0), 1.0)])
    weights.apply(step)
    with pytest.raises(EsoptError, match="first update must have one"):
        weights.apply(replace(step, anchor=0.1))


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5", "gpt2", "mixtral"])
def test_matrices_are_those_of_the_layers(architecture):
    shapes = {name: tensor.shape for name, tensor in tiny.model(architecture).named_parameters()}
    others = ("embed", "wte", "wpe", "lm_head", "norm", "ln_", "bias", "conv1d", "A_log", "merger")
    assert select("matrices", shapes) == [name for name in shapes if not any(word in name for word in others)]


def test_a_pattern_that_matches_nothing_is_refused():
    with pytest.raises(EsoptError, match=r"\*\.attn\.\* matches no tensor"):
        select(("*.mlp.*", "*.attn.*"), SHAPES)
