"""Measurements around the starting model: its reward landscape, and the variance of the two gradient estimates."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from statistics import fmean, pvariance, stdev
from typing import Any

import torch
from torch import Tensor

import esopt
from esopt import gaussians
from experiments.grid import Row


@contextmanager
def _playing(arguments: Iterable[str]) -> Iterator[tuple[esopt.Config, Any, esopt.Rollout, list[esopt.Problem]]]:
    config = esopt.configure(*arguments)
    engine, task = esopt.load_engine(config.model, config.batch), esopt.make_task(config.task)
    with task.environments() as environments:
        problems = task.held_out_problems(config.eval.split, config.eval.episodes)
        yield config, engine, esopt.Rollout(engine, task, environments, config.sampling), problems


def landscape(folder: Path, reach: float, points: int, *arguments: str) -> list[Row]:
    """Reward at theta + x u + y v, for standard normal u and v, with v made orthogonal to u. Nothing is smoothed."""
    with _playing(arguments) as (config, engine, rollout, problems):
        weights = list(engine.model.parameters())
        torch.manual_seed(config.seed)
        base = [tensor.clone() for tensor in weights]
        u, v = ([torch.randn_like(tensor) for tensor in weights] for _ in range(2))
        overlap = _dot(u, v) / _dot(u, u)
        for along, across in zip(u, v, strict=True):
            across -= overlap * along
        rows = []
        for x, y in product(torch.linspace(-reach, reach, points).double().round(decimals=6).tolist(), repeat=2):
            for tensor, centre, along, across in zip(weights, base, u, v, strict=True):
                tensor.copy_(centre.float() + x * along.float() + y * across.float())
            [episodes] = rollout.play([None], problems, config.seed)  # one seed, so that points differ by weights alone
            rows.append({"x": x, "y": y, "reward": fmean(episode.reward for episode in episodes)})
        return rows


def variance(folder: Path, *arguments: str) -> list[Row]:
    """The total variance of each estimate of the gradient from one episode, whose reward is R:

    policy gradient     (R - mean R) * sum over the sampled tokens of grad log pi(token)
    ES                  (R - mean R) * eps / sigma,       played at theta + sigma * eps
    """
    with _playing(arguments) as (config, engine, rollout, problems):
        sigma, tensors = config.es.sigma, engine.weights.tensors
        members = [esopt.Member(esopt.derive_seed(config.seed, index), sigma) for index in range(len(problems))]
        perturbed = [rollout.play([m], [problem], m.seed)[0][0] for m, problem in zip(members, problems, strict=True)]
        [played] = rollout.play([None], problems, config.seed)
        noises = (
            [gaussians([member.seed], name, 0, t.numel(), t.device) / sigma for name, t in tensors.items()]
            for member in members
        )
        gradients = (score_function(engine.model, episode, config.sampling.temperature) for episode in played)
        return [
            {"estimator": "es", "sigma": sigma} | total_variance([e.reward for e in perturbed], noises),
            {"estimator": "policy_gradient"} | total_variance([e.reward for e in played], gradients),
        ]


def score_function(model: Any, episode: esopt.Episode, temperature: float) -> list[Tensor]:
    """The gradient of the log-probability of all the episode's replies."""
    model.requires_grad_(True).zero_grad()
    for turn in episode.turns:
        ids = torch.tensor([[*turn.prompt, *turn.tokens]], device=model.device)
        logits = model(ids[:, :-1], logits_to_keep=len(turn.tokens), use_cache=False).logits[0].float() / temperature
        logits.log_softmax(-1).gather(1, ids[0, -len(turn.tokens) :, None]).sum().backward()
    return [tensor.grad for tensor in model.parameters()]


def total_variance(rewards: list[float], scores: Iterable[list[Tensor]]) -> Row:
    """The trace of the covariance of (R - mean R) * score, with the standard error of its leading term."""
    count, mean = len(rewards), fmean(rewards)
    squares: list[float] = []
    total: list[Tensor] = []
    for reward, score in zip(rewards, scores, strict=True):
        squares.append((reward - mean) ** 2 * _dot(score, score))
        total = total or [torch.zeros_like(part, dtype=torch.float32) for part in score]
        for summed, part in zip(total, score, strict=True):
            summed.add_(part, alpha=reward - mean)
    return {
        "episodes": count,
        "success": mean,
        "reward_variance": pvariance(rewards),
        "variance": (sum(squares) - _dot(total, total) / count) / (count - 1),
        "standard_error": stdev(squares) / count**0.5,
    }


def _dot(first: list[Tensor], second: list[Tensor]) -> float:
    return sum((a.float() * b.float()).sum().item() for a, b in zip(first, second, strict=True))
