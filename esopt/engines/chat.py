"""Between chat messages and tokens."""

from collections.abc import Sequence
from functools import cache, cached_property
from itertools import compress, count
from operator import ne
from typing import Any

from esopt.engines.control_tokens import SEAMS
from esopt.engines.template import Template
from esopt.errors import EsoptError
from esopt.seeds import digest
from esopt.text.messages import Message, plain_messages
from esopt.text.thinking import unclosed_opening

PROMPT_ROLES = ("raw", "user")
CHUNK = 2**16  # characters that are tokenised at a time, to see whether a text is far too long


class Chat:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.template = tokenizer, Template(tokenizer)
        self.rewritten_tail, self._reply_header = cache(self._rewritten_tail), cache(self._find_reply_header)

    def render(self, messages: list[Message], thinking: bool, tools: list[Any] | None = None) -> str:
        """The prompt for the assistant's next turn, for `encode`. docs/environments.md describes `prefix` and `raw`."""
        plain, prefix = plain_messages(messages)
        if self._uses_template(plain):
            return self.template.render(plain, thinking, tools) + self.template.quote_reply(prefix)
        self.check(messages, thinking, tools)
        adds_bos = self.tokenizer("x")["input_ids"][0] == self.tokenizer.bos_token_id
        skill = "".join(f"{self.template.quote(message['content'])}\n\n" for message in plain[:-1])
        text = (
            plain[-1]["content"] if plain[-1]["role"] == "raw" else self.template.quote(plain[-1]["content"] + prefix)
        )
        return (self.tokenizer.bos_token if adds_bos else "") + skill + text

    def check(self, messages: list[Message], thinking: bool, tools: list[Any] | None = None) -> None:
        """Refuse a chat that the model would not see whole. This is quicker than rendering it."""
        plain, _ = plain_messages(messages)
        if self._uses_template(plain):
            self.template.check(plain, thinking, tools)
        elif [message["role"] for message in plain[:-1]] not in ([], ["system"]) or plain[-1][
            "role"
        ] not in PROMPT_ROLES:
            raise EsoptError(
                "The model has no chat template, so it can only continue a single prompt. For a conversation, set "
                "model.chat_template to a Jinja file or to the name of an instruction-tuned model."
            )
        elif tools:
            raise EsoptError("A raw prompt has no chat template to show the tools. Describe them in its text.")

    def encode(self, texts: list[str]) -> list[list[int]]:
        pieces = [SEAMS.split(text) for text in texts]
        encoded = self._tokenize([first for first, *_ in pieces])
        for tokens, (_, *later) in zip(encoded, pieces, strict=True):
            # After a line break, where SentencePiece does not put the space with which it begins a text.
            for piece, found in zip(later, self._tokenize([f"\n{piece}" for piece in later]), strict=True):
                skipped = len(self._line_break)
                tokens += found[skipped:] if found[:skipped] == self._line_break else self._tokenize([piece])[0]
        return encoded

    def far_exceeds(self, text: str, tokens: int) -> bool:
        """Whether the text has over twice as many tokens. A tokenizer takes about 100 bytes for each character."""
        left = 2 * tokens
        for start in range(0, len(text) if len(text) > max(CHUNK, left) else 0, CHUNK):
            if (left := left - len(self._tokenize([text[start : start + CHUNK]])[0])) < 0:
                return True
        return False

    def decode(self, tokens: Sequence[int], after: int | None = None) -> str:
        """All that the tokens say. Those that come `after` a token of text keep a space at their start."""
        if after is None or after in self._added_tokens:
            return self.tokenizer.decode(list(tokens), skip_special_tokens=False, clean_up_tokenization_spaces=False)
        letter, text = self._letter
        return self.decode([*letter, *tokens]).removeprefix(text)

    def opened_thinking(self, messages: list[Message], thinking: bool) -> str:
        """The marker with which the template opens the next reply's thinking, if it does."""
        if not self._uses_template(messages) or not unclosed_opening(header := self._reply_header(thinking)):
            return ""
        return unclosed_opening(header + plain_messages(messages)[1])

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        vocabulary = sorted(self.tokenizer.get_vocab().items())
        return {"template": digest(self.tokenizer.chat_template), "vocabulary": digest(vocabulary)}

    def _uses_template(self, messages: list[Message]) -> bool:
        return bool(self.tokenizer.chat_template) and messages[-1]["role"] != "raw"

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []

    @cached_property
    def _line_break(self) -> list[int]:
        return self._tokenize(["\n"])[0]

    @cached_property
    def _letter(self) -> tuple[list[int], str]:
        [tokens] = self._tokenize(["a"])
        return tokens, self.decode(tokens)

    @cached_property
    def _added_tokens(self) -> set[int]:
        return set(self.tokenizer.added_tokens_decoder)

    def _find_reply_header(self, thinking: bool) -> str:
        return self.render([{"role": "user", "content": "123"}], thinking).rpartition("123")[2]

    def _rewritten_tail(self, thinking: bool) -> int:
        """How many tokens at the end of a prompt the next turn's prompt lacks, such as an empty thinking block."""
        turns = [{"role": role, "content": "x"} for role in ("user", "assistant", "user")]
        try:
            first, second = self.encode([self.render(turns[:1], thinking), self.render(turns, thinking)])
        except EsoptError:  # a template for single turns
            return 0
        return len(first) - common_prefix_length(first, second)


def common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))
