"""Episodes as YAML, for people to read."""

from collections.abc import Sequence
from typing import Any

import yaml

from esopt.engines.chat import Chat
from esopt.tasks.episode import Episode, Turn

SAMPLE_TURNS, SAMPLE_CHARACTERS = 20, 2000  # of an episode, and of one text in it
FIRST_PROMPT_CHARACTERS = 20_000  # it holds the system message and the tools' schemas


def transcripts(episodes: Sequence[Episode], chat: Chat, whole: bool) -> str:
    described = [_transcript(episode, chat, whole) for episode in episodes]
    return yaml.dump(described, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


def _transcript(episode: Episode, chat: Chat, whole: bool) -> dict[str, Any]:
    def abridged(value: Any, limit: int = SAMPLE_CHARACTERS) -> Any:
        if isinstance(value, list):
            return [{key: abridged(part) for key, part in message.items()} for message in value]
        if whole or not isinstance(value, str) or len(value) <= limit:
            return value
        half = limit // 2
        return f"{value[:half]}\n[{len(value) - 2 * half:,} characters left out]\n{value[-half:]}"

    def described(turn: Turn) -> dict[str, Any]:
        repeated, text = _rendered(turn, chat)
        return {
            "observation": abridged(turn.observation),
            **({"prompt_repeats_tokens": repeated} if repeated else {}),
            "prompt": abridged(text, SAMPLE_CHARACTERS if turn.previous else FIRST_PROMPT_CHARACTERS),
            "reply": abridged(turn.reply),
            "reward": turn.reward,
        }

    turns = episode.turns if whole else episode.turns[:SAMPLE_TURNS]
    return {
        "member": episode.member,
        "problem": episode.problem.seed,
        "reward": episode.reward,
        "success": episode.success,
        "ending": str(episode.ending),
        **({"info": dict(episode.metrics)} if episode.metrics else {}),
        **({"error": episode.error} if episode.error else {}),
        **({"skill": abridged(episode.skill)} if episode.skill else {}),
        **({"turns_left_out": len(episode.turns) - len(turns)} if len(turns) < len(episode.turns) else {}),
        "turns": list(map(described, turns)),
    }


def _rendered(turn: Turn, chat: Chat) -> tuple[int, str]:
    """How many tokens at its start the prompt shares with the one before, and the text of its other tokens."""
    prompt, start = turn.prompt, turn.shared_length
    while start and chat.decode(prompt[max(start - 4, 0) : start]).endswith("\ufffd"):  # inside a character's bytes
        start -= 1
    return start, chat.decode(prompt[start:], after=prompt[start - 1] if start else None)


class _Dumper(yaml.CSafeDumper):
    """Writes text of several lines as those lines."""


_Dumper.add_representer(
    str, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None)
)
