"""Gathers the text that `es.focus` needs, from the base model itself, and finds the focus on it."""

import logging
from dataclasses import replace

from torch import nn

from esopt.config import Config, SamplingConfig
from esopt.engines.checkpoint import Checkpoint
from esopt.engines.protocol import Request
from esopt.errors import EsoptError
from esopt.es.focus import find_focus
from esopt.es.selection import select
from esopt.es.update import Focus, Parameters
from esopt.rollout import Rollout, answer
from esopt.runs.policy import Policy
from esopt.seeds import derive_seed

log = logging.getLogger(__name__)

EPISODES, TASK_TOKENS, LONGEST = 24, 8192, 2048  # the most episodes, tokens of them all, and tokens of one
SAMPLES, SAMPLE_TOKENS = 48, 48  # of other text
OPENINGS = ("The", "In", "When", "def", "1.", "She", "Dear", "A recent", "For example,", "import", '"', "Chapter")
QUESTIONS = (
    "Tell me something that I may not know.",
    "Write a short function.",
    "Begin a story.",
    "Explain an idea from science.",
    "Pose a sum, and solve it.",
    "Give me some practical advice.",
    "Describe an event in history.",
    "Draft a polite message.",
)


def focus_for(config: Config, policy: Policy, rollout: Rollout, parameters: Parameters) -> Focus:
    """`policy` holds the base weights, or those of the generation from which training goes on."""
    log.info(f"Finding the {config.es.focus} directions of each matrix that are particular to the task.")
    task, other = _task_text(config, rollout), _other_text(config, rollout)
    if (model := policy.engine.model) is None:  # the engine is out of reach, and may fill the GPU
        named = replace(config.model, revision=policy.base["revision"], dtype="auto", device="cpu")
        checkpoint = Checkpoint(named)
        model, stored_name = checkpoint.load(), checkpoint.stored_name
    else:
        stored_name = policy.engine.stored_name
    linear = {stored_name(f"{name}.weight"): m for name, m in model.named_modules() if isinstance(m, nn.Linear)}
    shapes = {stored_name(name): tensor.shape for name, tensor in model.named_parameters()}
    chosen = set(select(parameters, shapes)) & set(select("matrices", shapes))
    return find_focus(model, {name: m for name, m in linear.items() if name in chosen}, task, other, config.es.focus)


def _task_text(config: Config, rollout: Rollout) -> list[list[int]]:
    """The last turn of each episode, with its reply. Of a long one, the end."""
    problems = rollout.task.training_problems(config.seed, 0, EPISODES)
    [episodes] = rollout.play([None], problems, derive_seed(config.seed, "focus"))
    rows = [[*episode.turns[-1].prompt, *episode.turns[-1].tokens][-LONGEST:] for episode in episodes if episode.turns]
    if not rows:
        raise EsoptError(f"es.focus needs some of the task's episodes, and none could begin:\n{episodes[0].error}")
    return rows[: TASK_TOKENS // max(map(len, rows))]


def _other_text(config: Config, rollout: Rollout) -> list[list[int]]:
    """What the model writes by itself: half of it as plain text, and half as replies in a chat."""
    chat, context = rollout.engine.chat, rollout.engine.context
    plain = [chat.tokenizer.encode(opening) for opening in OPENINGS]
    chats = chat.encode([chat.render([{"role": "user", "content": question}], False) for question in QUESTIONS])
    prompts = [kind[index % len(kind)][: context // 2] for index in range(SAMPLES // 2) for kind in (plain, chats)]
    length = min(SAMPLE_TOKENS, context // 2)
    requests = [Request(i, 0, prompt, length, derive_seed(config.seed, "other", i)) for i, prompt in enumerate(prompts)]
    replies, _ = answer(rollout.engine, [None], requests, SamplingConfig(temperature=1.0, top_p=1.0, top_k=0))
    return [prompts[reply.episode] + reply.tokens for reply in sorted(replies, key=lambda reply: reply.episode)]
