"""The directions against the equations, written out with whole second moments."""

import pytest
import torch

from esopt.es.focus import RIDGE, directions


def inputs(seed, tokens, columns=60):
    generator = torch.Generator().manual_seed(seed)
    mixing = torch.randn(columns, columns, generator=generator) * 0.8 ** torch.arange(columns)[:, None]
    return torch.randn(tokens, columns, generator=generator) @ mixing


@pytest.mark.parametrize("seed", range(4))
def test_directions_solve_the_generalised_eigenproblem_and_keep_the_meaning_of_sigma(seed):
    task, other = inputs(seed, 300), inputs(seed + 10, 500)
    c, o = (x.double().T @ x.double() / len(x) for x in (task, other))
    whiten = torch.linalg.cholesky(o + RIDGE * o.diagonal().mean() * torch.eye(60)).inverse()
    expected = whiten.T @ torch.linalg.eigh(whiten @ c @ whiten.T).eigenvectors[:, -5:]
    expected *= (c.trace() / (expected.T @ c @ expected).trace()).sqrt()
    found = directions(task, other, 5).double().T
    assert (found @ found.T - expected @ expected.T).norm() < 1e-2 * (expected @ expected.T).norm()
    assert abs((found.T @ c @ found).trace() / c.trace() - 1) < 1e-4


def test_few_tokens_give_few_directions_and_silent_inputs_give_finite_ones():
    assert directions(inputs(0, 3), inputs(1, 9), 8).shape == (3, 60)
    assert directions(inputs(0, 30), torch.zeros(9, 60), 8).isfinite().all()
    assert not directions(torch.zeros(30, 60), inputs(1, 9), 8).any()
