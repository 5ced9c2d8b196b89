"""One generation's update, against numbers worked out by hand and a plain implementation."""

import copy
import math

import pytest
import torch
from esopt_baselines.advantages import gae, group_advantages, turn_rewards
from esopt_baselines.batches import MicroBatch, rows_of, share_out, shuffled_minibatches
from esopt_baselines.distributed.team import Team
from esopt_baselines.grpo import GRPO
from esopt_baselines.optimizer import MasterAdamW
from esopt_baselines.ppo import PPO

import esopt
from tests.support import tiny
from tests.support.rl import METHODS
from tests.support.updates import episode, plain_gradients, plain_log_probabilities

CPU = torch.device("cpu")


# [sample][problem]. The first problem keeps its history, except for one rewritten reply, and the second has none.
TABLE = [
    [episode(1.0, (b"ab", b"cd"), (b"abcde", b"f"), (b"abcdefgh", b"ijk")), episode(0.2, (b"board 1", b"x"))],
    [episode(0.0, (b"ab", b"c"), (b"abCe", b"fg")), episode(0.9, (b"board 1", b"yz"), (b"b2", b"wxyz"))],
]
EPISODES = [played for row in TABLE for played in row]
TURNS = [turn for played in EPISODES for turn in played.turns]


@pytest.fixture
def algorithm(load):
    def make(*settings, method="grpo", architecture="llama", dtype="float32"):
        config = esopt.configure(f"method={method}", "model.device=cpu", "rl.learning_rate=1e-3", *settings)
        engine = load(architecture, dtype)
        return {"grpo": GRPO, "ppo": PPO}[method](engine.model, engine.chat.tokenizer, config, Team(config))

    return make


def test_group_advantages_by_hand():
    rewards = [[1, 0.7, 3], [0, 0.7, 1], [0, 0.7, 1], [0, 0.7, 3]]
    table = [[episode(reward, (b"a", b"b")) for reward in row] for row in rewards]
    table[0][0].turns *= 2
    table[3][2].turns = []  # its first prompt overflowed: it counts in its group, and has nothing to train
    win, loss, unit = 0.75 / (math.sqrt(3) / 4 + 1e-6), -0.25 / (math.sqrt(3) / 4 + 1e-6), 1 / (1 + 1e-6)
    expected = [win, win, 0, unit, loss, 0, -unit, loss, 0, -unit, loss, 0]
    assert group_advantages(table) == pytest.approx(expected, rel=1e-12, abs=0)


def test_gae_by_hand():
    rewards, values = [0, 0.5, 1], [0.2, 0.4, 0.7]
    # deltas: 0.9 * 0.4 - 0.2 = 0.16;  0.5 + 0.9 * 0.7 - 0.4 = 0.73;  1 - 0.7 = 0.3
    assert gae(rewards, values, 0.9, 0) == pytest.approx([0.16, 0.73, 0.3])
    assert gae(rewards, values, 0.9, 0.5) == pytest.approx([0.54925, 0.865, 0.3])
    assert gae(rewards, values, 1, 1) == pytest.approx([1.5 - 0.2, 1.5 - 0.4, 1 - 0.7])


def test_a_failures_reward_replaces_what_the_turns_earned():
    failed = episode(0.0, (b"a", b"b"), (b"c", b"d"))
    failed.turns[0].reward, failed.reward = 0.5, -1.0
    assert turn_rewards(failed) == [0.5, -1.5]


def test_turns_share_a_row_only_where_the_history_is_what_was_sampled():
    rows = rows_of(EPISODES)
    assert [bytes(row.tokens) for row in rows] == b"abcdefghijk,board 1x,abc,abCefg,board 1yz,b2wxyz".split(b",")
    batch = MicroBatch(rows[:1], CPU)
    assert batch.weights[0].tolist() == pytest.approx([0, 0, 1 / 2, 1 / 2, 0, 1, 0, 0, 1 / 3, 1 / 3, 1 / 3])


@pytest.mark.parametrize(("size", "processes", "tokens"), [(1, 1, 4096), (3, 1, 12), (3, 4, 1), (512, 2, 18)])
def test_no_turn_is_dropped_or_repeated(size, processes, tokens):
    trained = []
    for rows in shuffled_minibatches(rows_of(EPISODES), size, seed=0):
        shares = [share_out(rows, tokens, rank, processes, CPU) for rank in range(processes)]
        batches = [batch for share in shares for batch in share.parts]
        assert all(len(batch.tokens) == 1 or batch.tokens.numel() <= tokens for batch in batches)
        assert sum(batch.weights.sum() for batch in batches) == pytest.approx(shares[0].turns)
        trained += [(n, b.tokens[b.turns == n].tolist()) for b in batches for n in b.states()[1].tolist()]
    assert sorted(trained) == [(number, turn.tokens) for number, turn in enumerate(TURNS)]


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5", "gpt2", "mixtral"])
def test_gradients_are_those_of_the_papers_loss_taken_turn_by_turn(algorithm, load, gradients, architecture):
    settings = ["rl.epochs=2", "rl.kl=0.3", "rl.temperature=0.7", "rl.micro_batch_tokens=20", "rl.learning_rate=3e-3"]
    columns = algorithm(*settings, architecture=architecture).update(TABLE, seed=0)
    assert 0 < columns["clip_fraction"] < 1 and columns["optimizer_steps"] == len(gradients) == 2
    base, model = load(architecture).model, load(architecture).model.requires_grad_(True)
    first, second = 0.5 / (0.5 + 1e-6), 0.35 / (0.35 + 1e-6)
    advantages = [first] * 3 + [-second] + [-first] * 2 + [second] * 2
    for _, weights, found in gradients:
        model.load_state_dict(weights, strict=False)
        loss = 0
        for turn, advantage in zip(TURNS, advantages, strict=True):
            new, old = (plain_log_probabilities(network, turn, 0.7) for network in (model, base))
            ratio = (new - old).exp()
            gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            loss += (0.3 * ((old - new).exp() - (old - new) - 1) - gain).mean() / len(TURNS)
        torch.testing.assert_close(found, plain_gradients(model, loss), atol=2e-4, rtol=1e-3)


def test_ppo_against_values_taken_turn_by_turn(algorithm, load, gradients):
    ppo = algorithm("rl.micro_batch_tokens=20", "ppo.gamma=0.9", "ppo.gae_lambda=0.5", method="ppo")
    ppo.critic.head.weight.copy_(torch.linspace(-0.1, 0.1, 32))
    critic, model = copy.deepcopy(ppo.critic).requires_grad_(True), load().model.requires_grad_(True)
    columns = ppo.update(TABLE, seed=0)

    values, advantages = [], []
    for played in EPISODES:
        prompts = [torch.tensor([list(turn.prompt)]) for turn in played.turns]
        own = torch.cat([critic.head(critic.backbone(prompt).last_hidden_state[0, -1]) for prompt in prompts])
        following = torch.tensor([*own[1:].tolist(), 0])
        deltas = torch.tensor([turn.reward for turn in played.turns]) + 0.9 * following - own.detach()
        advantages += [sum(0.45**k * delta for k, delta in enumerate(deltas[t:])) for t in range(len(own))]
        values.append(own)
    values, advantages = torch.cat(values), torch.stack(advantages)
    value_loss = ((values - (values.detach() + advantages)) ** 2).mean() / 2
    standardised = (advantages - advantages.mean()) / advantages.std(correction=0)
    gains = [a * plain_log_probabilities(model, turn, 1).mean() for turn, a in zip(TURNS, standardised, strict=True)]

    found = {name: gradient for name, _, gradient in gradients}
    assert columns["value_loss"] == pytest.approx(value_loss.item(), rel=1e-4)
    torch.testing.assert_close(found["critic"], plain_gradients(critic, value_loss), atol=1e-5, rtol=1e-3)
    torch.testing.assert_close(found["policy"], plain_gradients(model, -sum(gains) / 8), atol=1e-5, rtol=1e-3)


def test_the_critic_learns_the_discounted_returns(algorithm):
    ppo = algorithm("ppo.gamma=0.5", "ppo.critic_learning_rate=3e-3", "rl.learning_rate=0", "rl.kl=0", method="ppo")
    for seed in range(60):
        ppo.update([EPISODES[:1]], seed)
    assert ppo.critic(MicroBatch(rows_of(EPISODES[:1]), CPU))[1].tolist() == pytest.approx([0.25, 0.5, 1], abs=0.05)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("architecture", ["qwen3_5", "gpt2"])  # GPT-2 has dropout
def test_the_first_ratio_is_exactly_one(algorithm, monkeypatch, architecture, dtype):
    grpo = algorithm("rl.epochs=2", "rl.minibatch=4", "rl.temperature=0.7", architecture=architecture, dtype=dtype)
    grpo.update(TABLE, seed=0)  # so that the old weights are not the base's
    olds, news = [], []
    compute_loss, compute = grpo.loss.compute_loss, grpo.loss._get_per_token_logps_and_entropies

    def spy(*arguments, **options):
        result = compute(*arguments, **options)
        news.extend([result[0]] * result[0].requires_grad)
        return result

    monkeypatch.setattr(grpo.loss, "_get_per_token_logps_and_entropies", spy)
    monkeypatch.setattr(
        grpo.loss,
        "compute_loss",
        lambda m, inputs: olds.append(inputs["old_per_token_logps"]) or compute_loss(m, inputs),
    )
    grpo.update(TABLE, seed=1)
    assert [torch.equal(old, new) for old, new in zip(olds, news, strict=True)] == [True, False, False, False]


def test_later_minibatches_of_one_epoch_are_clipped_against_the_old_weights(algorithm):
    assert algorithm("rl.learning_rate=0.03").update(TABLE, seed=0)["clip_fraction"] == 0
    assert algorithm("rl.learning_rate=0.03", "rl.minibatch=2").update(TABLE, seed=0)["clip_fraction"] > 0


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_equal_rewards_leave_the_weights_as_they_are(algorithm, load, dtype):
    grpo = algorithm(dtype=dtype)
    assert grpo.update([[episode(0.7, (b"ab", [reply, 5]))] for reply in range(32)], seed=0)["gradient_norm"] == 0
    torch.testing.assert_close(grpo.model.state_dict(), load(dtype=dtype).model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("max_norm", [None, 0.5])
def test_bfloat16_weights_follow_a_float32_adamw(max_norm):
    config = esopt.configure("method=grpo", "model.device=cpu", "rl.weight_decay=0.1")
    config.rl.max_grad_norm = max_norm
    model = torch.nn.Linear(64, 1, bias=False, dtype=torch.bfloat16)
    start = model.weight.detach().copy_(torch.linspace(0.5, 1, 64)).clone()
    exact = start.float().requires_grad_(True)
    ours = MasterAdamW("policy", model, 1e-4, config.rl, Team(config))  # a step is 1/20 of half the gap to a neighbour
    theirs = torch.optim.AdamW([exact], 1e-4, weight_decay=0.1)
    for step in range(100):
        parts = [1.0 + step % 3, 2.0**-10]  # their sum is no bfloat16 number
        with ours.training():
            for part in parts:
                (model.weight * part).sum().backward()
            assert ours.step() == pytest.approx(8 * sum(parts), rel=1e-6)
        exact.grad = torch.full_like(exact, sum(parts))
        torch.nn.utils.clip_grad_norm_(exact, max_norm or math.inf)
        theirs.step()
    torch.testing.assert_close(ours.masters["weight"], exact.detach(), atol=2e-6, rtol=0)
    assert torch.equal(model.weight, ours.masters["weight"].bfloat16()) and (model.weight < start).all()


@METHODS
def test_checkpointing_recomputes_layers_and_changes_nothing(algorithm, method):
    calls, results = [], []
    for on in (False, True):
        made = algorithm(f"rl.gradient_checkpointing={on}", "rl.kl=0", method=method)
        backbone = made.critic.backbone if method == "ppo" else made.model.model
        backbone.layers[0].mlp.register_forward_pre_hook(lambda *_, on=on: calls.append(on))
        results.append((made.update(TABLE, seed=0)["gradient_norm"], backbone.state_dict()))
    assert calls.count(True) == calls.count(False) + 1
    torch.testing.assert_close(*results, atol=0, rtol=0)


@METHODS
def test_a_generation_without_turns_makes_no_step(algorithm, method):
    for table in ([[], []], [[episode(0.0)], [episode(0.0)]]):
        assert algorithm(method=method).update(table, seed=0)["optimizer_steps"] == 0


def test_a_gradient_that_is_not_finite_stops_before_the_step(algorithm):
    ppo = algorithm(method="ppo")
    with pytest.raises(esopt.EsoptError, match="critic's gradient is"):
        ppo.update([[episode(1e39, (b"a", b"b"))]], seed=0)
    assert not ppo.critic.head.weight.any()


def test_trl_reports_nothing(monkeypatch):
    monkeypatch.delenv("CI", raising=False)  # under which TRL is quiet anyway
    monkeypatch.setattr("huggingface_hub.constants.is_offline_mode", lambda: False)
    monkeypatch.setattr("huggingface_hub.utils._telemetry._start_telemetry_thread", lambda: pytest.fail("it reports"))
    config = esopt.configure("method=grpo", "model.device=cpu")
    assert GRPO(tiny.model("llama"), tiny.tokenizer(), config, Team(config)).loss.args.report_to == []
