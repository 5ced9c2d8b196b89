"""Each Triton kernel against its plain twin in float32: at odd sizes anywhere, and at Qwen3.5-4B's on a GPU."""

import math
from array import array
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from esopt import Member
from esopt.engines.transformers import operations
from esopt.engines.transformers.batch import Batch, Chunk
from esopt.es.noise import Factors, Noise
from esopt.es.update import NoiseTable

SMALL = {"dtype": torch.float32, "tolerance": 1e-5, "hidden": 40, "heads": 6, "key_heads": 2, "head": 12, "state": 10}
REAL = {
    "dtype": torch.bfloat16,
    "tolerance": 1e-2,
    "hidden": 2560,
    "heads": 16,
    "key_heads": 4,
    "head": 256,
    "state": 128,
}
MEMBERS = 3
PASSES = pytest.mark.parametrize("lengths", [(1, 1, 1, 1), (70, 1, 2, 33)], ids=["decode", "prefill"])


@pytest.fixture(params=[pytest.param(SMALL, id="small"), pytest.param(REAL, id="real", marks=pytest.mark.gpu)])
def case(request, kernel_device):
    torch.manual_seed(0)
    case = SimpleNamespace(**request.param, device=kernel_device)
    case.random = lambda *shape: torch.randn(shape).to(case.device, case.dtype)
    return case


def batch_of(case, lengths, dtype=torch.float32):
    """Scattered slots and mixed members. One state starts from zero, one is updated in place, two share a start."""
    slots = (torch.randperm(299, generator=torch.Generator().manual_seed(0)) + 1).tolist()
    layout = zip(lengths, (0, 150, 5, 64), (2, 0, 1, 0), (0, 2, 5, 5), (1, 2, 3, 4), strict=True)
    chunks = [
        Chunk(member, [0] * length, [0] * length, array("i", slots[after : after + past + length]), before, after)
        for length, past, member, before, after in layout
    ]
    return Batch(chunks, math.inf, MEMBERS, like=torch.empty(0, device=case.device, dtype=dtype))


def compare(case, name, *arguments):
    """Checks the result, and whatever is written to the arguments."""
    kernel = getattr(import_module("esopt.engines.transformers.kernels"), name)

    def widened(value):
        if isinstance(value, list):
            return [widened(item) for item in value]
        if hasattr(value, "_fields"):
            return type(value)(*map(widened, value))
        return value.to(torch.float32, copy=True) if torch.is_tensor(value) else value

    wide = widened(list(arguments))
    expected, found = [getattr(operations, name)(*wide), *wide], [kernel(*arguments), *arguments]
    for right, ours in zip(expected, found, strict=True):
        if torch.is_tensor(right):
            errors = (ours.float() - right).reshape(len(right) if right.ndim else 1, -1).norm(dim=1)
            assert errors.max() <= case.tolerance * right.norm() / len(errors) ** 0.5 * 3  # no row may be far off


@pytest.mark.parametrize("members", [1, MEMBERS])
def test_normalise(case, members):
    owners = batch_of(case, (70, 1, 2, 33)).owners
    gains = case.random(members, case.hidden).float()
    compare(case, "normalise", case.random(106, case.hidden), gains, 1, 1e-6, None, owners)
    by_head, gate = case.random(106, 3, 2 * case.head)[..., : case.head], case.random(106, 3, case.head)
    compare(case, "normalise", by_head, case.random(members, case.head).float(), 0, 0.1, gate, owners)


def test_shared_noise(case):
    shape, sigma = torch.Size([1024 if case.hidden > 99 else 50, case.hidden]), torch.tensor(0.5, device=case.device)
    members = [Member(seed, 0.5, NoiseTable(1, 37 * case.hidden + 5)) for seed in range(MEMBERS)]
    windows = [
        window._replace(row_signs=window.row_signs.to(case.dtype), column_signs=window.column_signs.to(case.dtype))
        for window in Noise(torch.device(case.device), case.dtype).windows(members, "w", shape)
    ]
    weight, owners = case.random(*shape), batch_of(case, (9, 1, 2, 7)).owners
    compare(case, "multiply_twice", case.random(17, case.hidden), weight, windows, sigma, owners)
    compare(case, "form", weight, windows[1], sigma, 2, torch.zeros_like(weight))


@pytest.mark.parametrize("rank", [1, 3])
def test_low_rank_noise(case, rank):
    rows, owners = 9216 if case.hidden > 99 else 50, batch_of(case, (2, 1, 2, 1)).owners
    first, second = (Factors(case.random(3, rank, rows) / 9, case.random(3, rank, case.hidden)) for _ in range(2))
    x, weight = case.random(6, case.hidden), case.random(rows, case.hidden)
    compare(case, "add_low_rank", case.random(5, rows), x[:5], first, owners)
    compare(case, "form_low_rank", weight, first, 2, torch.zeros_like(weight))
    kernels = import_module("esopt.engines.transformers.kernels")
    for noise in ((first, second), (None, second), (first, None), (None, None)):
        gate, up = case.random(2, 6, rows)
        wide = [factors and Factors(*(part.float() for part in factors)) for factors in noise]
        expected = operations.gated(gate.float().clone(), up.float().clone(), x.float(), *wide, owners)
        assert (kernels.gated(gate, up, x, *noise, owners) - expected).norm() < case.tolerance * expected.norm()


@PASSES
@pytest.mark.parametrize("window", [None, 9, 100])
def test_attend(case, lengths, window):
    queries = case.random(case.heads, sum(lengths), case.head).transpose(0, 1)
    keys, values = case.random(2, 300, case.key_heads, case.head)
    compare(case, "attend", queries, keys, values, case.head**-0.5, batch_of(case, lengths), window)


@PASSES
@pytest.mark.parametrize("members", [1, MEMBERS])
def test_convolve(case, lengths, members):
    inputs, recent = case.random(sum(lengths), case.hidden), case.random(6, 3, case.hidden)
    compare(case, "convolve", inputs, case.random(members, case.hidden, 4).float(), recent, batch_of(case, lengths))


@PASSES
@pytest.mark.parametrize("alike", [0, 3], ids=["random keys", "keys alike"])
def test_delta_rule(case, lengths, alike):
    heads, key_heads, size = 4, 2, case.state
    width = (2 * key_heads + heads) * size
    inputs = case.random(sum(lengths), width) + alike * case.random(width)
    a_log, dt_bias = case.random(2, MEMBERS, heads).float()
    a_log += torch.tensor([-6, -3, 0, 2], device=case.device)  # from long memories to none
    states, (a, b) = case.random(6, heads, size, size).float(), case.random(2, sum(lengths), heads)
    case.tolerance *= 1 if case.device == "cpu" or case.dtype == torch.bfloat16 else 300  # fla-core computes in TF32
    compare(case, "delta_rule", inputs, a, b, a_log, dt_bias, states, batch_of(case, lengths))


def test_sums_of_gaussians_are_the_same_to_the_bit(kernel_device, monkeypatch):
    members, shape = [Member(seed, 1.0) for seed in (1, 2, 2**53 - 1)], torch.Size([7, 901])
    monkeypatch.setattr("esopt.es.noise.stretches", lambda *_: [slice(0, 4099), slice(2**33 + 2, 2**33 + 50)])
    plain, fused = (
        torch.cat([part.cpu() for _, part in noise.weighted_sum(members, [0.3, -1.1, 0.8], "w", shape)])
        for noise in (
            Noise(torch.device("cpu"), torch.float32),
            Noise(torch.device(kernel_device), torch.float32, True),
        )
    )
    assert torch.equal(plain, fused)
