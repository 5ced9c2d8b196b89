"""Mixed batches of several turns, and how far their logits are from those of each member's own model."""

import random
from dataclasses import replace

import pytest
import torch

from esopt import ES, ESConfig, SamplingConfig
from esopt.engines import Request
from esopt.es.update import NoiseTable
from tests.support.reference import model_of

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
GREEDY = SamplingConfig(temperature=0, max_tokens=5)


def population(size, noise="shared", sigma=0.05):
    members = ES(ESConfig(population=max(size, 2), sigma=sigma, noise=noise), 1).ask()[:size]
    return [replace(m, table=NoiseTable(7, 1024)) for m in members] if noise == "shared" else members  # several windows


def converse(engine, members, seed=0, episodes=3, turns=3):
    """Episodes with a common opening, whose prompts grow, get rewritten or repeat. Returns tokens computed and sent."""
    generator = random.Random(seed)

    def words(low, high):
        return [generator.randrange(256) for _ in range(generator.randint(low, high))]

    opening, sent = words(40, 70), 0
    prompts = {n: opening + words(0, 20) for n in range(len(members) * episodes)}
    left = dict.fromkeys(prompts, turns)
    with engine.decoder(members, GREEDY) as decoder:

        def submit(n):
            nonlocal sent
            stable_prefix_length = generator.choice([0, len(prompts[n]) - 2, len(prompts[n])])
            decoder.submit(Request(n, n % len(members), prompts[n], generator.randint(1, 6), n, stable_prefix_length))
            sent += len(prompts[n])

        for n in prompts:
            submit(n)
        while decoder.busy:
            for reply in decoder.step():
                n = reply.episode
                left[n] -= 1
                rewritten = prompts[n][: -generator.randint(1, 30)] + words(1, 30)
                prompts[n] = generator.choice([prompts[n] + reply.tokens + words(1, 30), rewritten, prompts[n]])
                submit(n) if left[n] else decoder.release(n)
    assert not any(left.values())
    return decoder.computed_tokens, sent


def worst_error(engine, members, seen):
    models = [model_of(engine, member) for member in members]
    assert {member for member, _, _ in seen} == set(range(len(members)))
    return max((models[m](torch.tensor([tokens])).logits[0, -1] - logits).abs().max() for m, tokens, logits in seen)
