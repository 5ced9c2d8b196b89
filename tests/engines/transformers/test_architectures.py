"""Low-rank members share a batch on any architecture: packed where one is described, and padded elsewhere."""

import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml

import esopt
from esopt.engines import Request
from esopt.engines.transformers.architectures import ARCHITECTURES
from esopt.engines.transformers.network import PackedNetwork
from esopt.es.selection import describe, select
from tests.support import tiny
from tests.support.conversations import DEVICES, GREEDY, converse, population, worst_error
from tests.support.reference import model_of

PACKED = ["qwen2_sliding", "mistral", "gemma3_text", "gemma3", "phi3", "olmo2", "smollm3", "granite"]
PACKED += ["qwen3_moe", "qwen3_5_moe"]
GENERAL = ["gpt2", "mixtral", "gemma2", "gpt_neox", "opt", "falcon", "phi3_long"]
RECURRENT = ["mamba", "rwkv"]


def batchable_members(engine, size=3):
    return [replace(m, rank=2, parameters=engine.batchable()) for m in population(size, "low_rank", sigma=0.03)]


@DEVICES
@pytest.mark.parametrize("architecture", PACKED + GENERAL + RECURRENT)
def test_each_member_of_a_mixed_batch_matches_its_own_model(load, seen, architecture, device):
    engine = load(architecture, device=device)
    before, members = engine.fingerprint(), batchable_members(engine)
    assert isinstance(engine.network, PackedNetwork) == (architecture in PACKED)
    assert (members[0].parameters == "all") == (architecture not in (*RECURRENT, "gemma3"))
    computed, sent = converse(engine, members, episodes=1 if architecture in RECURRENT else 2)
    del seen[1::2]
    assert worst_error(engine, members, seen) < (3e-4 if device == "cpu" else 3e-3)
    assert worst_error(engine, [member.mirrored() for member in members], seen[:20]) > 0.1
    assert computed < 0.7 * sent or architecture in RECURRENT
    assert engine.fingerprint() == before


def test_every_description_is_tested(load):
    assert {load(name).model.config.model_type for name in (*PACKED, *tiny.BATCHED)} == ARCHITECTURES.keys()


@pytest.mark.parametrize("architecture", ["gpt2", "mixtral", "mamba", "qwen3_5_moe", "gemma3"])
def test_every_tensor_that_trains_is_carried_by_the_members(load, seen, architecture):
    engine = load(architecture)
    [member] = batchable_members(engine, 1)
    converse(engine, [member], episodes=2, turns=1)
    model = model_of(engine, member)
    tensors = dict(zip(engine.weights.tensors, model.parameters(), strict=True))
    for name in engine.weights.covered(member.parameters):
        perturbed = tensors[name].clone()
        tensors[name].copy_(engine.weights.tensors[name])
        changes = ((model(torch.tensor([text])).logits[0, -1] - logits).abs().max() for _, text, logits in seen)
        assert any(change > 1e-4 for change in changes), name
        tensors[name].copy_(perturbed)


@pytest.mark.parametrize("architecture", ["gemma3_text", "olmo2", "phi3", "qwen3_moe"])
def test_kernels_give_the_same_logits(load, seen, architecture, kernel_device, monkeypatch):
    monkeypatch.setattr("esopt.engines.transformers.engine.runs_kernels", lambda device: True)
    engine = load(architecture, device=kernel_device)
    members = batchable_members(engine, 2)
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "is_cpu", False)  # which chooses the memory layout
        esopt.complete(engine, members, [[{"role": "user", "content": "Hello"}]] * 2, replace(GREEDY, max_tokens=2))
    assert worst_error(engine, members, seen) < 3e-4


@DEVICES
@pytest.mark.parametrize("architecture", ["gpt2", "gemma2", "gemma3_text", "qwen3_moe"])
def test_bfloat16_stays_close_to_float32(load, seen, architecture, device):
    engine = load(architecture, "bfloat16", device)
    members = batchable_members(engine)
    converse(engine, members, episodes=2, turns=1)
    models = [model_of(engine, member) for member in members]
    own, another = (
        sum((models[m - shift](torch.tensor([tokens])).logits[0, -1] - logits).norm() for m, tokens, logits in seen)
        for shift in (0, 1)
    )
    assert own < another / 5


@pytest.mark.parametrize(
    ("architecture", "noise", "obstacle"),
    [("gpt2", "shared", "low_rank"), ("qwen3_moe", "shared", "low_rank"), ("mamba", "low_rank", "A_log")],
)
def test_members_that_cannot_share_a_batch_run_one_at_a_time(load, seen, architecture, noise, obstacle):
    engine, members = load(architecture), population(1, noise)
    assert engine.capacity(members[0]) == 1 and obstacle in engine.obstacle_to_batching(members[0])
    converse(engine, members, episodes=2, turns=2)
    assert worst_error(engine, members, seen) < 3e-4


def test_a_default_run_batches_and_records_what_it_trains(train, model_folder, history, caplog):
    train(mamba := f"model.name={model_folder('mamba')}")
    recorded = yaml.safe_load(Path("run/config.yaml").read_text())["es"]["parameters"]
    assert "backbone.layers.*.mixer.in_proj.weight" in recorded and not any("A_log" in name for name in recorded)
    train(mamba, "es.generations=3", "es.parameters=auto")
    assert [line["update"]["sums"][0]["parameters"] for line in history()] == [recorded] * 3
    assert "one at a time" not in caplog.text
    train(mamba, "es.parameters=all", "run_dir=whole")
    assert "one at a time" in caplog.text


def test_prompts_of_different_lengths_can_each_fill_the_context(load, seen):
    engine = load("gpt2")
    members, engine.context = batchable_members(engine, 2), 40
    requests = [Request(i, i, list(range(length)), 40 - length, 0) for i, length in enumerate((36, 20))]
    replies, computed = esopt.rollout.answer(engine, members, requests, GREEDY)
    assert [len(reply.tokens) for reply in replies] == [4, 20] and computed == 2 * 39
    assert worst_error(engine, members, seen) < 3e-4


@pytest.mark.parametrize("seed", range(4))
def test_tight_limits_change_nothing_in_padded_batches(load, seen, seed):
    generator = random.Random(seed)
    engine = load("gemma2", rows=generator.randint(2, 5), cache_gb=generator.choice([1e-6, 1.5e-4, 1]))
    engine._end_tokens, members = set(range(0, 256, 4)), batchable_members(engine, 2)
    converse(engine, members, seed)
    assert worst_error(engine, members, seen) < 3e-4


def test_any_choice_of_tensors_is_described_exactly(load):
    shapes, generator = load("qwen3_5_moe").weights.shapes, random.Random(0)
    for _ in range(50):
        share = generator.choice([0.1, 0.9])
        chosen = [name for name in shapes if generator.random() < share]
        assert select(describe(chosen, shapes), shapes) == chosen
    assert describe(select("matrices", shapes), shapes) == "matrices"
