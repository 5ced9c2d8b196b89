"""The models that people have: base models, adapters and quantised ones."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import esopt
from esopt import EsoptError
from tests.support import tiny
from tests.support.adapters import save_adapter

ONE_TURN = ["task=prompts", "task.train=rows.jsonl", "task.eval=eval.jsonl", "task.reward=reward.py:length"]


@pytest.fixture
def bare():
    tiny.model("gpt2").save_pretrained("bare")
    tiny.tokenizer(None).save_pretrained("bare")
    return "model.name=bare"


def test_a_base_model_continues_a_prompt_as_it_is(bare, arguments, history):
    Path("rows.jsonl").write_text("".join(json.dumps({"prompt": f"{n} <|im_end|>"}) + "\n" for n in range(8)))
    Path("eval.jsonl").write_text('{"prompt": "Another"}\n')
    Path("reward.py").write_text("def length(reply, row):\n    return len(set(reply))\n")
    esopt.train(esopt.configure(*(a for a in arguments if not a.startswith(("task=", "task.env"))), bare, *ONE_TURN))
    assert len(history()) == 2
    chat = esopt.load_engine("bare").chat
    [tokens] = chat.encode([chat.render([{"role": "user", "content": "1 <|im_end|>"}], False)])
    assert chat.decode(tokens) == "1 <|im_end|>" and chat.tokenizer.eos_token_id not in tokens


@pytest.mark.parametrize("lender", ["file", "model"])
def test_a_conversation_needs_a_template_which_the_run_then_keeps(bare, train, model_folder, lender):
    with pytest.raises(EsoptError, match=r"no chat template.*model\.chat_template"):
        esopt.complete(
            esopt.load_engine("bare"), [None], [[{"role": "user", "content": "Hi"}] * 2], esopt.SamplingConfig()
        )
    Path("chat.jinja").write_text(tiny.TEMPLATE, encoding="utf-8-sig", newline="\r\n")
    train(bare, f"model.chat_template={'chat.jinja' if lender == 'file' else model_folder()}")
    assert transformers.AutoTokenizer.from_pretrained(esopt.export("run", "out")).chat_template == tiny.TEMPLATE
    Path("chat.jinja").write_text(tiny.REWRITING_TEMPLATE)
    with pytest.raises(EsoptError, match="template differs"):
        train(bare, "model.chat_template=chat.jinja")


@pytest.mark.parametrize(("source", "message"), [("absent.jinja", "no file"), ("bare", "has no chat template")])
def test_a_template_that_is_not_there_is_named(bare, train, source, message):
    with pytest.raises(EsoptError, match=message):
        train(bare, f"model.chat_template={source}")


def test_an_adapter_is_merged_and_the_export_holds_it(train, model_folder):
    adapted, tokens = save_adapter(model_folder("qwen2"), "adapter"), torch.arange(20)[None]
    tiny.tokenizer(tiny.REWRITING_TEMPLATE).save_pretrained("adapter")
    train("model.name=adapter")
    start = transformers.AutoModelForCausalLM.from_pretrained(esopt.export("run", "start", 0))
    torch.testing.assert_close(start(tokens).logits, adapted(tokens).logits, atol=1e-3, rtol=0)
    assert (start(tokens).logits - tiny.model("qwen2")(tokens).logits).abs().max() > 0.5
    assert transformers.AutoTokenizer.from_pretrained("start").chat_template == tiny.REWRITING_TEMPLATE
    save_adapter(model_folder("qwen2"), "adapter", seed=1)
    with pytest.raises(EsoptError, match="weights differ"):
        train("model.name=adapter")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"base_model_name_or_path": "/no/such/model"}, "is an adapter for /no/such/model"),
        ({"base_model_name_or_path": None}, "does not name its base"),
        ({"r": 3}, "Cannot merge"),
        ({"target_modules": ["q_proj", "o_proj"]}, "missing adapter keys"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(model_folder, change, message):
    save_adapter(model_folder("qwen2"), "adapter")
    path = Path("adapter/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(EsoptError, match=message):
        esopt.load_engine("adapter")


@pytest.mark.parametrize(("source", "advice"), [("maker/full", "Use maker/full."), ("", "that it was made from")])
def test_a_quantised_model_names_its_original(model_folder, source, advice):
    path = Path(shutil.copytree(model_folder(), "quantised"), "config.json")
    added = {"quantization_config": {"quant_method": "awq"}, "_name_or_path": source}
    path.write_text(json.dumps(json.loads(path.read_text()) | added))
    with pytest.raises(EsoptError, match=f"is quantised.*{advice}"):
        esopt.load_engine("quantised")
