"""A tool-calling agent, from the user's functions, prompts and rewards."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from esopt.config import ToolsConfig
from esopt.errors import EsoptError
from esopt.tasks.environments.protocol import Factory, Observation, fault_of
from esopt.tasks.episode import Problem
from esopt.tasks.examples import as_chat
from esopt.tasks.prompts import PromptEnv, PromptsTask
from esopt.tasks.rewards import Attempt, Grading
from esopt.text.messages import Message, plain_messages
from esopt.text.replies import ReplyFormat, SampledText, tokens_of
from esopt.text.tool_text import result_as_text, with_tools_as_text
from esopt.usercode.awaiting import awaited
from esopt.usercode.importing import import_named, load_named


class ToolsTask(PromptsTask):
    tool_schemas: list[Any]

    def __init__(self, config: ToolsConfig) -> None:
        if not config.tools:
            raise EsoptError("task=tools needs task.tools=my_module:TOOLS, which is a function or a list of them.")
        self.tool_schemas = _schemas(_listed(load_named(config.tools, "task.tools")))
        super().__init__(config)
        self.max_turns = config.horizon
        if own := next((e for examples in self.examples.values() for e in examples if e.tools), None):
            raise EsoptError(f"{own.place}: task=tools offers the functions of task.tools. Remove the column 'tools'.")
        # The module is on the import path by now, and its name also holds on a machine where its file does not.
        location, _, attribute = config.tools.rpartition(":")
        self._tools = f"{Path(location).stem}:{attribute}" if location.endswith(".py") else config.tools

    def code(self) -> list[Any]:
        return [*super().code(), self.config.tools]

    def openings(self) -> Iterator[tuple[str, Observation, list[Any] | None]]:
        for place, prompt, _ in super().openings():
            yield place, *_opening(as_chat(prompt), self.tool_schemas, self.reply_format)

    def grading(self, problem: Problem) -> Grading:
        grading = super().grading(problem)
        return replace(
            grading, example=grading.example._replace(prompt=as_chat(grading.example.prompt)), with_tools=True
        )

    def factory(self, problem: Problem) -> Factory:
        config = replace(self.config, tools=self._tools)
        return partial(ToolEnv, config, self.grading(problem), self.reply_format, self.tool_schemas)


class ToolEnv(PromptEnv):
    """Runs the calls in each reply. The first reply without one, or the last that is allowed, ends the episode."""

    def __init__(self, config: ToolsConfig, grading: Grading, reply_format: ReplyFormat, schemas: list[Any]) -> None:
        super().__init__(config, grading, reply_format)
        self.schemas, self.turns_left = schemas, config.horizon
        self.functions = {tool.__name__: tool for tool in _listed(import_named(config.tools, "task.tools"))}
        self.chat, self.prefix = plain_messages(as_chat(self.example.prompt))
        self.transcript: list[Message] = []
        self.tokens: list[int] = []
        self.counts = {"tools/calls": 0, "tools/errors": 0}

    def reset(self, seed: int) -> tuple[Observation, dict[str, Any]]:
        messages, tools = _opening(as_chat(self.example.prompt), self.schemas, self.reply_format)
        return messages, {"tools": tools}

    def step(self, reply: str) -> tuple[Observation, Any, bool, bool, dict[str, Any]]:
        self.tokens += tokens_of(reply)
        self.turns_left -= 1
        reply, self.prefix, unreadable = SampledText(self.prefix + reply, tokens_of(reply)), "", ""
        try:
            message = self.reply_format.agent_message(reply, self.schemas)
        except ValueError as error:
            message = {"role": "assistant", "content": self.reply_format.plain(reply)}
            unreadable = self._error(f"The tool call cannot be read: {error}")
        self.transcript.append(message)
        if not (self.turns_left and (unreadable or message.get("tool_calls"))):
            attempt = Attempt(reply, self.reply_format.plain(reply), self.transcript, self.tokens)
            reward, info = self.rewards(self.grading, attempt)
            return "", reward, True, False, info | self.counts
        # A template takes a tool message only after a call that it can show.
        results = [{"role": "user", "content": unreadable}] if unreadable else map(self._run, message["tool_calls"])
        self.transcript += (answers := list(results))
        if self.reply_format.native_tools:
            return self.chat + self.transcript, 0.0, False, False, self.counts
        return "\n".join(result_as_text(answer["content"]) for answer in answers), 0.0, False, False, self.counts

    def _run(self, call: dict[str, Any]) -> Message:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        self.counts["tools/calls"] += 1
        try:
            if name not in self.functions:
                raise ValueError(f"There is no tool {name}. The tools are {', '.join(self.functions)}.")
            result = str(awaited(self.functions[name](**arguments)))
        except Exception as error:
            if fault_of(error).kind != "exception":  # such as a lost connection, which is not the model's doing
                raise
            result = self._error(f"{type(error).__name__}: {error}")
        return {"role": "tool", "name": name, "content": result}

    def _error(self, cause: str) -> str:
        self.counts["tools/errors"] += 1
        return str({"error": cause})  # as TRL shows it


def _opening(chat: list[Message], schemas: list[Any], form: ReplyFormat) -> tuple[list[Message], list[Any] | None]:
    """The first messages, and the tools for the chat template."""
    return (chat, schemas) if form.native_tools else (with_tools_as_text(chat, schemas), None)


def _listed(tools: Any) -> list[Callable[..., Any]]:
    return [tools] if callable(tools) else list(tools)


def _schemas(tools: list[Callable[..., Any]]) -> list[Any]:
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    names = [getattr(tool, "__name__", None) for tool in tools]
    if None in names or len(set(names)) < len(names):
        raise EsoptError(f"task.tools must be functions with different names, not {tools!r:.200}.")
    try:
        return [get_json_schema(tool) for tool in tools]
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise EsoptError(
            f"task.tools: {error}\nA tool needs type hints, and a docstring that describes each argument under Args:."
        ) from error
