"""A Hydra user's habits, and a method that brings its own settings."""

import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import esopt
from esopt import EsoptError, configure
from esopt.cli import main
from esopt.config.arguments import parse_arguments
from esopt.config.sweeps import sweep_cells

FILES = {
    "model/big.yaml": "name: Qwen/Qwen3.5-4B\ndtype: bfloat16",
    "model/small.yaml": "name: small",
    "task/hard.yaml": "defaults: [sudoku]\nhorizon: 15",
    "experiment/long.yaml": "# @package _global_\ndefaults:\n  - override /task: hard\n  - override /method: grpo\n"
    "rl: {generations: 7}\nseed: ${task.horizon}",
    "mine.yaml": "defaults:\n  - model: big\n  - override task: hard\n  - _self_\nes: {population: 6}",
}


@pytest.fixture(autouse=True)
def conf(own_directory):
    for name, text in FILES.items():
        Path("conf", name).parent.mkdir(parents=True, exist_ok=True)
        Path("conf", name).write_text(text)


def test_groups_come_from_a_config_dir_or_from_configs():
    words = ["model=big", "task=hard", "task.size=6"]
    config = configure("--config-dir", "conf", *words)
    assert (config.model.dtype, config.task) == ("bfloat16", esopt.SudokuConfig(horizon=15, size=6))
    Path("conf").rename("configs")
    assert configure(*words) == config


def test_an_experiment_file_overrides_groups_and_the_command_line_overrides_it():
    config = configure("-cd", "conf", "+experiment=long", "++rl.batch=3")
    assert (config.method, config.task.horizon, config.seed) == ("grpo", 15, 15)
    assert (config.rl.generations, config.rl.batch) == (7, 3)
    config = configure("-cd", "conf", "+experiment=long", "method=ppo", "task=clues", "~seed")
    assert (config.method, config.task, config.rl.generations, config.seed) == ("ppo", esopt.CluesConfig(), 7, 0)


def test_a_primary_config_has_its_own_defaults_list():
    config = configure("--config-path=conf", "--config-name=mine")
    assert (config.model.name, config.task.horizon, config.es.population) == ("Qwen/Qwen3.5-4B", 15, 6)
    assert configure("-cd", "conf", "-cn", "mine.yaml", "model=small").model == esopt.ModelConfig("small")


def test_cfg_job_prints_resolved_settings(capsys, monkeypatch):
    monkeypatch.setenv("SIZE", "10")
    assert main(["train", "-cd", "conf", "task=hard", "es.population=${oc.env:SIZE}", "--cfg", "job", "--resolve"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["es"]["population"] == 10


def test_a_sweep_goes_over_a_groups_options():
    cells = sweep_cells(parse_arguments(["-m", "-cd", "conf", "model=big,small", "run_dir=s"]))
    assert {str(folder): configure(*words).model.name for folder, words in cells.items()} == {
        "s/model=big": "Qwen/Qwen3.5-4B",
        "s/model=small": "small",
    }


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["-cd", "conf", "model=bug"], "There is no model bug: model must be one of big, small"),
        (["-cd", "nowhere"], "there is no folder"),
        (["-cd", "conf", "-cn", "yours"], "yours"),
        (["method=grpo", "rl.grup=2"], r"Did you mean rl\.group\?"),
        (["rl.grup=2"], r"Did you mean rl\.group\?"),
        (["~sed"], r"Did you mean seed\?"),
        (["--confg-dir=conf"], "Unrecognized arguments"),
    ],
)
def test_a_mistake_is_named(words, cause):
    with pytest.raises(EsoptError, match=cause):
        configure(*words)


def test_configure_works_inside_a_users_own_hydra_app():
    Path("app.py").write_text(
        "import esopt, hydra\n"
        "with hydra.initialize(version_base='1.3'):\n"
        "    print(esopt.configure('preset=sudoku_h10').task.horizon)\n"
        "    hydra.compose()\n"
    )
    assert subprocess.run([sys.executable, "app.py"], check=True, capture_output=True).stdout == b"10\n"


def test_the_settings_of_one_method_do_not_pass_for_anothers():
    with pytest.raises(EsoptError, match=r'use configure\("method=grpo"\)'):
        esopt.train(esopt.Config(method="grpo"))
