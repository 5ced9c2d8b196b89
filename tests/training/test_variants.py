"""Each variant of the rule, through whole runs."""

import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import esopt
from esopt import EsoptError
from esopt.cli import main
from tests.support import ENVS, tiny
from tests.support.documents import blocks
from tests.support.runs import VARIANTS, exported, same, wait_for


class Killed(BaseException):
    pass


@pytest.mark.parametrize("noise", ["shared", "independent", "low_rank"])
def test_all_the_variants_together_resume_replay_and_export_exactly(train, history, model_folder, noise):
    settings = [*VARIANTS, f"es.noise={noise}", "model.dtype=bfloat16", "es.generations=4"]
    engines, deadly = [], set()

    def hook(generation):
        engines.append(generation.engine)
        if generation.number in deadly:
            raise Killed

    train(*settings, "run_dir=unbroken", hook=hook)
    deadly.add(3)
    with pytest.raises(Killed):
        train(*settings, hook=hook)
    deadly.clear()
    train(*settings, hook=hook)
    assert history() == history("unbroken")
    out = esopt.export("run", "out")
    assert esopt.load_engine(str(out)).weights.tensors.keys() == engines[0].weights.tensors.keys()
    assert esopt.load_engine(esopt.ModelConfig(str(out), dtype="bfloat16")).fingerprint() == engines[0].fingerprint()
    base, trained = (load_file(Path(folder, "model.safetensors")) for folder in (model_folder(), out))
    moved = [name for name in base if not torch.equal(base[name], trained[name])]
    assert moved == [name for name in base if ".mlp." in name or name == "model.norm.weight"]


@pytest.mark.slow
def test_the_documented_strategy_survives_a_kill_and_exports_without_its_file(train, arguments, history):
    Path("momentum.py").write_text(blocks("strategies.md", "python")[0])
    settings = [f"task.env={ENVS}:Stalling", "es.generations=4", "es.args.beta=0.6"]
    settings.append(f"es.strategy={Path('momentum.py').absolute()}:Momentum")
    train(*settings, "run_dir=unbroken")
    train(*settings[:2], "run_dir=plain")
    Path("stall").touch()
    with subprocess.Popen([sys.executable, "-m", "esopt", "train", *arguments, *settings]) as process:
        try:
            wait_for(lambda: list(Path().glob("stalled-*")))
        finally:
            process.send_signal(signal.SIGKILL)
    Path("stall").unlink()
    assert len(history()) == 2
    assert main(["train", "run_dir=run"]) == 0
    assert history() == history("unbroken")
    assert [len(line["update"]["sums"][0]["seeds"]) for line in history()] == [4, 8, 12, 16]
    Path("momentum.py").write_text(Path("momentum.py").read_text().replace("1 - self.beta", "1"))
    with pytest.raises(EsoptError, match="strategy or trainer has changed"):
        train(*settings, "es.generations=5")
    Path("momentum.py").unlink()
    weights = exported("run", "a")
    assert same(weights, exported("unbroken", "b")) and not same(weights, exported("plain", "c"))


OWN = """
import random

import esopt


class Ladder:
    def __init__(self, config, parameter_count, seed):
        self.random = random.Random(seed)

    def ask(self):
        self.members = [esopt.Member(self.random.getrandbits(32), sigma) for sigma in (0.01, 0.05, 0.2)]
        return self.members

    def tell(self, rewards):
        return esopt.Update([(self.members[rewards.index(max(rewards))], 0.01)])


class Unseeded(Ladder):
    def __init__(self, *given):
        self.random = random.Random()
"""


def test_a_strategy_from_scratch_keeps_to_the_runs_parameters_and_must_be_repeatable(train, history, model_folder):
    Path("own.py").write_text(OWN)
    settings = ["es.strategy=own.py:Ladder", "es.parameters=*.q_proj.*"]
    train(*settings, "es.generations=3", "run_dir=unbroken")
    train(*settings)
    train(*settings, "es.generations=3")
    assert [line["update"] for line in history()] == [line["update"] for line in history("unbroken")]
    base, trained = load_file(Path(model_folder(), "model.safetensors")), exported("run", "out")
    assert all(torch.equal(base[name], trained[name]) != ("q_proj" in name) for name in base)
    train("es.strategy=own.py:Unseeded", "run_dir=unseeded")
    with pytest.raises(EsoptError, match="asks for different members in generation 1"):
        train("es.strategy=own.py:Unseeded", "run_dir=unseeded", "es.generations=3")


@pytest.mark.parametrize("method", ["es", "grpo"])
def test_tensors_without_requires_grad_stay_as_they_are_also_in_the_export(arguments, model_folder, method):
    model, base = tiny.model("llama").eval(), load_file(Path(model_folder(), "model.safetensors"))
    model.model.layers[0].requires_grad_(False)
    engine = esopt.TransformersEngine(model, esopt.Chat(tiny.tokenizer()))
    more = ["method=grpo", "rl.generations=2", "rl.batch=2", "rl.learning_rate=1e-3"] if method == "grpo" else []
    esopt.train(esopt.configure(*arguments, *more), engine=engine)
    trained = exported("run", "out")
    assert same(trained, dict(model.named_parameters()))
    assert all(torch.equal(base[name], trained[name]) == ("layers.0." in name) for name in base)


def test_step_rewards_that_cancel_up_to_rounding_give_no_update(train, history):
    Path("cancel.py").write_text(
        "class Cancel:\n"
        "    def reset(self, seed):\n"
        "        self.left = None\n"
        "        return 'Go.', {}\n"
        "    def step(self, reply):\n"
        "        self.left = self.left or ([0.1, 0.2, -0.3] if sum(map(ord, reply)) % 2 else [0.3, 0.0, -0.3])\n"
        "        return 'Go.', self.left.pop(0), not self.left, False, {}\n"
    )
    seen = set()
    train("task.env=cancel.py:Cancel", hook=lambda g: seen.update(e.reward for row in g.episodes for e in row))
    assert len(seen) == 2 and not any(any(line["update"]["sums"][0]["coefficients"]) for line in history())


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["es.mirrored=true", "es.population=5"], "must be even"),
        (["es.parameters=[*.nothing]"], "matches no tensor"),
        (["es.shaping=ranks"], "z_score, rank or"),
        (["es.shaping=bad.py:short"], "must return 4 finite numbers"),
    ],
)
def test_a_mistake_in_a_variant_gets_a_message(train, settings, cause):
    Path("bad.py").write_text("def short(rewards):\n    return rewards[1:]\n")
    with pytest.raises(EsoptError, match=cause):
        train(*settings)


def test_a_new_setting_with_a_default_neither_blocks_an_old_run_nor_renames_it(arguments):
    @dataclass
    class Later(esopt.ESConfig):
        novelty: float = 0.5

    config = esopt.configure(*arguments, "run_dir=null")
    first = esopt.train(config)
    config.es = Later(**vars(config.es))
    assert esopt.train(config) == first
    config.run_dir, config.es.generations = str(first.run_dir), 3
    assert esopt.train(config).after.generation == 3
    config.es.novelty = 0.7
    with pytest.raises(EsoptError, match=r"es\.novelty was 0\.5"):
        esopt.train(config)
