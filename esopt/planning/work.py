"""The shape of a task's episodes in tokens, from playing a few with made-up replies."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean

from esopt.config import Config, SamplingConfig
from esopt.engines.chat import Chat, common_prefix_length
from esopt.engines.protocol import Decoder, Engine, Reply, Request
from esopt.errors import EsoptError
from esopt.es.update import Member, Update
from esopt.rollout import Rollout
from esopt.tasks import Task
from esopt.tasks.environments.sessions import Environments
from esopt.tasks.episode import Episode

EPISODES = 6


@dataclass(frozen=True)
class Work:
    """Of a mean episode. All but `turns` are in tokens."""

    turns: float
    reply: float  # of a turn
    prefill: float  # of a turn, without what the cache holds already
    shared: float  # the opening that all prompts have
    kept: float  # what a turn takes over from the one before, beyond that
    context: float  # a turn's prompt and reply
    longest: int  # the longest context of any episode
    slowest: float  # all the replies of the episode that has most
    distinct: float  # its turns' contexts, without any that the next one continues

    @classmethod
    def of(cls, episodes: Sequence[Episode]) -> "Work":
        played = [episode.turns for episode in episodes if episode.turns]
        if not played:
            raise EsoptError(f"No episode could begin:\n{episodes[0].error}")
        turns = [turn for own in played for turn in own]
        first = turns[0].prompt
        shared = min(common_prefix_length(first, turn.prompt) for turn in turns) if played[1:] else 0
        kept = continued = 0
        for before, turn in (pair for own in played for pair in pairwise(own)):
            text = [*before.prompt, *before.tokens]
            kept += max((common := common_prefix_length(text, turn.prompt)) - shared, 0)
            continued += len(text) * (common == len(text))
        contexts = [len(turn.prompt) + len(turn.tokens) for turn in turns]
        return cls(
            turns=len(turns) / len(played),
            reply=fmean(len(turn.tokens) for turn in turns),
            prefill=max(fmean(len(turn.prompt) for turn in turns) - shared - kept / len(turns), 1),
            shared=shared,
            kept=kept / len(turns),
            context=fmean(contexts),
            longest=max(contexts),
            slowest=max(sum(len(turn.tokens) for turn in own) for own in played),
            distinct=(sum(contexts) - continued) / len(played),
        )

    def lasting(self, turns: float) -> "Work":
        share = turns / self.turns
        return replace(self, turns=turns, slowest=self.slowest * share, distinct=self.distinct * share)


def sample_work(config: Config, task: Task, environments: Environments, chat: Chat, context: int, reply: int) -> Work:
    """If every reply had `reply` tokens, or as many as its turn allows."""
    rollout = Rollout(_MadeUpReplies(chat, context, reply), task, environments, config.sampling)
    rollout.skill = config.skill
    return Work.of(rollout.play([None], task.training_problems(config.seed, 0, EPISODES), config.seed)[0])


class _MadeUpReplies(Engine):
    """It is its own decoder."""

    parameter_count, rows, computed_tokens = 0, EPISODES, 0

    def __init__(self, chat: Chat, context: int, length: int) -> None:
        self.chat, self.context, self._length = chat, context, length
        [[self._first, *_], [*_, self._word]] = chat.encode(["a", "a a"])
        self._replies: list[Reply] = []

    @property
    def busy(self) -> bool:
        return bool(self._replies)

    def submit(self, request: Request) -> None:
        tokens = [self._first] + [self._word] * (min(self._length, request.max_tokens) - 1)
        self._replies.append(Reply(request.episode, tokens, self.chat.decode(tokens), cut_off=False))

    def step(self) -> list[Reply]:
        replies, self._replies = self._replies, []
        return replies

    def release(self, episode: int) -> None:
        """Nothing is kept."""

    def capacity(self, member: Member | None) -> int:
        return 1

    @contextmanager
    def decoder(self, members: Sequence[Member | None], sampling: SamplingConfig) -> Iterator[Decoder]:
        yield self

    def apply(self, update: Update) -> None:
        raise NotImplementedError

    def fingerprint(self) -> str:
        raise NotImplementedError
