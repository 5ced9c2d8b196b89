"""The tool-calling agent, in the text format and in models' own."""

import json
import random
import runpy
import shlex
from pathlib import Path

import pytest
import trl

import esopt
from esopt import EsoptError, Problem
from esopt.cli import main
from esopt.engines.template import TextRefused
from esopt.rollout import check_template
from esopt.rollout.conversation import Conversation
from esopt.tasks.environments.protocol import Instance
from esopt.text.replies import ReplyFormat, SampledText
from esopt.text.tool_text import with_tools_as_text
from esopt.usercode.importing import import_named
from tests.support import tiny
from tests.support.documents import blocks

CODE = "tests.support.rewards"
ADD = '<tool_call>{"name": "add", "arguments": {"a": 40, "b": 2}}</tool_call>'
ADD_IN_XML = "<tool_call>\n<function=add>\n<parameter=a>\n40\n</parameter>\n<parameter=b>\n2\n</parameter>\n</function>\n</tool_call>"  # noqa: E501


def task_of(reward="exact", tools="TOOLS", **settings):
    Path("rows.jsonl").write_text(json.dumps({"prompt": "What is 40 + 2?", "answer": "42"}))
    code = {"reward": f"{CODE}:{reward}", "tools": f"{CODE}:{tools}"}
    return esopt.make_task(esopt.ToolsConfig(train="rows.jsonl", eval="rows.jsonl", **code, **settings))


def chat_of(model):
    """With a real model's chat template, of which TRL keeps copies."""
    return esopt.Chat(tiny.tokenizer((Path(trl.__file__).parent / f"chat_templates/{model}.jinja").read_text()))


def play(task, chat, *replies):
    """The last prompt, and the last answer of the environment."""
    check_template(task, [], "", False, chat)
    environment, conversation = Instance(task.factory(Problem("eval", 0))), Conversation()
    result = environment.reset(0)
    for reply in replies:
        prompt = chat.decode(*chat.encode([chat.render(conversation.observe(result), False, conversation.tools)]))
        conversation.answer(reply)
        result = environment.step(reply)
    return prompt, result


@pytest.mark.parametrize(
    ("model", "native", "call"),
    [
        ("smollm2", False, ADD),
        ("gemma", False, ADD),
        ("llama3_1", False, ADD),
        ("qwen2_5", True, ADD),
        ("qwen3", True, ADD),
        ("qwen3_5_think", True, ADD_IN_XML),
        ("gemma4", True, "<|tool_call>call:add{a:40,b:2}<tool_call|>"),
    ],
    ids=lambda value: str(value)[:14],
)
def test_a_call_is_run_and_its_result_is_shown(model, native, call):
    task = task_of()
    prompt, result = play(task, chat_of(model), call, "42")
    assert task.reply_format.native_tools == native == ("You can call these tools" not in prompt)
    assert "Add two numbers." in prompt and "42" in prompt.partition("What is 40 + 2?")[2]
    assert (result.done, result.reward, result.success, result.metrics["tools/calls"]) == (True, 1, 1, 1)


def test_a_tokenizer_s_own_response_template_reads_its_calls():
    from trl.chat_template_utils import llama3_template

    task, chat = task_of(), chat_of("llama3_1")
    chat.tokenizer.response_template = llama3_template
    chat.tokenizer.add_special_tokens({"eos_token": "<|eot_id|>"})
    call = SampledText('{"name": "add", "parameters": {"a": 40, "b": 2}}', [chat.tokenizer.eos_token_id])
    prompt, result = play(task, chat, call, "42")
    assert task.reply_format.native_tools and "ipython" in prompt and result.metrics["tools/calls"] == 1
    two_calls = {"role": "assistant", "tool_calls": [{"name": "add"}, {"name": "add"}]}
    with pytest.raises(TextRefused):  # which ends the episode, and not the run
        chat.render([{"role": "user", "content": "Add."}, two_calls], False)


@pytest.mark.parametrize("model", ["smollm2", "qwen3"])
@pytest.mark.parametrize(
    ("call", "shown"),
    [
        ('{"name": "add", "arguments": {"a": 1', "cannot be read"),
        ('{"arguments": {}}', 'needs a "name"'),
        ('{"name": "add", "arguments": [1]}', "must be an object"),
        ('{"name": "exit", "arguments": {}}', "There is no tool exit. The tools are add, echo."),
        ('{"name": "add", "arguments": {"a": 1}}', "missing 1 required"),
    ],
)
def test_the_model_sees_its_mistake_and_may_try_again(model, call, shown):
    prompt, result = play(task_of(), chat_of(model), f"<tool_call>{call}</tool_call>", ADD, "42")
    assert shown in prompt and (result.reward, result.metrics["tools/errors"]) == (1, 1)


def test_a_lost_connection_is_not_shown_to_the_model():
    call = '<tool_call>{"name": "echo", "arguments": {"text": "unplug"}}</tool_call>'
    assert play(task_of(), chat_of("smollm2"), call)[1].kind == "machinery"


def test_calls_in_thinking_and_in_the_last_reply_are_not_run():
    for task, reply in ((task_of(), f"<think>{ADD}</think>41"), (task_of(horizon=1), ADD)):
        _, result = play(task, chat_of("smollm2"), reply)
        assert result.done and result.metrics["tools/calls"] == 0


def test_a_trl_function_gets_the_whole_transcript():
    play(task_of("spy"), chat_of("smollm2"), f"Twice. {ADD}\n{ADD}", "42")
    [completion] = import_named(f"{CODE}:spy", "task.reward").__globals__["calls"][-1]["completions"]
    expected = [("assistant", "Twice."), ("tool", "42"), ("tool", "42"), ("assistant", "42")]
    assert [(message["role"], message["content"]) for message in completion] == expected


def test_any_call_that_the_text_format_writes_is_read_back():
    generator = random.Random(0)
    pieces = ["a", "é", '"', "\\", "\n", "{", "}", "<tool_call>", "</tool_call>", " "]
    for _ in range(200):
        texts = ["".join(generator.choices(pieces, k=5)) for _ in range(generator.randint(1, 3))]
        calls = [{"type": "function", "function": {"name": "echo", "arguments": {"text": text}}} for text in texts]
        chat = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "", "tool_calls": calls}]
        assert ReplyFormat().agent_message(with_tools_as_text(chat, [])[1]["content"], []) == chat[1]


def test_a_function_without_a_schema_is_refused():
    with pytest.raises(EsoptError, match=r"(?s)exact.*docstring"):
        task_of(tools="exact")


def test_the_page_on_tools(model_folder, capsys):
    Path("shop.py").write_text(blocks("tools.md", "python")[0])
    prepare, train = map(shlex.split, blocks("tools.md", "sh")[0].replace("\\\n", "").splitlines())
    runpy.run_path(prepare[1], run_name="__main__")
    train = [*train[1:], f"model.name={model_folder()}", "task.processes=1"]
    assert main(train) == 0 and "Trained 2 generations" in capsys.readouterr().out
    assert main([*train, "es.generations=3"]) == 0

    call, result = (line.partition(":")[2].strip() for line in blocks("tools.md", "text")[0].splitlines())
    assert esopt.make_task(esopt.configure(*train[1:]).task).factory(Problem("eval", 0))().step(call)[0] == result


def test_any_rollout_uses_its_models_own_format(load):
    """As in the further processes of GRPO, which check no template."""
    task, engine = task_of(), load()
    engine.chat = chat_of("qwen3")
    with task.environments() as environments:
        [[episode]] = esopt.Rollout(engine, task, environments, esopt.SamplingConfig(1)).play(
            [None], [Problem("eval", 0)], 0
        )
    assert "<tools>" in engine.chat.decode(episode.turns[0].prompt)


def test_a_users_environment_gets_a_plain_string():
    class Typed:
        def reset(self, seed):
            return "Go.", {}

        def step(self, reply):
            return "", type(reply) is str, True, False, {}

    environment = Instance(Typed)
    environment.reset(0)
    assert environment.step(SampledText("Gone.", [1])).reward == 1
