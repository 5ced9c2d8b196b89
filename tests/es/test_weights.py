import logging
from pathlib import Path

import pytest
import torch

from esopt import ES, ESConfig
from esopt.es import memory
from esopt.es.weights import Weights
from tests.support.reference import noise_of

KINDS = pytest.mark.parametrize("noise", ["shared", "independent"])


def make(dtype):
    generator = torch.Generator().manual_seed(0)
    tensors = {"matrix": torch.randn(40, 25, generator=generator) * 0.02, "gain": torch.ones(41)}
    return Weights({name: tensor.to(dtype) for name, tensor in tensors.items()}, Path())


@KINDS
@pytest.mark.slow
def test_both_noise_kinds_estimate_a_known_gradient(noise):
    """For a linear reward the expected step is alpha * gradient / |gradient|."""
    weights, generator = make(torch.float32), torch.Generator().manual_seed(1)
    gradient = {name: torch.randn(t.shape, generator=generator) for name, t in weights.tensors.items()}
    start = {name: tensor.clone() for name, tensor in weights.tensors.items()}
    es = ES(ESConfig(population=100, generations=120, alpha=1e-3, noise=noise), 1)
    es.table_size = 512  # two windows
    for _ in range(120):
        rewards = []
        for member in es.ask():
            with weights.perturbed(member):
                rewards.append(sum((weights.tensors[name] * g).sum().item() for name, g in gradient.items()))
        weights.apply(es.tell(rewards))
    norm = sum(g.square().sum() for g in gradient.values()).sqrt()
    for name, g in gradient.items():
        step, expected = (weights.tensors[name] - start[name]).flatten(), (120 * 1e-3 * g / norm).flatten()
        assert torch.cosine_similarity(step, expected, dim=0) > 0.92
        assert step @ expected / (expected @ expected) == pytest.approx(1, abs=0.1)


@KINDS
def test_small_updates_to_bfloat16_add_up(noise):
    weights = make(torch.bfloat16)
    start = {name: tensor.clone() for name, tensor in weights.tensors.items()}
    exact = {name: tensor.double() for name, tensor in start.items()}
    es, generator = ES(ESConfig(population=256, alpha=1e-2, noise=noise), 1), torch.Generator().manual_seed(0)
    es.table_size = 2048
    for _ in range(20):
        update = es.tell(torch.rand(256, generator=generator).tolist())
        weights.apply(update)
        for name, tensor in exact.items():
            for member, z in update.terms:
                tensor += 1e-2 / 256 * z * noise_of(member, name, tensor.shape).double()
    for name, tensor in weights.tensors.items():
        half_step = 2.0 ** (exact[name].abs().log2().floor() - 8)
        assert ((tensor.double() - exact[name]).abs() <= half_step * 1.001 + 1e-7).all()
    assert (weights.tensors["gain"] != start["gain"]).any()  # each update alone is far below half a step at 1


@KINDS
def test_equal_rewards_change_nothing(noise):
    weights = make(torch.float32)
    before, update = weights.fingerprint(), ES(ESConfig(noise=noise), 1).tell([0.7] * 32)
    weights.apply(update)
    assert [coefficient for _, coefficient in update.terms] == [0.0] * 32
    assert weights.fingerprint() == before


def test_weights_come_back_after_an_error_inside():
    weights = make(torch.bfloat16)
    before = weights.fingerprint()
    with pytest.raises(KeyError), weights.perturbed(ES(ESConfig(), 1).ask()[0]):
        assert weights.fingerprint() != before
        raise KeyError
    assert weights.fingerprint() == before


def test_a_master_that_does_not_fit_is_mapped_from_disk(monkeypatch, caplog):
    update = ES(ESConfig(population=3), 1).tell([0, 1, 5])
    in_memory, on_disk = make(torch.bfloat16), make(torch.bfloat16)
    for _ in range(3):
        in_memory.apply(update)
    monkeypatch.setattr(memory, "host_memory", lambda: (1000, 1000))
    with caplog.at_level(logging.WARNING):
        for _ in range(3):
            on_disk.apply(update)
    assert "mapped from" in caplog.text
    assert on_disk.fingerprint() == in_memory.fingerprint()
    assert not list(Path().iterdir())
