"""Language models as analysts or judges: many prompts at once, and no reply paid for twice."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict, dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import esopt
from esopt import EsoptError
from experiments.skills import store

Prompt = list[dict[str, Any]]  # chat messages. The last may be a prefix of the reply, as in esopt's environments.


class Answer(NamedTuple):
    text: str
    cut_off: bool = False  # by a token limit. With no text: the prompt itself did not fit.


TOO_LONG = Answer("", True)
Keep = Callable[[int, Answer], None]


class Model(ABC):
    cache: Path | str

    def ask(self, prompts: Sequence[Prompt], seed: int = 0) -> list[Answer]:
        """A reply to each prompt. Each is stored as it arrives, and only another `seed` gets another."""
        identity = self.identity()
        keys = [sha256(json.dumps([identity, seed, p], sort_keys=True).encode()).hexdigest() for p in prompts]
        paths = [Path(self.cache, f"{key}.json").expanduser() for key in keys]
        missing = {path: prompt for path, prompt in zip(paths, prompts, strict=True) if not path.exists()}
        if places := list(missing):
            places[0].parent.mkdir(parents=True, exist_ok=True)  # fails before anything is paid for

            def keep(index: int, answer: Answer) -> None:
                if answer != TOO_LONG:  # that cost nothing, and a server may be given a longer context
                    store.write(places[index], answer._asdict())

            self.generate(list(missing.values()), seed, keep)
        return [Answer(*store.read(path, *Answer._fields)) if path.exists() else TOO_LONG for path in paths]

    @abstractmethod
    def identity(self) -> Any:
        """All that a reply depends on besides its prompt and seed, as JSON data."""

    @abstractmethod
    def generate(self, prompts: list[Prompt], seed: int, keep: Keep) -> None:
        """Call `keep(index, answer)` for each prompt."""


@dataclass
class LocalModel(Model):
    """The weights that an engine holds now, such as the agent's own."""

    engine: Any
    cache: Path | str
    sampling: esopt.SamplingConfig = field(default_factory=lambda: esopt.SamplingConfig(max_tokens=2048))

    def identity(self) -> Any:
        return [self.engine.fingerprint(), asdict(self.sampling)]

    def generate(self, prompts: list[Prompt], seed: int, keep: Keep) -> None:
        engine, sampling = self.engine, self.sampling
        room = min(sampling.max_context or engine.context, engine.context)
        tokens = engine.chat.encode([engine.chat.render(prompt, sampling.thinking) for prompt in prompts])
        fitting = [index for index, prompt in enumerate(tokens) if len(prompt) < room]
        for start in range(0, len(fitting), engine.rows):
            batch = fitting[start : start + engine.rows]
            chosen, batch_seed = [prompts[index] for index in batch], esopt.derive_seed(seed, start)
            replies = esopt.complete(engine, [None] * len(batch), chosen, sampling, batch_seed)
            for index, reply in zip(batch, replies, strict=True):
                last = prompts[index][-1]
                keep(index, Answer((last["content"] if last.get("prefix") else "") + reply.text, reply.cut_off))


@dataclass
class Endpoint(Model):
    """Any server with OpenAI's chat API. An outage raises ConnectionError, which esopt never takes for a reward."""

    url: str
    model: str
    cache: Path | str
    key_variable: str = field(default="", repr=False)  # names an environment variable. Without it, no key is sent.
    options: dict[str, Any] = field(default_factory=dict)  # more fields of each request, such as `temperature`
    workers: int = 16
    retries: int = 8  # of a rate limit or server error, after the pause that the server asks for or a growing one
    timeout: float = 600.0

    def __post_init__(self) -> None:
        parts = urlsplit(self.url)  # the messages repeat no value, in case it is a key in the wrong place
        if parts.scheme not in ("http", "https") or not parts.hostname or not self.model:
            raise EsoptError("An endpoint needs a model's name, and a URL such as http://localhost:8000/v1.")
        if "@" in parts.netloc or parts.query:
            raise EsoptError("An endpoint's URL is shown in messages, so it may hold no password or query.")
        self._key()

    def identity(self) -> Any:
        return [self.url.rstrip("/"), self.model, self.options]

    def check(self) -> None:
        """Ask one short question now, so that a wrong address or key does not show only after hours of training."""
        try:
            self.generate([[{"role": "user", "content": "Say yes."}]], 0, lambda *_: None)
        except ConnectionError as error:
            raise EsoptError(f"The endpoint does not answer: {error}") from None

    def generate(self, prompts: list[Prompt], seed: int, keep: Keep) -> None:
        import openai

        # Left to itself, the client would send the user's OpenAI account to whichever server this is.
        unsent = ["OpenAI-Organization", "OpenAI-Project", *([] if self._key() else ["Authorization"])]
        headers = dict.fromkeys(unsent, openai.omit)
        client = openai.OpenAI(
            base_url=self.url, api_key=self._key() or "none", max_retries=self.retries, timeout=self.timeout
        )

        def call(index: int) -> None:
            messages: Any = [message for message in prompts[index] if not message.get("prefix")]  # not in the API
            keep(index, self._reply(client, messages, headers))

        with client, ThreadPoolExecutor(self.workers) as threads:
            try:
                for done in as_completed([threads.submit(call, index) for index in range(len(prompts))]):
                    done.result()
            finally:
                threads.shutdown(cancel_futures=True)  # calls under way are paid for, so they finish and are kept

    def _reply(self, client: Any, messages: Prompt, headers: dict[str, Any]) -> Answer:
        import openai

        failure: Exception = ConnectionError(f"{self.url} keeps answering with something other than a chat completion.")
        for _ in range(3):
            try:
                choice = client.chat.completions.create(
                    model=self.model, messages=messages, extra_headers=headers, extra_body=self.options
                ).choices[0]
                return Answer(self._hidden(choice.message.content or " "), choice.finish_reason == "length")
            except openai.APIError as error:
                status, message = getattr(error, "status_code", 500), self._hidden(f"{self.url}: {error}")[:1000]
                if status == 200:  # a body that is not JSON
                    continue
                if status == 413 or (status == 400 and "context" in message.removeprefix(self.url).lower()):
                    return TOO_LONG
                failure = ConnectionError(message) if status in (408, 429) or status >= 500 else EsoptError(message)
                break
            except (ValueError, AttributeError, TypeError, IndexError):
                continue
        raise failure  # outside the handler, so that no traceback leads to a response that quotes the key

    def _key(self) -> str:
        key = os.environ.get(self.key_variable, "").strip() if self.key_variable else ""
        if self.key_variable and not (key and key.isascii() and key.isprintable()):
            raise EsoptError("The endpoint's key variable holds no key. Give the variable's name, and export it.")
        return key

    def _hidden(self, text: str) -> str:
        key = self._key()
        return text.replace(key, "[key]") if len(key) >= 8 else text  # a shorter one is a placeholder, such as EMPTY
