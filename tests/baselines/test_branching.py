"""Episodes whose template rewrites earlier turns train as trees, with every token in its own context."""

import random
import weakref
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import esopt
from tests.support import tiny
from tests.support.rl import METHODS
from tests.support.updates import episode


@pytest.fixture
def update(load, gradients, monkeypatch):
    """The gradients of one update, and its columns."""
    from esopt_baselines.distributed.team import Team
    from esopt_baselines.grpo import GRPO
    from esopt_baselines.ppo import PPO

    def run(table, *settings, method="grpo", architecture="qwen3_5", branching=True):
        config, engine = esopt.configure(f"method={method}", "model.device=cpu", *settings), load(architecture)
        algorithm = {"grpo": GRPO, "ppo": PPO}[method](engine.model, engine.chat.tokenizer, config, Team(config))
        algorithm.branching &= branching
        if method == "ppo":
            algorithm.critic.head.weight.copy_(torch.linspace(-0.1, 0.1, 32))
        gradients.clear()
        return algorithm.update(table, seed=0), [found for *_, found in gradients]

    return run


def rewritten_episode(generator, reward):
    """Each turn is kept, loses a block before its reply, changes inside the reply, or loses the whole history."""

    def words(count):
        return bytes(generator.randrange(256) for _ in range(count))

    history, turns = words(30), []
    for fate in generator.sample(["kept", "kept", "block", "block", "changed", "first token", "lost"], 7):
        prompt, reply = history + words(9) + b"<>" * (fate == "block"), words(generator.randint(1, 12))
        turns.append((prompt, reply))
        later = {"changed": prompt + reply[:-1], "first token": prompt + b"?", "lost": words(30)}
        history = later.get(fate, prompt.removesuffix(b"<>") + reply)
    return episode(reward, *turns)


@METHODS
@pytest.mark.parametrize("architecture", ["qwen3_5", "llama", "qwen3_moe"])
def test_a_tree_gives_the_gradients_of_its_turns_taken_apart(update, method, architecture, monkeypatch):
    monkeypatch.setattr("esopt_baselines.batches.LEAST_SAVING", 20)
    monkeypatch.setattr("esopt_baselines.branching.STRETCH", 40 if method == "ppo" else 11)
    generator = random.Random(len(method))
    table = [[rewritten_episode(generator, reward)] for reward in (0.0, 1.0)]
    chosen = {"method": method, "architecture": architecture}
    (tree, found), (apart, expected) = (update(table, "rl.kl=0.3", **chosen, branching=on) for on in (True, False))
    assert tree["trained_tokens"] < 0.6 * apart["trained_tokens"]
    assert tree["entropy"] == pytest.approx(apart["entropy"], rel=1e-4) and abs(tree["kl"]) < 1e-6
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=2e-3)


def test_twenty_turns_on_qwens_own_template_train_on_little_more_than_their_tokens():
    import trl
    from esopt_baselines.batches import rows_of

    chat = esopt.Chat(
        tiny.tokenizer(Path(trl.__file__).with_name("chat_templates").joinpath("qwen3_5_think.jinja").read_text())
    )
    messages, turns = [], []
    for number in range(20):
        messages.append({"role": "user", "content": f"Page {number}. " * 70})
        [prompt, reply] = chat.encode([chat.render(messages, False), f"I click on link {number}. " * 3 + "<|im_end|>"])
        messages.append({"role": "assistant", "content": chat.decode(reply[:-1])})
        turns.append((prompt, reply))
    played, whole = episode(1.0, *turns), sum(map(len, turns[-1]))
    [row] = rows_of([played], branching=True)
    assert whole > 13_000 and len(row.tokens) < 1.2 * whole
    assert sum(len(row.tokens) for row in rows_of([played])) > 10 * whole


class PeakBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if 2e4 < (storage := tensor.untyped_storage()).nbytes() < 1e8:  # not the fixed buffer of TRL's head
                self.live.add(storage)
                self.peak = max(self.peak, sum(alive.nbytes() for alive in self.live))
        return result


def test_a_long_row_goes_in_stretches_and_takes_less_memory(update, monkeypatch):
    monkeypatch.setattr("esopt_baselines.branching.STRETCH", 256)
    table, peaks, found = (
        [[episode(reward, (bytes(range(250)) * 8, reply))] for reward, reply in enumerate((b"a", b"b"))],
        [],
        [],
    )
    for on in (True, False):
        with PeakBytes() as meter:
            found.append(update(table, "rl.kl=0", "rl.micro_batch_tokens=512", branching=on)[1])
        peaks.append(meter.peak)
    assert peaks[0] < peaks[1] / 2
    torch.testing.assert_close(*found, atol=1e-4, rtol=2e-3)
