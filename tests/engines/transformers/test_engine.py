"""The engine against transformers' own forward pass, on a model that really holds each member's weights."""

import random
from dataclasses import replace

import pytest
import torch

import esopt
from esopt import ES, ESConfig, SamplingConfig
from esopt.engines import Request
from esopt.es.focus import find_focus
from esopt.es.update import NoiseTable
from tests.support import tiny
from tests.support.conversations import DEVICES, GREEDY, converse, population, worst_error
from tests.support.reference import model_of


@DEVICES
@pytest.mark.parametrize("span_tokens", [1, 40, 10**9], ids=["formed", "both", "flipped"])
@pytest.mark.parametrize("architecture", tiny.BATCHED)
def test_each_member_of_a_mixed_batch_matches_its_own_model(load, seen, architecture, span_tokens, device):
    engine, members = load(architecture, device=device), population(3)
    engine.network.span_tokens = span_tokens
    computed, sent = converse(engine, members)
    assert worst_error(engine, members, seen) < 3e-4
    assert computed < 0.7 * sent
    assert worst_error(engine, members[::-1], seen[:9]) > 0.5  # the comparison tells members apart


@DEVICES
@pytest.mark.parametrize("parameters", ["matrices", ("*norm*",)])
@pytest.mark.parametrize(
    ("architecture", "noise"), [("qwen3_5", "shared"), ("qwen2", "independent"), ("mixtral", "shared")]
)
def test_mirrored_members_on_some_tensors_match_their_own_models(load, seen, architecture, noise, parameters, device):
    engine, member = load(architecture, device=device), replace(population(1, noise)[0], parameters=parameters)
    members = [member.mirrored(), member][: engine.capacity(member)]
    converse(engine, members, episodes=1, turns=1)
    assert worst_error(engine, members, seen) < 3e-4
    for change in ({"parameters": "all"}, {"sign": 1}):
        assert worst_error(engine, [replace(m, **change) for m in members], seen) > 0.01


@DEVICES
@pytest.mark.parametrize("span_tokens", [60, 10**9], ids=["formed", "added"])
@pytest.mark.parametrize(("architecture", "rank"), [*zip((*tiny.BATCHED, "qwen3_moe"), (1, 3, 1, 2, 2), strict=True)])
def test_low_rank_members_match_their_own_models(load, seen, architecture, rank, span_tokens, device):
    engine, members = load(architecture, device=device), [replace(m, rank=rank) for m in population(2, "low_rank")]
    engine.network.low_rank_span_tokens = span_tokens
    members = [*members, members[0].mirrored()]
    converse(engine, members, episodes=2, turns=2)
    assert worst_error(engine, members, seen) < 3e-4
    assert worst_error(engine, [member.mirrored() for member in members], seen) > 0.5


@DEVICES
@pytest.mark.parametrize("architecture", ["llama", "qwen3_5", "mixtral"])
def test_focused_members_match_their_own_models(load, seen, architecture, device):
    engine = load(architecture, device=device)
    layers = {
        engine.stored_name(f"{name}.weight"): m for name, m in engine.model.named_modules() if name.endswith("_proj")
    }
    focus = find_focus(engine.model, layers, [range(40), range(9, 30)], [range(100, 250)], 4)
    members = [replace(member, focus=focus) for member in population(2, "low_rank")]
    converse(engine, members, episodes=2, turns=1)
    assert worst_error(engine, members, seen) < 3e-4
    assert worst_error(engine, [member.mirrored() for member in members], seen) > 0.1


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3_5"])
@pytest.mark.parametrize("kernels", [False, True], ids=["plain", "kernels"])
def test_the_paths_of_a_gpu_give_the_same_logits(load, seen, architecture, kernels, kernel_device, monkeypatch):
    monkeypatch.setattr("esopt.engines.transformers.engine.runs_kernels", lambda device: True)
    engine = load(architecture, device=kernel_device, kernels=kernels)
    members = [replace(member, table=NoiseTable(7, 4096)) for member in population(2)]
    engine.network.span_tokens, engine._limits.run_ahead = 62, True
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "is_cpu", False)  # which chooses the memory layout
        converse(engine, members, episodes=1, turns=1 if kernels else 3)
    assert worst_error(engine, members, seen) < (3e-4 if kernels or kernel_device == "cpu" else 3e-2)  # fla-core: TF32


@pytest.mark.gpu
@pytest.mark.parametrize("noise", ["shared", "independent", "low_rank"])
@pytest.mark.parametrize("architecture", ["qwen2", "qwen3_5"])
def test_graphs_change_no_bit_from_one_generation_to_the_next(load, seen, architecture, noise, monkeypatch):
    def logits():
        seen.clear()
        engine = load(architecture, "bfloat16", "cuda")
        es = ES(ESConfig(population=3, generations=3, sigma=0.05, alpha=0.05, noise=noise), engine.parameter_count)
        for _ in range(3):
            converse(engine, es.ask()[: engine.capacity(es.ask()[0])], episodes=4)
            engine.apply(es.tell([0.0, 1.0, 3.0]))
        return torch.stack([row for _, _, row in seen]), len(engine.network._graphs._recordings)

    with_graphs, recorded = logits()
    monkeypatch.setattr("esopt.engines.transformers.graphs.STEPS_BEFORE_RECORDING", 10**9)
    without, none = logits()
    assert recorded > none == 0
    assert torch.equal(with_graphs, without)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
def test_running_ahead_changes_no_reply(load, architecture):
    def replies(run_ahead):
        engine = load(architecture, rows=5)
        engine._limits.run_ahead, engine._end_tokens = run_ahead, set(range(0, 256, 13))
        prompts = [[{"role": "user", "content": "Hi" * (index % 4)}] for index in range(12)]
        return esopt.complete(engine, population(12), prompts, SamplingConfig(9, presence_penalty=1.5))

    ahead = replies(True)
    assert {reply.cut_off for reply in ahead} == {False, True}
    assert ahead == replies(False)


@pytest.mark.parametrize("architecture", tiny.BATCHED)
def test_every_parameter_is_perturbed(load, seen, architecture):
    """Leaving out any one tensor's noise would show in the comparison above."""
    engine, members = load(architecture), population(1)
    converse(engine, members, episodes=1, turns=1)
    _, tokens, logits = seen[-1]
    model = model_of(engine, members[0])
    for (name, tensor), base in zip(model.named_parameters(), engine.model.parameters(), strict=True):
        perturbed = tensor.clone()
        tensor.copy_(base)
        assert (model(torch.tensor([tokens])).logits[0, -1] - logits).abs().max() > 5e-4, name
        tensor.copy_(perturbed)


@pytest.mark.parametrize("architecture", [*tiny.BATCHED, "gpt2"])
@pytest.mark.parametrize("members", [[None], population(1, "independent")], ids=["base", "independent"])
def test_one_member_at_a_time_matches_too(load, seen, architecture, members):
    engine = load(architecture)
    converse(engine, members)
    assert worst_error(engine, members, seen) < 3e-4


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
@pytest.mark.parametrize("seed", range(8))
def test_tight_limits_change_nothing_and_leak_nothing(load, seen, architecture, seed):
    generator = random.Random(seed)
    engine = load(architecture, rows=generator.randint(1, 5), cache_gb=generator.choice([1e-6, 6e-5, 1.5e-4]))
    engine._limits.prefill_tokens = generator.choice([7, 33, 1024])
    engine._limits.run_ahead, engine._end_tokens = seed % 2 == 1, set(range(0, 256, 4))
    members = population(2)
    converse(engine, members, seed, episodes=4)
    assert worst_error(engine, members, seen) < 3e-4
    pools = (engine.network.cache.tokens, engine.network.cache.states)
    assert [pool.size - len(pool.free) for pool in pools] == [1, 1]


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
def test_the_cache_keeps_to_its_budget(load, architecture):
    roomy, tight = load(architecture), load(architecture, cache_gb=1e-4)
    for engine in (roomy, tight):
        converse(engine, population(4), episodes=12)
    roomy_peak, tight_peak = (
        sum(p.size * p.slot_bytes for p in (e.network.cache.tokens, e.network.cache.states)) for e in (roomy, tight)
    )
    assert tight_peak < 1.25e5 < roomy_peak / 2


def test_states_give_their_memory_to_growing_replies(load, seen):
    engine, members = load("qwen3_5", cache_gb=2e-4), population(2)
    cache, held = engine.network.cache, []
    with engine.decoder(members, GREEDY) as decoder:
        for episode in range(60):
            length, reply = (2, 2 + episode % 3) if episode < 50 else (100, 20)
            decoder.submit(Request(episode, episode % 2, [episode] * length, reply, 0))
        while decoder.busy:
            for reply in decoder.step():
                decoder.release(reply.episode)
            held.append((cache.states.capacity, cache.held_bytes))
    assert held[-1][0] < max(held)[0] / 2 and held[-1][1] < 1.15 * 2e5
    assert worst_error(engine, members, seen[::5]) < 3e-4


def test_rows_that_add_no_speed_are_left_out_and_change_no_reply(load, monkeypatch):
    """Long prompts with short replies, on a model whose rows are made to seem as large as a real one's."""
    monkeypatch.setattr("esopt.engines.transformers.limits.PRICE_OF_TIME", 2e6)
    prompts = [[{"role": "user", "content": f"{index} " * 100}] for index in range(48)]
    frugal, filled = load("qwen3_5"), load("qwen3_5", cache_gb=1)
    replies = [esopt.complete(engine, population(48, "low_rank"), prompts, GREEDY) for engine in (frugal, filled)]
    assert replies[0] == replies[1]
    assert frugal.network.cache.held_bytes < filled.network.cache.held_bytes / 4


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
@pytest.mark.parametrize("run_ahead", [False, True])
def test_running_out_of_memory_shrinks_the_batch(load, seen, architecture, run_ahead, monkeypatch, caplog):
    engine, members = load(architecture), population(3)
    engine._limits.run_ahead = run_ahead
    logits = engine.network.logits

    def cramped(chunks, chosen):
        if len(chunks) > 2 and len(seen) > 10:
            raise torch.OutOfMemoryError
        return logits(chunks, chosen)

    monkeypatch.setattr(engine.network, "logits", cramped)
    converse(engine, members)
    assert "Out of memory" in caplog.text
    assert worst_error(engine, members, seen) < 1e-3  # one of these prompts magnifies rounding tenfold


@pytest.mark.gpu
def test_a_gpu_that_really_runs_out_of_memory_finishes_the_work(load, caplog):
    """The keys and values alone would take 400 MB, and there is room for 128."""
    engine, members = load("qwen3_5", "bfloat16", "cuda", rows=1024), population(2)
    converse(engine, members)  # cuBLAS takes its workspaces
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**27) / total)
    try:
        with engine.decoder(members, GREEDY) as decoder:
            for episode in range(1024):
                decoder.submit(Request(episode, 0, [episode // 256, episode % 256] * 1500, 5, 0))
            replies = []
            while decoder.busy:
                for reply in decoder.step():
                    decoder.release(reply.episode)
                    replies.append(reply)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "Out of memory" in caplog.text
    assert sorted(reply.episode for reply in replies) == list(range(1024))


@DEVICES
@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
@pytest.mark.parametrize("noise", ["shared", "low_rank"])
def test_bfloat16_stays_close_to_float32(load, seen, architecture, noise, device):
    engine, members = load(architecture, "bfloat16", device), population(3, noise)
    converse(engine, members)
    models = [model_of(engine, member) for member in members]
    errors = [
        [
            (model(torch.tensor([tokens])).logits[0, -1] - logits).norm() / logits.norm()
            for model in (models[m], models[m - 1])
        ]
        for m, tokens, logits in seen
    ]
    own, another = torch.tensor(errors).mean(0)
    assert own < 0.06 < another / 5


@DEVICES
@pytest.mark.parametrize("noise", ["shared", "independent"])
@pytest.mark.parametrize("architecture", ["qwen3_5", "gpt2"])
def test_evaluating_32_members_leaves_bfloat16_weights_bit_identical(load, architecture, noise, device):
    engine = load(architecture, "bfloat16", device)
    before = engine.fingerprint()
    replies = esopt.complete(engine, population(32, noise), [[{"role": "user", "content": "Hi"}]] * 32, GREEDY)
    assert len({tuple(reply.tokens) for reply in replies}) > 8
    assert engine.fingerprint() == before


@pytest.mark.parametrize("noise", ["shared", "independent"])
@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
def test_a_long_prompt_cached_for_one_member_never_serves_another(load, architecture, noise):
    prompt = [{"role": "user", "content": "A long prompt. " * 40}]
    engine, (first, second) = load(architecture), population(2, noise)
    a, b = esopt.complete(engine, [first, second], [prompt] * 2, GREEDY)
    [fresh] = esopt.complete(load(architecture), [second], [prompt], GREEDY)
    assert a.tokens != b.tokens == fresh.tokens


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
def test_identical_prompts_among_others_do_not_disturb_them(load, seen, architecture):
    engine, members = load(architecture), population(1)
    prompts = [[1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 5, 6], [7, 8], [1, 2, 3, 4, 5, 6], [9, 9, 9]]
    with engine.decoder(members, GREEDY) as decoder:
        for episode, prompt in enumerate(prompts * 2):
            decoder.submit(Request(episode, 0, prompt, 4, 0, stable_prefix_length=len(prompt)))
        while decoder.busy:
            decoder.step()
    assert worst_error(engine, members, seen) < 3e-4


def test_finished_rows_make_room_for_waiting_ones(load):
    with load(rows=2).decoder([None], GREEDY) as decoder:
        for episode, length in enumerate([30, 2, 2, 2, 2]):
            decoder.submit(Request(episode, 0, [episode, 5], length, 0))
        order = []
        while decoder.busy:
            order += [reply.episode for reply in decoder.step()]
    assert order == [1, 2, 3, 4, 0]


def test_a_population_larger_than_one_batch_gives_the_same_replies(load):
    engine, members, prompt = load(), population(70), [{"role": "user", "content": "Hi"}]
    together = esopt.complete(engine, members, [prompt] * 70, GREEDY)
    alone = [esopt.complete(engine, [members[index]], [prompt], GREEDY)[0] for index in (0, 63, 64, 69)]
    assert [together[index].tokens for index in (0, 63, 64, 69)] == [reply.tokens for reply in alone]


def test_a_reply_that_merges_with_its_prompts_last_token_costs_one_turn_and_not_the_episode(load):
    prompt, turns = [], 12
    with load("qwen3_5").decoder([None], GREEDY) as decoder:
        for turn in range(turns):
            prompt = prompt[:-1] + [turn] * 30 + [200]
            decoder.submit(Request(0, 0, prompt, 2, 0, stable_prefix_length=len(prompt)))
            while decoder.busy:
                decoder.step()
    assert decoder.computed_tokens <= 2 * len(prompt) + 2 * turns
