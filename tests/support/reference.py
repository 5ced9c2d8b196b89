"""The plain twins of the fast paths: a member's noise written out, and a model that really holds it."""

import copy
from dataclasses import replace

import torch

from esopt.es.noise import Noise, factors, gaussians
from esopt.es.selection import holds_matrices

CPU = torch.device("cpu")


def noise_of(member, name, shape):
    shape = torch.Size(shape)
    if member.rank and holds_matrices(shape):
        [left], [right] = factors([replace(member, sign=1)], name, shape, CPU)
        return member.sign * sum(map(torch.outer, left, right)).view(shape) / member.rank**0.5
    if member.table is None or len(shape) != 2:
        return member.sign * gaussians([member.seed], name, 0, shape.numel(), CPU).view(shape)
    windows = Noise(CPU, torch.float32).windows([replace(member, sign=1)], name, shape)
    return member.sign * torch.cat([w.gaussian * torch.outer(w.row_signs[0], w.column_signs[0]) for w in windows])


def model_of(engine, member):
    model = copy.deepcopy(engine.model).float().cpu()
    if member:
        for name, tensor in zip(engine.weights.tensors, model.parameters(), strict=True):
            if name in engine.weights.covered(member.parameters, member.focus):
                tensor += member.sigma * noise_of(member, name, tensor.shape)
    return model
