"""Plays one training problem in the terminal: by hand, or by a model."""

from dataclasses import replace

from esopt.commands.terminal import printable
from esopt.config import Config
from esopt.errors import EsoptError
from esopt.rollout.conversation import Conversation
from esopt.tasks import Problem, Task, make_task
from esopt.tasks.environments.protocol import Fault, Observation
from esopt.text.messages import Message
from esopt.training.evaluation import playing


def play(
    config: Config, watch: bool, problem: int = 0, generation: int | str = "last", skill: str | None = None
) -> None:
    task = make_task(config.task)
    seeds = task.seeds("train")
    if not (isinstance(problem, int) and 0 <= problem < len(seeds)):
        raise EsoptError(f"problem must be a number from 0 to {len(seeds) - 1}, not {problem}.")
    chosen = Problem("train", seeds[problem])
    if watch:
        _watch(replace(config, workers=1), chosen, generation, skill)
    else:
        _by_hand(task, chosen, config.skill)


def _by_hand(task: Task, problem: Problem, skill: str) -> None:
    conversation, total, reply = Conversation(skill), 0.0, None
    with task.environments() as environments:
        session = environments.open(task.factory(problem), problem.seed)
        while True:
            result = session.advance(reply, retry=False).result()
            if isinstance(result, Fault):
                raise EsoptError(f"The environment failed:\n{result.detail}")
            if reply is not None:
                total += result.reward
                print(f"(reward {result.reward:g})")
            if result.done:
                _show(result.observation)
                print(_outcome(total, result.success))
                return
            messages = conversation.observe(result)
            _show(messages[-1:] if reply is not None and isinstance(result.observation, str) else messages)
            try:
                reply = input("> ")
            except EOFError:
                print(f"\nLeft before the end, with reward {total:g}.")
                return
            conversation.answer(reply)


def _watch(config: Config, problem: Problem, generation: int | str, skill: str | None) -> None:
    with playing(config, generation, skill) as (rollout, _):
        [[episode]] = rollout.play([None], [problem], config.seed)
    for turn in episode.turns:
        _show(turn.observation)
        _show([{"role": "assistant", "content": turn.reply}])
        print(f"(reward {turn.reward:g})")
    if episode.error:
        print(printable(episode.error))
    print(f"{_outcome(episode.reward, episode.success)} Ending: {episode.ending}.")


def _show(observation: Observation) -> None:
    messages: list[Message] = (
        [{"role": "user", "content": observation}] if isinstance(observation, str) else observation
    )
    for message in messages:
        if message.get("content"):
            print(printable(f"[{message['role']}] {message['content']}"))


def _outcome(reward: float, success: float | None) -> str:
    return f"Episode reward {reward:g}" + ("." if success is None else f", success {success:g}.")
