"""Finds the input directions of each matrix that a task uses most, relative to other text. Forward passes only.

With C and O the second moments of a matrix's inputs on the task and on other text:

    L L^T = O + RIDGE * mean(diag O) * I
    B     = L^-T * (the top k eigenvectors of L^-1 C L^-T),   scaled so that tr(B^T C B) = tr(C)

Random signs s have E[s^T C s] = tr(C) too, so sigma keeps its meaning on the task.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from esopt.errors import EsoptError
from esopt.es.noise import gaussians, on_grid
from esopt.es.update import Focus

RIDGE = 0.1
SPARE_DIRECTIONS, ITERATIONS = 16, 4  # of the subspace iteration


@torch.no_grad()
def find_focus(
    model: Any, layers: Mapping[str, nn.Linear], task: Sequence[Sequence[int]], other: Sequence[Sequence[int]], k: int
) -> Focus:
    """`layers` go by their matrices' stored names. Both kinds of text pass through `model` in one batch.

    Each basis is worked out as its input goes by, so the memory is that of a prefill and of one second moment.
    """
    packed = torch.tensor(list(chain(*other))).split(max(map(len, (*task, *other))))
    tokens = pad_sequence([*map(torch.tensor, task), *packed], batch_first=True, padding_value=-1).to(model.device)
    counted = tokens >= 0
    counted[:, 0] = False  # the first token is an attention sink, with activations unlike any other's
    on_task = (torch.arange(len(tokens), device=model.device) < len(task))[:, None]
    task_places, other_places = ((counted & side).flatten() for side in (on_task, ~on_task))
    bases: dict[str, Any] = {}
    latest: list[Any] = [None, None]  # an input and its basis, for the next matrix that reads the same

    def look(name: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0].flatten(0, -2)
        if len(x) == tokens.numel():  # an expert sees only some of the tokens
            if inputs[0] is not latest[0]:
                latest[:] = inputs[0], on_grid(directions(x[task_places], x[other_places], k)).cpu().numpy()
            bases[name] = latest[1]

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(look, name)))
        model.base_model(input_ids=tokens.clamp(min=0), use_cache=False)  # no real token sees the padding on its right
    if not bases:
        raise EsoptError("es.focus trains the linear layers of a model's blocks, but es.parameters selects none.")
    return Focus.of(bases)


def directions(task: Tensor, other: Tensor, k: int) -> Tensor:
    """B^T, [k, columns], from inputs [tokens, columns]. It has fewer rows if the task's inputs span fewer."""
    task, other = task.float(), other.float()
    moments = (other.T @ other).div_(len(other))
    moments.diagonal().add_(RIDGE * moments.diagonal().mean() + torch.finfo().tiny ** 0.5)
    lower = torch.linalg.cholesky(moments)
    del moments

    def unwhitened(vectors: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(lower.T, vectors, upper=True)

    size = min(k + SPARE_DIRECTIONS, *task.shape)
    subspace = gaussians(range(size), "focus", 0, task.shape[1], task.device).T
    for _ in range(ITERATIONS):
        moved = torch.linalg.solve_triangular(lower, task.T @ (task @ unwhitened(subspace)), upper=False)
        subspace = torch.linalg.qr(moved).Q
    candidates = unwhitened(subspace)
    _, strengths, rotation = torch.linalg.svd(task @ candidates, full_matrices=False)
    scale = (task.norm() / strengths[:k].norm()).nan_to_num(0.0)
    return (rotation[:k] @ candidates.T).mul_(scale).contiguous()
