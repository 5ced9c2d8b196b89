import random
from hashlib import sha256
from statistics import NormalDist

import pytest
import torch

from esopt import Member
from esopt.es.noise import Noise, factors, gaussians, on_grid
from esopt.es.update import Focus, NoiseTable
from esopt.seeds import derive_seed
from tests.support.reference import noise_of

CPU = torch.device("cpu")
KINDS = pytest.mark.parametrize("table", [None, NoiseTable(5, 2**14)], ids=["independent", "shared"])


def splitmix64(state):
    while True:
        z = state = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        yield z ^ z >> 31


def correlation(a, b):
    return abs(torch.corrcoef(torch.stack([a.flatten(), b.flatten()]))[0, 1].item())


def test_gaussians_follow_their_definition():
    words = splitmix64(derive_seed(3, "w"))
    ranks = [
        (word >> shift) % 2**16 ^ 2**15 for _, word in zip(range(50), words, strict=False) for shift in (0, 16, 32, 48)
    ]
    expected = torch.tensor([NormalDist().inv_cdf((rank + 0.5) / 2**16) for rank in ranks]).bfloat16().float()
    assert torch.equal(gaussians([3], "w", 0, 200, CPU)[0], expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("table", "golden"),
    [(None, "0b06539e0b50401f"), (NoiseTable(5, 2**14), "a4a9e5515f5cfec5")],
    ids=["independent", "shared"],
)
def test_golden_values(table, golden, device):
    """Stored histories name this noise. If it changes, they no longer replay."""
    members = [Member(seed, 1.0, table) for seed in (1, 2, 2**53 - 1)]
    noise = Noise(torch.device(device), torch.float32)
    parts = noise.weighted_sum(members, [0.3, -1.1, 0.8], "model.layers.0.mlp.up_proj.weight", torch.Size([700, 900]))
    assert sha256(torch.cat([part for _, part in parts]).cpu().numpy()).hexdigest()[:16] == golden


def test_a_value_depends_only_on_its_index():
    whole, generator = gaussians([1, 2], "w", 0, 1000, CPU), random.Random(0)
    for _ in range(50):
        start, count = generator.randrange(500), generator.randrange(1, 500)
        assert torch.equal(gaussians([2], "w", start, count, CPU)[0], whole[1, start : start + count])


@KINDS
def test_noise_is_standard_normal_and_full_rank(table):
    noise = noise_of(Member(1, 1.0, table), "w", (400, 300))
    assert abs(noise.mean()) < 0.01
    assert abs(noise.std() - 1) < 0.02
    assert abs(noise.pow(4).mean() - 3) < 0.2
    assert torch.linalg.matrix_rank(noise) == 300


@KINDS
def test_two_tensors_of_one_shape_and_two_members_are_uncorrelated(table):
    first = noise_of(Member(1, 1.0, table), "q_proj", (128, 128))  # as large as the table: the windows coincide
    assert correlation(first, noise_of(Member(1, 1.0, table), "k_proj", (128, 128))) < 0.04
    assert correlation(first, noise_of(Member(2, 1.0, table), "q_proj", (128, 128))) < 0.04


def test_the_windows_of_one_large_tensor_are_uncorrelated():
    top, bottom = noise_of(Member(1, 1.0, NoiseTable(5, 2**14)), "embedding", (256, 128)).chunk(2)
    assert correlation(top, bottom) < 0.04


@KINDS
def test_the_weighted_sum_is_the_sum_of_the_members(table):
    members, scores = [Member(seed, 1.0, table) for seed in range(5)], [0.3, -1.7, 0.0, 0.9, 0.5]
    for shape in map(torch.Size, [(300, 70), (33,), (6, 1, 4)]):
        total = torch.empty(shape.numel())
        for part, values in Noise(CPU, torch.bfloat16).weighted_sum(members, scores, "w", shape):
            total[part] = values
        expected = sum(score * noise_of(member, "w", shape) for member, score in zip(members, scores, strict=True))
        torch.testing.assert_close(total.view(shape), expected, atol=1e-5, rtol=0)


def test_low_rank_factors_follow_their_definition():
    words = splitmix64(derive_seed(3, "w", "factors"))
    signs = [1.0 - 2 * (word >> bit & 1) for _, word in zip(range(3), words, strict=False) for bit in range(64)]
    left, right = factors([Member(3, 1.0, rank=2)], "w", torch.Size([30, 41]), CPU)
    assert torch.cat([left[0], right[0]], dim=1).flatten().tolist() == signs[:142]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("rank", "k", "golden"), [(1, 0, "c924ad7afbcc7d0e"), (3, 0, "445879f000bfd098"), (2, 32, "e17a0a969f690256")]
)
def test_golden_values_of_low_rank_noise(rank, k, golden, device):
    basis = on_grid(gaussians(range(32), "basis", 0, 900, CPU) / 3).numpy()
    focus = Focus.of({"model.layers.0.mlp.up_proj.weight": basis}) if k else None
    members = [Member(seed, 1.0, rank=rank, focus=focus) for seed in (1, 2, 2**53 - 1)]
    noise = Noise(torch.device(device), torch.float32)
    parts = noise.weighted_sum(members, [0.3, -1.1, 0.8], "model.layers.0.mlp.up_proj.weight", torch.Size([700, 900]))
    assert sha256(torch.cat([part for _, part in parts]).cpu().numpy()).hexdigest()[:16] == golden


@pytest.mark.parametrize("rank", [1, 4])
def test_low_rank_noise_has_its_rank_and_the_identity_as_its_covariance(rank):
    assert torch.linalg.matrix_rank(noise_of(Member(1, 1.0, rank=rank), "w", (40, 30))) == rank
    samples = torch.stack([noise_of(Member(seed, 1.0, rank=rank), "w", (3, 4)).flatten() for seed in range(2000)])
    torch.testing.assert_close(samples.T @ samples / len(samples), torch.eye(12), atol=0.12, rtol=0)


@pytest.mark.parametrize("rank", [1, 3])
def test_the_low_rank_sum_is_that_of_its_members_in_any_order(rank):
    generator = random.Random(rank)
    terms = [(Member(seed, 1.0, sign=(-1) ** seed, rank=rank), generator.gauss(0, 1)) for seed in range(33)]

    def total(terms, shape):
        parts = Noise(CPU, torch.float32).weighted_sum(*zip(*terms, strict=True), "w", torch.Size(shape))
        return torch.cat([values for _, values in parts]).view(shape)

    for shape in ((700, 900), (33,), (6, 1, 4)):
        expected = sum(score * noise_of(member, "w", shape) for member, score in terms)
        torch.testing.assert_close(total(terms, shape), expected, atol=5e-4, rtol=0)
    assert torch.equal(total(terms, (700, 900)), total(terms[::-1], (700, 900)))
