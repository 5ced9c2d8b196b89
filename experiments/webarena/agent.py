"""One episode of the web agent on any BrowserGym task, with the paper's limits."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from browsergym.core.task import AbstractBrowserTask

from experiments.webarena.actions import parse
from experiments.webarena.browser import Chromium, Tab
from experiments.webarena.prompts import PROMPTS, Message

STUCK = 5  # unparsable or identical replies in a row


@dataclass(frozen=True)
class Rules:
    prompt: str = "full"
    actions: int = 30
    pause: float = 0.0  # the least seconds from an action to the next look at the page
    seconds: float = 1200.0  # in the browser. Time spent waiting for the model depends on the batch, not on the agent.


@dataclass
class WebEpisode:
    make_task: Callable[[int], AbstractBrowserTask]
    chromium: Chromium
    rules: Rules

    def reset(self, seed: int) -> tuple[list[Message], dict[str, Any]]:
        self.task, self.tab = self.make_task(seed), Tab(self.chromium, self.rules.pause)
        self.replies: list[str] = []
        self.seconds = 0.0
        with self.tab.watched():
            self.goal = self.tab.open(self.task)
            return self._observe(), {}

    def step(self, reply: str) -> tuple[list[Message] | str, float, bool, bool, dict[str, Any]]:
        if self.seconds > self.rules.seconds:
            raise RuntimeError(f"The episode has spent over {self.rules.seconds:g} seconds in the browser.")
        self.replies.append(reply)
        action, started = parse(reply), time.monotonic()
        answer = action.argument if action and action.name == "exit" else None
        over = answer is not None or len(self.replies) == self.rules.actions or self._stuck()
        with self.tab.watched():
            if action and answer is None:
                self.tab.act(action)
            self.seconds += time.monotonic() - started
            # BrowserGym's tasks find the answer in a chat. An episode that a limit ends is scored with an empty one.
            chat = [{"role": "assistant", "message": answer or ""}] if over else []
            reward, done, _, _ = self.task.validate(self.tab.page, chat)
            return "" if over or done else self._observe(), reward, over or done, False, {"success": reward}

    def close(self) -> None:
        with self.tab.watched():
            self.task.teardown()
            self.tab.close()

    def _observe(self) -> list[Message]:
        prompt = PROMPTS[self.rules.prompt]
        return prompt.messages(self.goal, self.replies, self.tab.observe(prompt.boxes))

    def _stuck(self) -> bool:
        latest = self.replies[-STUCK:]
        return len(latest) == STUCK and (len(set(latest)) == 1 or not any(map(parse, latest)))
