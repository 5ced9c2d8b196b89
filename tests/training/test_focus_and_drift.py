"""Focused runs from start to adapter, and the figure that says how far any run has drifted."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import esopt
from esopt import EsoptError
from esopt.cli import main
from tests.support.runs import exported, same


class Killed(BaseException):
    pass


def die(generation):
    if generation.number == 2 and Path("deadly").exists():
        raise Killed


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_focused_run_resumes_on_its_stored_directions(train, history, monkeypatch, device):
    settings = ["es.focus=3", "es.generations=3", "model.dtype=bfloat16", f"model.device={device}"]
    train(*settings, "run_dir=unbroken", hook=die)
    Path("deadly").touch()
    with pytest.raises(Killed):
        train(*settings, hook=die)
    Path("deadly").unlink()
    monkeypatch.setattr("esopt.training.focusing.find_focus", None)
    train(*settings, hook=die)
    assert history() == history("unbroken")
    assert same(exported("run", "a"), exported("unbroken", "b"))


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
def test_peft_merges_the_adapter_into_the_exported_model(train, model_folder, architecture):
    import peft

    folder, variants = model_folder(architecture), ["es.rank=2", "es.anchor=0.2", "es.mirrored=true"]
    train(f"model.name={folder}", "es.focus=3", "es.generations=3", "skill=Be brief.", *variants)
    assert main(["export", "run_dir=run", "out=adapter", "adapter=true", "generation=2"]) == 0
    load = AutoModelForCausalLM.from_pretrained
    whole, base = load(esopt.export("run", "whole", 2)).state_dict(), load(folder).state_dict()
    merged = peft.PeftModel.from_pretrained(load(folder), "adapter").merge_and_unload()
    for name, tensor in merged.named_parameters():
        torch.testing.assert_close(tensor, whole[name], atol=1e-5, rtol=0)
        assert ((tensor - base[name]).abs().max() > 1e-3) == ("proj" in name), name
    assert json.loads(Path("adapter/adapter_config.json").read_text())["r"] == 3
    assert {path.name for path in Path("adapter").iterdir()} > {"adapter_config.json", "adapter_model.safetensors"}


def test_what_focus_cannot_do_gets_a_message(train):
    with pytest.raises(EsoptError, match=r"es\.focus needs es\.noise=low_rank"):
        train("es.focus=2", "es.noise=shared")
    with pytest.raises(EsoptError, match="linear layers"):
        train("es.focus=2", "es.parameters=*norm*")
    train("run_dir=plain")
    with pytest.raises(EsoptError, match=r"a run with es\.focus"):
        esopt.export("plain", "out", adapter=True)
    train("es.focus=2")
    [path] = Path("run").glob("focus-*")
    path.write_bytes(path.read_bytes()[:-4] + b"1234")
    with pytest.raises(EsoptError, match="damaged, or from another run"):
        esopt.evaluate("run")
    path.unlink()
    with pytest.raises(EsoptError, match="missing"):
        esopt.evaluate("run")


@pytest.mark.parametrize("method", ["es", "grpo"])
def test_drift_is_the_divergence_of_the_export_from_the_base_also_after_extending(train, model_folder, method):
    rl = ["method=grpo", "rl.batch=2", "rl.learning_rate=1e-2"] if method == "grpo" else []
    length = "rl.generations" if rl else "es.generations"
    train(*rl, f"{length}=1")
    summary = train(*rl, f"{length}=2")
    now, base = (AutoModelForCausalLM.from_pretrained(path) for path in (esopt.export("run", "out"), model_folder()))
    tokenizer, divergences = AutoTokenizer.from_pretrained(model_folder()), []
    for text in esopt.UNRELATED_TEXT:
        tokens = torch.tensor([tokenizer.encode(text)[:-1]])
        p, q = (model(tokens).logits[0].log_softmax(-1) for model in (now, base))
        divergences += (p.exp() * (p - q)).sum(1).tolist()
    assert summary.after.drift == pytest.approx(sum(divergences) / len(divergences), rel=0.01)
    assert f"drift   {summary.after.drift:.3g}" in str(summary) and summary.after.drift > 0.01
    assert train(*rl, f"{length}=2").after.drift == summary.after.drift


def test_an_unchanged_model_has_no_drift(train):
    assert train("es.alpha=0").after.drift == 0


def test_alpha_falls_over_the_planned_run_and_then_stays(train, history):
    train("es.alpha_decay=0.9", "es.generations=3")
    train("es.alpha_decay=0.9", "es.generations=4")
    assert [line["alpha"] for line in history()] == pytest.approx([0.03, 0.0165, 0.003, 0.003])
    assert [line["update"]["step_size"] * 4 for line in history()] == pytest.approx([0.03, 0.0165, 0.003, 0.003])


@pytest.mark.parametrize(("first", "dtype"), [(True, "bfloat16"), (False, "float32")])
def test_a_new_run_takes_the_dtype_that_the_cpu_is_quick_in_and_keeps_it(train, history, monkeypatch, first, dtype):
    for generations, has_instructions in ((1, first), (2, not first)):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda has=has_instructions: {"avx512_bf16": has})
        train("model.dtype=auto", f"es.generations={generations}")
    assert history()[0]["origin"]["model"]["dtype"] == dtype
    assert AutoModelForCausalLM.from_pretrained(esopt.export("run", "out")).dtype == getattr(torch, dtype)
