"""Prompts that begin the reply, and prompts without a chat template."""

import pytest
from tokenizers.processors import TemplateProcessing

import esopt
from esopt.rollout.conversation import Conversation
from esopt.tasks.environments.protocol import Transition
from tests.support import tiny

USER = {"role": "user", "content": "Count."}
PREFIX = {"role": "assistant", "content": "1, 2, ", "prefix": True}
RAW = {"role": "raw", "content": "2 + 2 ="}


@pytest.mark.parametrize("template", [tiny.TEMPLATE, tiny.REWRITING_TEMPLATE])
def test_a_prefix_ends_the_prompt(template):
    chat = esopt.Chat(tiny.tokenizer(template))
    assert chat.render([USER, PREFIX], False) == chat.render([USER], False) + "1, 2, "


def test_the_history_shows_a_prefix_and_its_reply_as_one_message():
    chat, conversation = esopt.Chat(tiny.tokenizer()), Conversation()
    conversation.observe(Transition([USER, PREFIX]))
    conversation.answer("3")
    whole = [USER, {"role": "assistant", "content": "1, 2, 3"}, USER]
    assert chat.render(conversation.observe(Transition("Count.")), False) == chat.render(whole, False)


def test_the_reply_is_what_follows_the_prefix(load):
    engine, sampling = load(), esopt.SamplingConfig(max_tokens=4, temperature=0)
    spelled_out = [{"role": "raw", "content": engine.chat.render([USER], False) + "1, 2, "}]
    begun, raw, plain = esopt.complete(engine, [None] * 3, [[USER, PREFIX], spelled_out, [USER]], sampling)
    assert begun.tokens == raw.tokens != plain.tokens
    assert begun.text == engine.chat.decode(begun.tokens)


@pytest.mark.parametrize("adds_bos", [False, True])
def test_a_raw_prompt_has_the_tokens_that_the_tokenizer_gives_it(adds_bos):
    tokenizer = tiny.tokenizer()
    tokenizer.bos_token = "<|im_start|>"
    if adds_bos:
        processor = TemplateProcessing(single="<|im_start|> $A", special_tokens=[("<|im_start|>", 256)])
        tokenizer.backend_tokenizer.post_processor = processor
    chat = esopt.Chat(tokenizer)
    [tokens] = chat.encode([chat.render([RAW], False)])
    assert tokens == tokenizer("2 + 2 =")["input_ids"] and len(tokens) == 7 + adds_bos


def test_a_skill_comes_before_a_raw_prompt():
    messages = Conversation("Be brief.").observe(Transition([RAW]))
    assert esopt.Chat(tiny.tokenizer()).render(messages, False) == "Be brief.\n\n2 + 2 ="


@pytest.mark.parametrize(
    "messages",
    [[USER, RAW], [RAW, PREFIX], [PREFIX, USER], [USER | {"prefix": True}], [RAW | {"content": None}]],
)
def test_misplaced_prefixes_and_raw_prompts_are_refused(messages):
    with pytest.raises(esopt.EsoptError, match=r"raw|prefix"):
        esopt.Chat(tiny.tokenizer()).render(messages, False)
