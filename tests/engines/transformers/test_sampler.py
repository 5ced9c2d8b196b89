import pytest
import torch
import transformers

from esopt import SamplingConfig
from esopt.engines import Request
from esopt.engines.chat import Chat
from esopt.engines.drafts import Draft
from esopt.engines.transformers.sampler import Sampler, _highest
from tests.support import tiny

CHAT = Chat(tiny.tokenizer())
END = 257


def draw(config, logits, prompt, seeds):
    drafts = [Draft(Request(0, 0, prompt, 9, seed)) for seed in seeds]
    return Sampler(config, CHAT, {END}).choose(drafts, logits.expand(len(drafts), -1)).tolist()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 4},
        {"top_p": 0.6},
        {"min_p": 0.3},
        {"repetition_penalty": 2.0},
        {"presence_penalty": 1.5},
        {"temperature": 0.7, "top_k": 6, "top_p": 0.8, "min_p": 0.1, "presence_penalty": 1, "repetition_penalty": 1.2},
    ],
    ids=str,
)
def test_the_distribution_is_that_of_transformers(settings):
    config = SamplingConfig(**{"temperature": 1.0, "top_k": 0, "top_p": 1.0} | settings)
    logits, prompt = torch.tensor([[0.3, 2.0, -1.0, 1.1, 0.9, -0.2, 1.6, 0.0, -2.0, 0.5]]), [1, 5, 1, 3]
    ids = torch.tensor([prompt])
    scores = transformers.RepetitionPenaltyLogitsProcessor(float(config.repetition_penalty))(ids, logits.clone())
    scores[0, [1, 3, 5]] -= config.presence_penalty
    for warper in (
        transformers.TemperatureLogitsWarper(config.temperature),
        transformers.TopKLogitsWarper(config.top_k or 10),
        transformers.TopPLogitsWarper(config.top_p),
        transformers.MinPLogitsWarper(config.min_p),
    ):
        scores = warper(ids, scores)
    expected = scores.softmax(-1)[0]
    found = torch.tensor(draw(config, logits, prompt, range(20_000))).bincount(minlength=10) / 20_000
    assert torch.equal(found > 0, expected > 0)
    torch.testing.assert_close(found, expected, atol=0.012, rtol=0)


def test_a_seed_gives_the_same_token_in_any_batch():
    config, logits = SamplingConfig(top_k=0, top_p=1), torch.zeros(1, 200)
    assert draw(config, logits, [1], range(20)) == [draw(config, logits, [1], [seed])[0] for seed in range(20)]


def test_broken_logits_still_give_a_token():
    logits = torch.tensor([[float("nan"), float("inf"), 0.0, -float("inf")]])
    assert set(draw(SamplingConfig(), logits, [1], range(20))) == {1}


@pytest.mark.parametrize(
    ("script", "stop", "text", "length", "cut_off"),
    [
        ("ab<|im_end|>cd", [], "ab", 3, False),
        ("abcdefghijklmnop", [], "abcdefghijkl", 12, True),
        ("go\nSeen: x", ["zzz", "Seen:"], "go\n", 8, False),
        ("a€€b", ["€€"], "a", 7, False),
        ("abcdefghijk<|im_end|>", [], "abcdefghijk", 12, False),
        ("b<|im_end|>", ["ab"], "b", 2, False),  # the prompt ends in "a", and is no part of the reply
    ],
)
def test_how_replies_end(script, stop, text, length, cut_off):
    sampler = Sampler(SamplingConfig(temperature=0, stop=stop), CHAT, {END})
    prompt, tokens = CHAT.encode(["a", script])
    draft = Draft(Request(0, 0, prompt, 12, 0))
    reply = next(filter(None, (sampler.extend(draft, token) for token in tokens)))
    assert (reply.text, reply.tokens, reply.cut_off) == (text, tokens[:length], cut_off)


def test_the_search_by_blocks_finds_the_top_k():
    logits = torch.randn(9, 128 * 100, generator=torch.Generator().manual_seed(0))
    logits[0, 300:310] += 9  # many in one block
    assert all(map(torch.equal, _highest(logits, 20), logits.topk(20)))
