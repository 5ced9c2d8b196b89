"""The messages of an episode, turn by turn."""

import logging
from typing import Any

from esopt.engines.chat import Chat
from esopt.engines.reply_format import find_reply_format
from esopt.errors import EsoptError
from esopt.tasks import Task
from esopt.tasks.check import MADE_UP_REPLY
from esopt.tasks.environments.protocol import Transition
from esopt.text.messages import Message

log = logging.getLogger(__name__)


class Conversation:
    """Builds each turn's messages. A string observation adds to them, and a list replaces them."""

    def __init__(self, skill: str = "") -> None:
        self.skill = skill
        self.tools: list[Any] | None = None
        self.grows = False  # has the latest observation shown that what came before is kept?
        self._messages: list[Message] = []

    def observe(self, transition: Transition) -> list[Message]:
        observation, earlier = transition.observation, self._messages
        if isinstance(observation, str):
            self._messages = [*earlier, {"role": "user", "content": observation}]
        else:
            self._messages = list(observation)
        kept = earlier[:-1]  # the last reply may come back restructured
        self.grows = isinstance(observation, str) or (bool(kept) and self._messages[: len(kept)] == kept)
        self.tools = self.tools if transition.tools is None else transition.tools
        messages = list(self._messages)
        if transition.suffix:
            messages[-1] = _with_text(messages[-1], transition.suffix)
        if self.skill and messages[0]["role"] == "system":
            messages[0] = _with_text(messages[0], self.skill)
        elif self.skill:
            messages.insert(0, {"role": "system", "content": self.skill})
        return messages

    def answer(self, reply: str) -> None:
        self._messages.append({"role": "assistant", "content": reply})


def _with_text(message: Message, text: str) -> Message:
    content = message.get("content") or ""
    if isinstance(content, list):
        return message | {"content": [*content, {"type": "text", "text": f"\n\n{text}"}]}
    return message | {"content": f"{content}\n\n{text}" if content else text}


def check_template(task: Task, samples: list[list[Transition]], skill: str, thinking: bool, chat: Chat) -> None:
    """Tell the task how this model replies, and refuse it if the chat template cannot show it whole.

    `samples` are those of `check_task`.
    """
    task.reply_format = find_reply_format(chat, thinking, task.tool_schemas)
    if task.tool_schemas:
        log.info(f"Tools are called in {"the model's own" if task.reply_format.native_tools else 'the text'} format.")
    for place, observation, tools in task.openings():
        try:
            chat.check(Conversation(skill).observe(Transition(observation)), thinking, tools)
        except EsoptError as error:
            raise EsoptError(f"{place}: {error}") from error
    for transitions in samples:
        conversation = Conversation(skill)
        for transition in transitions:
            chat.check(conversation.observe(transition), thinking, conversation.tools)
            conversation.answer(MADE_UP_REPLY)
