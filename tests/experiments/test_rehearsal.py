"""The parts of a rehearsal. `make rehearsal` runs the whole of each."""

import json
from importlib import import_module
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import esopt
from experiments.rehearsal import sizes
from experiments.rehearsal.models import COMMIT, StandInHub
from experiments.rehearsal.stage import _check_updates

REPLIES = ["set 1 2 3", 'exit(message="7")', "Two\nlines."]
QWEN = "Qwen/Qwen3.5-4B"


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    hub = StandInHub(tmp_path_factory.mktemp("hub"))

    def folder(name):
        if not (path := hub.folder / f"models--{name.replace('/', '--')}/snapshots/{COMMIT}").exists():
            hub.add(name, name, REPLIES)
        return path

    return folder


@pytest.mark.parametrize("name", [QWEN, "Qwen/Qwen2.5-7B-Instruct", "meta-llama/Llama-3.2-1B-Instruct"])
def test_a_stand_in_gives_only_its_replies_and_noise_changes_its_greedy_choice(stand_in, name):
    engine = esopt.load_engine(esopt.ModelConfig(str(stand_in(name)), dtype="bfloat16", device="cpu"))
    members = esopt.ES(esopt.ESConfig(12, sigma=5e-4, noise="independent"), engine.parameter_count).ask()
    for playing, temperature in (([None] * 12, 1.0), (members, 0.0)):
        sampling = esopt.SamplingConfig(8, temperature, top_p=1.0)
        replies = esopt.complete(engine, playing, [[{"role": "user", "content": "Go."}]] * 12, sampling)
        assert (given := {reply.text for reply in replies}) <= set(REPLIES) and len(given) > 1


def test_qwens_stand_in_has_the_published_layout(stand_in, real_data):
    folder, real = stand_in(QWEN), json.loads((real_data / "models/Qwen3.5-4B.config.json").read_text())
    config = json.loads((folder / "config.json").read_text())
    assert all(config[key] == real[key] for key in ("architectures", "model_type", "tie_word_embeddings"))
    assert set(config["text_config"]["layer_types"]) == set(real["text_config"]["layer_types"])
    assert not (folder / "generation_config.json").exists()
    tensors = {k: v for shard in folder.glob("model.safetensors-*-of-*") for k, v in load_file(shard).items()}
    assert {".".join(name.split(".")[:2]) for name in tensors} == {"model.language_model", "model.visual", "mtp.fc"}
    assert {name.split(".")[-2] for name, t in tensors.items() if t.dtype == torch.float32} == {"linear_attn", "norm"}


@pytest.mark.parametrize("name", ["sudoku", "math_docvqa", "webarena", "evolving_rl", "fair_evaluation", "es_at_scale"])
def test_a_rehearsal_keeps_every_setting_that_is_not_a_size(name):
    scales = import_module(f"experiments.{name}.protocol").SCALES
    studies = [own.values() if isinstance(own, dict) else [own] for own in (scales["paper"], scales["rehearsal"])]
    known = sizes.SETTINGS | sizes.SUDOKU | sizes.WEB | sizes.SKILL_LEARNERS
    for paper, rehearsal in zip(*studies, strict=True):
        assert {k: v for k, v in rehearsal.settings.items() if k not in known}.items() <= paper.settings.items()
        assert rehearsal.settings.keys() >= paper.settings.keys() | sizes.SETTINGS.keys()


def test_a_rehearsal_in_which_rewards_never_vary_fails(train, capsys):
    train("run_dir=tied/run", "es.sigma=1e-9", "sampling.temperature=0")
    with pytest.raises(esopt.EsoptError, match="method=es: its rewards never varied"):
        _check_updates(Path("tied"))
    train()
    _check_updates(Path())
    assert "es: 1 of 2 runs changed the weights" in capsys.readouterr().out
