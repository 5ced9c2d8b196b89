from dataclasses import asdict, replace

import pytest
from esopt_baselines.settings import RLConfig

from esopt import ESConfig, SamplingConfig, configure
from esopt.config import stored
from esopt.runs.directory import RunDirectory


def test_another_model_gets_the_quickstarts_sizes_without_its_steps_and_another_task_gets_neither():
    quickstart, other = configure(), configure("model.name=Qwen/Qwen3.5-4B")
    assert quickstart.sampling.max_tokens == configure("task=clues", "task.horizon=5").sampling.max_tokens == 4
    steps = {"sigma": ESConfig.sigma, "sigma_end": ESConfig.sigma, "alpha": ESConfig.alpha, "parameters": "auto"}
    assert (other.es, other.sampling) == (replace(quickstart.es, **steps), quickstart.sampling)
    for change in ("task=sudoku", "~preset", "preset=null"):
        assert (configure(change).es, configure(change).sampling) == (ESConfig(), SamplingConfig())


@pytest.mark.parametrize(("horizon", "sigmas"), [(5, (1e-3, 2.5e-4)), (10, (1e-3, 2.5e-4)), (15, (7e-4, 5e-4))])
def test_the_papers_presets(horizon, sigmas):
    config = configure(f"preset=sudoku_h{horizon}")
    assert config.es == ESConfig(32, 100, 32, *sigmas, 5e-4, "independent", common_sampling=False)
    assert config.sampling == SamplingConfig(64, 0.7, 0.8, 20, presence_penalty=1.5)
    assert (config.task.name, config.task.horizon, config.task.static_first) == ("sudoku", horizon, False)
    assert configure(f"preset=sudoku_h{horizon}", "es.population=8").es.population == 8


@pytest.mark.parametrize("text", ["a b", "été", "007", "a,b", "(1)", "${HOME}", "\\${x", "it's", "a=b", "1e3", "[x]"])
def test_text_stays_as_typed_also_through_a_saved_run(text):
    config = configure(f"run_dir={text}", f"skill={text}")
    assert config.run_dir == config.skill == text
    run = RunDirectory(text)
    with run.locked():
        run.save_settings(config)
    assert asdict(configure(f"run_dir={text}")) == asdict(config)


def test_values_follow_hydras_grammar():
    config = configure(
        "task=gym",
        "task.args.size=3",
        "+task.args.names=[a,b]",
        "task.args.title=two words, one comma",
        "task.eval_args.deep.er=true",
        'sampling.stop=["\\n","Observation:"]',
        "es.sigma=2e-3",
        "es.sigma_end=${es.sigma}",
    )
    assert config.task.args == {"size": 3, "names": ["a", "b"], "title": "two words, one comma"}
    assert config.task.eval_args == {"deep": {"er": True}}
    assert config.sampling.stop == ["\n", "Observation:"]
    assert config.es.sigma_end == 2e-3


@pytest.mark.parametrize(
    ("preset", "method", "generations", "sampling"),
    [("grpo_a", "grpo", 100, (0.7, 0.8, 20)), ("grpo_b", "grpo", 100, (1, 1, 0)), ("ppo", "ppo", 500, (1, 1, 0))],
)
def test_the_papers_baselines(preset, method, generations, sampling):
    config, es = configure(f"preset=sudoku_{preset}", "task.horizon=15"), configure("preset=sudoku_h15")
    optimiser = {"learning_rate": 1e-6, "weight_decay": 0.01, "max_grad_norm": None, "clip": 0.2, "kl": 1e-3}
    assert config.rl == RLConfig(8, generations, 32, *sampling, **optimiser, epochs=1, minibatch=512)
    assert (config.method, config.eval.every, config.eval.episodes) == (method, 20, 96)
    assert (config.model, config.task, config.sampling) == (es.model, es.task, es.sampling)


def test_a_command_finds_the_run_directory_that_earlier_releases_gave_it():
    """Given the values that were the defaults then."""

    def default_path(*arguments):
        return stored.default_path(configure(*arguments))

    clues = ["~preset", "sampling.max_tokens=4", "sampling.temperature=0", "eval.every=0"]
    es = ["es.population=16", "es.generations=26", "es.batch=2", "es.sigma=5.5e-3", "es.sigma_end=5.5e-3"]
    rl = [*clues, "rl.generations=10", "rl.batch=2", "rl.learning_rate=1e-5"]
    assert default_path(*clues, *es, "es.alpha=8.5e-3", "es.noise=shared") == "runs/clues-ad616f53"
    assert default_path("task=sudoku", "es.noise=shared") == "runs/sudoku-fa5a419e"
    assert default_path(*rl, "method=grpo") == "runs/clues-0b6cde9b"
    assert default_path(*rl, "method=ppo", "ppo.gamma=1") == "runs/clues-067914a9"
    assert default_path(*rl, "method=evolving_rl") == "runs/clues-0705efa9"
    assert default_path("task=prompts", "es.sigma=0.1", "es.noise=shared") == "runs/prompts-30929f6a"
    assert default_path("task=gym", "batch.kernels=false", "es.noise=shared") == "runs/gym-ef8b14a4"
