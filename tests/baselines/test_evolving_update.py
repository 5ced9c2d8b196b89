"""Evolving-RL's skills, advantages and loss, against values worked out by hand and a plain implementation."""

import json
import math
import random

import pytest
import torch
from esopt_baselines.distributed.team import Team
from esopt_baselines.evolving.extractor import Round
from esopt_baselines.evolving.skills import LEAD_IN, WrittenSkill, is_clean, read_skill
from esopt_baselines.evolving.update import EvolvingRL, skill_rewards, step_advantages
from esopt_baselines.settings import EvolvingConfig

import esopt
from tests.support.updates import episode, plain_gradients, plain_log_probabilities

GOOD, UNPARSED, ODD = WrittenSkill("", True, True), WrittenSkill("", False, True), WrittenSkill("", True, False)


def test_the_fullest_skill_in_a_reply_is_shown_as_markdown():
    steps = [{"step": 1, "completion_condition": "it is hot"}, "Put it down"]
    full = {"name": "Heat", "description": "Use the microwave.", "workflow": steps, "when_to_use": "Always", "x": "y"}
    reply = f'It {{failed}}. {{"name": "a", "description": "b"}}\n```json\n{json.dumps(full, indent=8)}\n```'
    body = "# Heat\nUse the microwave.\n\n## When to use\nAlways\n\n## Workflow\n"
    body += "- step: 1; completion condition: it is hot\n- Put it down"
    assert read_skill(reply) == (f"{LEAD_IN}\n\n{body}", True, True)


@pytest.mark.parametrize(
    "reply", ['{"name": "a"}', '{"name": "a", "description": 3}', '{"name": "a", "description": "b', '{"a":[' * 2000]
)
def test_a_reply_without_a_skill_is_shown_as_it_is(reply):
    assert read_skill(reply)[:2] == (f"{LEAD_IN}\n\n{reply}", False)


def test_any_reply_gives_text_that_a_tokenizer_takes():
    assert read_skill(" ").text == ""
    assert read_skill(r'{"name": "a", "description": "\ud800"}') == (f"{LEAD_IN}\n\n# a\n?", True, False)
    generator = random.Random(0)
    parts = ['{"name": "a", "description": "b", "workflow":', *"{}[],:", '"x"', "null", "1", r'"\udc00"', '"metadata":']
    skills = [read_skill("".join(generator.choices(parts, k=6))) for _ in range(3000)]
    assert all(skill.text.encode() for skill in skills) and any(skill.parsed for skill in skills)


def test_the_filter_at_each_of_its_limits():
    line, others = "twelve chars\n", "a\nb\nc\n"
    passing = ["go \u2192 \u201cthere\u201d \u2264 5\u00b0\u00a0\t", "a" * 7, "go " * 7, "open door " * 3, "a b " * 9]
    passing += [line * 2, line * 3 + others + "d", "eleven char\n" * 3]
    failing = ["a" * 8, "go " * 8, "open door " * 4, "go to the door " * 4, line * 3 + others]
    failing += list("\x00\x7f\u200b\ue000\u0378\ufffd\uff01\uff61\u0301\U0001d400\u27e8\u00e9\u4e2d")
    assert [text for text in passing if not is_clean(text)] == []
    assert [text for text in failing if is_clean(text)] == []


def test_a_skill_earns_its_mean_unless_it_is_unusable():
    def rewards(table, **settings):
        trials = [[episode(reward) for reward in row] for row in table]
        return skill_rewards(Round(episode(0), [], [GOOD, UNPARSED, ODD], trials), EvolvingConfig(**settings))

    assert rewards([[10, 0], [10, 10], [0, 4]]) == [5, 0, 0]
    assert rewards([[10, 0], [10, 10], [0, 4]], filter=False) == [5, 0, 2]
    assert rewards([[-3, -1], [-1, -1], [1, 1]]) == [-2, -2, -2]  # failing never pays


def steps(*rewards):
    played = episode(sum(rewards), *[(b"page %d" % index, b"ab"[: index + 1]) for index in range(len(rewards))])
    for turn, reward in zip(played.turns, rewards, strict=True):
        turn.reward = reward
    return played


def test_steps_are_compared_by_their_index():
    # First steps: 1, 1, 0, 0. Second: 1, 0. Then one episode is alone: right, and wrong.
    found = step_advantages([steps(1, 1, 1, 0), steps(1, 0), steps(0), steps(), steps(0)])
    assert found == pytest.approx([1, 1, 1, -1, 1, -1, -1, -1])
    third = math.sqrt(0.5)  # of 1, 1, 0: (1/3) / (sqrt(2)/3)
    found = step_advantages([steps(1, 1, 1), steps(1, 1), steps(1, 0)])
    assert found == pytest.approx([0, third, third, 0, third, 0, -2 * third])
    assert step_advantages([steps(1, 1)]) == [1, 1]


# Three skills on two problems. The first keeps its history but for one rewritten reply. The third skill is odd.
TRIALS = [
    [episode(10, (b"1ab", b"cd"), (b"1abcde", b"fgh")), episode(10, (b"1x", b"y"))],
    [episode(0, (b"2ab", b"c"), (b"2abCe", b"fg")), episode(10, (b"2x", b"yz"))],
    [episode(10, (b"3ab", b"q")), episode(10, (b"3x", b"w"))],
]
WRITTEN = [episode(0, (b"source", reply)) for reply in (b"one", b"second", b"3")]
ROUND = Round(episode(10, (b"never", b"trained")), WRITTEN, [GOOD, GOOD, ODD], TRIALS)
# Skills earn 10, 5 and 0: a deviation of sqrt(50/3). The first problem pays 10, 0 and 10: sqrt(200/9). The second ties.
SKILL, WIN = 5 / (math.sqrt(50 / 3) + 1e-6), (10 / 3) / (math.sqrt(200 / 9) + 1e-6)
EXTRACTOR = [(written.turns, z) for written, z in zip(WRITTEN, (SKILL, 0, -SKILL), strict=True)]
SOLVER = [(played.turns, z) for played, z in zip(ROUND, (WIN, 0, -2 * WIN, 0, WIN, 0), strict=True)]
# By turn: first turns pay 0, 10, 0, 10, 10, 10, which is the first problem's spread again. Second turns pay 10 and 0.
BY_INDEX = (-2 * WIN, 1, WIN, -2 * WIN, -1, WIN, WIN, WIN)
SOLVER_TURNS = [([turn], z) for turn, z in zip((t for played in ROUND for t in played.turns), BY_INDEX, strict=True)]


@pytest.mark.parametrize(
    ("setting", "extractor", "solver"),
    [
        ("evolving.sample=episode", EXTRACTOR, SOLVER),
        ("evolving.sample=turn", EXTRACTOR, SOLVER_TURNS),
        ("evolving.extractor_weight=0", [], SOLVER),
        ("evolving.solver_weight=0", EXTRACTOR, []),
    ],
    ids=["episodes", "turns", "solver only", "extractor only"],
)
def test_gradients_are_those_of_the_papers_loss(load, gradients, setting, extractor, solver):
    settings = ["rl.epochs=2", "rl.kl=0.3", "rl.temperature=0.7", "rl.micro_batch_tokens=30", "rl.learning_rate=1e-3"]
    settings += ["rl.clip=0.1", "evolving.clip_high=0.15", "evolving.entropy_penalty=0.4", "evolving.solver_weight=0.9"]
    config, engine = esopt.configure("method=evolving_rl", "model.device=cpu", *settings, setting), load()
    algorithm = EvolvingRL(engine.model, engine.chat.tokenizer, config, Team(config))
    assert 0 < algorithm.update([ROUND], seed=0)["clip_fraction"] < 1 and len(gradients) == 2
    assert algorithm.optimizer.adam.param_groups[0]["betas"] == (0.9, 0.98)

    base, model = load().model, load().model.requires_grad_(True)
    samples = [(turns, 0.2 * z, 0.4) for turns, z in extractor] + [(turns, 0.9 * z, 0) for turns, z in solver]

    def token_losses(turn, advantage, penalty):
        new, old = (plain_log_probabilities(network, turn, 0.7) for network in (model, base))
        logits = model(torch.tensor([[*turn.prompt, *turn.tokens]])).logits[0, len(turn.prompt) - 1 : -1]
        entropy, ratio = torch.distributions.Categorical(logits=logits / 0.7).entropy(), (new - old).exp()
        clipped = torch.minimum(ratio * advantage, ratio.clamp(0.9, 1.15) * advantage)
        return -clipped + 0.3 * (1 / ratio + ratio.log() - 1) + penalty * entropy

    for _, weights, found in gradients:
        model.load_state_dict(weights, strict=False)
        means = [torch.cat([token_losses(turn, *rest) for turn in turns]).mean() for turns, *rest in samples]
        torch.testing.assert_close(found, plain_gradients(model, sum(means) / len(means)), atol=2e-5, rtol=1e-3)
