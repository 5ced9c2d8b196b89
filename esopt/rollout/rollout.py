"""Plays episodes: many at once, with environments stepping while the model generates. Serves every method."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass

from esopt.config import SamplingConfig
from esopt.engines.chat import common_prefix_length
from esopt.engines.protocol import Decoder, Engine, Request
from esopt.engines.reply_format import find_reply_format
from esopt.engines.template import TextRefused
from esopt.errors import EsoptError
from esopt.es.update import Member
from esopt.rollout.conversation import Conversation
from esopt.rollout.requests import batches_of, context_of, no_room, opened, why_unfit
from esopt.seeds import derive_seed
from esopt.tasks import Problem, Task
from esopt.tasks.environments.protocol import Fault, Transition
from esopt.tasks.environments.sessions import Environments, Session
from esopt.tasks.episode import FAILURES, Ending, Episode
from esopt.text.replies import SampledText

# While the engine has other work, an environment gets between one and two times this many engine steps to answer.
# Counting steps and not seconds keeps every batch, and so every rounding, the same from one run to the next.
PATIENCE = 8


@dataclass(eq=False)
class _Live:
    number: int
    episode: Episode
    session: Session
    conversation: Conversation
    awaited: Future[Transition | Fault]
    since: int  # the engine step at which `awaited` began
    opened_thinking: str = ""  # the marker with which the template began the awaited reply
    unchanged: int | None = None  # the tokens with which all its prompts have begun, since its chat last grew


class Rollout:
    def __init__(self, engine: Engine, task: Task, environments: Environments, sampling: SamplingConfig) -> None:
        self.engine, self.task, self.environments, self.sampling = engine, task, environments, sampling
        task.reply_format = find_reply_format(engine.chat, sampling.thinking, task.tool_schemas)
        self.skill = ""
        self.on_episode: Callable[[Episode], object] = lambda episode: None
        self.computed_tokens = 0
        self._context = context_of(engine, sampling)
        self._max_turns = min(filter(None, (sampling.max_turns, task.max_turns)), default=None)

    def play(
        self,
        members: Sequence[Member | None],
        problems: Sequence[Problem],
        seed: int,
        common_sampling: bool = True,
        skills: Sequence[str] | None = None,  # one for each of `problems`
    ) -> list[list[Episode]]:
        """Every member plays every problem: [member][problem]. `[None]` is the unperturbed model."""
        table: list[list[Episode]] = []
        for group in batches_of(self.engine, members):
            episodes = [
                Episode(member - group.start, problem, derive_seed(seed, index, 0 if common_sampling else member))
                for member in range(len(members))[group]
                for index, problem in enumerate(problems)
            ]
            if skills is not None:
                for episode, skill in zip(episodes, [*skills] * len(members[group]), strict=True):
                    episode.skill = skill
            self.play_together(members[group], episodes)
            table += [episodes[row * len(problems) : (row + 1) * len(problems)] for row in range(len(members[group]))]
        for member, row in enumerate(table):
            for episode in row:
                episode.member = member
        self._score_failures([episode for row in table for episode in row])
        return table

    def play_together(self, members: Sequence[Member | None], episodes: list[Episode]) -> None:
        """Fill in `episodes`, on one decoder. Each names its member by its place in `members`."""
        with self.engine.decoder(members, self.sampling) as decoder:
            self._play_all(decoder, episodes)
            self.computed_tokens += decoder.computed_tokens

    def _play_all(self, decoder: Decoder, episodes: list[Episode]) -> None:
        unstarted = deque(enumerate(episodes))
        live: dict[int, _Live] = {}
        stepping: list[_Live] = []
        clock = 0
        while unstarted or live:
            # Twice as many as the engine decodes, so that it has work while some are with their environments.
            while unstarted and len(live) < 2 * self.engine.rows:
                number, episode = unstarted.popleft()
                session = self.environments.open(self.task.factory(episode.problem), episode.problem.seed)
                conversation = Conversation("\n\n".join(filter(None, (self.skill, episode.skill))))
                live[number] = _Live(number, episode, session, conversation, session.advance(), clock)
                stepping.append(live[number])
            due = self._due(stepping, clock, decoder.busy)
            stepping = [item for item in stepping if item not in due]
            for item, request in self._requests(list(due)):
                if request:
                    decoder.submit(request)
                else:
                    decoder.release(item.number)
                    self.environments.close(live.pop(item.number).session)
                    self.on_episode(item.episode)
            for reply in decoder.step():
                item = live[reply.episode]
                turn, text = item.episode.turns[-1], opened(reply.text, item.opened_thinking)
                turn.tokens, turn.reply, turn.cut_off = reply.tokens, text, reply.cut_off
                item.conversation.answer(reply.text)
                item.awaited, item.since = item.session.advance(SampledText(text, reply.tokens)), clock
                stepping.append(item)
            clock += 1

    def _due(self, stepping: list[_Live], clock: int, busy: bool) -> dict[_Live, None]:
        """The episodes whose environments' answers are taken now, as an ordered set."""
        if self.task.slow:
            if not busy:
                wait([item.awaited for item in stepping], return_when=FIRST_COMPLETED)
            return dict.fromkeys(item for item in stepping if item.awaited.done())
        if busy and clock % PATIENCE:
            return {}
        return dict.fromkeys(item for item in stepping if not busy or clock - item.since >= PATIENCE)

    def _requests(self, due: list[_Live]) -> Iterator[tuple[_Live, Request | None]]:
        """Each episode's next request, or None if it is over."""
        chat, sampling = self.engine.chat, self.sampling
        observed: dict[_Live, Transition] = {}
        texts = []
        for item in due:
            transition = self._take(item.awaited.result(), item.episode)
            if transition and (text := self._render(item, transition)) is not None:
                observed[item] = transition
                texts.append(text)
            else:
                yield item, None
        for (item, transition), prompt in zip(observed.items(), chat.encode(texts), strict=True):
            episode = item.episode
            if cause := why_unfit(prompt, self._context):
                episode.ending, episode.error = Ending.CONTEXT, cause
                yield item, None
                continue
            limit = min(sampling.max_tokens, transition.max_tokens or self._context, self._context - len(prompt))
            if sampling.max_episode_tokens:
                limit = min(limit, sampling.max_episode_tokens - episode.generated_tokens)
            stable_prefix_length = self._stable_prefix_length(item, prompt)
            seed = derive_seed(episode.seed, len(episode.turns))
            episode.begin_turn(transition.observation, prompt)
            yield item, Request(item.number, episode.member, prompt, limit, seed, stable_prefix_length)

    def _stable_prefix_length(self, item: _Live, prompt: list[int]) -> int:
        """How much of the prompt the next turn's will begin with, to judge by the turns so far."""
        turns = item.episode.turns
        if len(turns) + 1 == self._max_turns:
            return 0
        if item.conversation.grows:
            item.unchanged = None
            return len(prompt) - self.engine.chat.rewritten_tail(self.sampling.thinking)
        if turns:
            item.unchanged = common_prefix_length(turns[-1].prompt, prompt[: item.unchanged])
        return item.unchanged or 0

    def _render(self, item: _Live, transition: Transition) -> str | None:
        """None if the episode ends here. A shape of chat that the template cannot show ends the run."""
        chat, episode, thinking = self.engine.chat, item.episode, self.sampling.thinking
        messages = item.conversation.observe(transition)
        try:
            text = chat.render(messages, thinking, item.conversation.tools)
        except TextRefused as error:  # before the first turn, no reply can have caused that
            episode.ending, episode.error = Ending.EXCEPTION if episode.turns else Ending.INFRASTRUCTURE, str(error)
            return None
        if chat.far_exceeds(text, self._context):
            episode.ending, episode.error = Ending.CONTEXT, no_room(f"{len(text):,} characters", self._context)
            return None
        item.opened_thinking = chat.opened_thinking(messages, thinking)
        return text

    def _take(self, result: Transition | Fault, episode: Episode) -> Transition | None:
        """Record the environment's answer, and return it if the episode goes on."""
        if isinstance(result, Fault):
            if result.kind == "protocol":
                raise EsoptError(result.detail)
            episode.ending, episode.error = Ending(result.kind), result.detail
            return None
        episode.metrics = episode.metrics | result.metrics
        if episode.turns:
            episode.turns[-1].reward = result.reward
            episode.reward += result.reward
            episode.success = episode.success if result.success is None else result.success
        if result.done:
            return None
        if len(episode.turns) == self._max_turns:
            episode.ending = Ending.TURN_BUDGET
        elif self.sampling.max_episode_tokens and episode.generated_tokens >= self.sampling.max_episode_tokens:
            episode.ending = Ending.TOKEN_BUDGET
        return result if episode.ending is Ending.DONE else None

    def _score_failures(self, episodes: list[Episode]) -> None:
        """By default a failure never outranks an episode that was played out, even where rewards are negative."""
        reward = self.task.config.failure_reward
        if reward is None:
            reward = min([0.0, *(episode.reward for episode in episodes if episode.ending not in FAILURES)])
        for episode in episodes:
            if episode.ending in FAILURES:
                episode.reward, episode.success = reward, None if episode.success is None else 0.0
