"""Telling whether a model's folder has changed in a way that matters."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from esopt import EsoptError
from esopt.engines.model_files import fingerprints, weights_stamp
from tests.support import tiny


@pytest.fixture
def folder(model_folder):
    return Path(shutil.copytree(model_folder(), "base"))


def edit(path, change):
    change(content := json.loads(path.read_text()))
    path.write_text(json.dumps(dict(reversed(content.items())), indent=3))


@pytest.mark.parametrize(
    ("part", "file", "change"),
    [
        ("config", "config.json", lambda c: c["rope_parameters"].update(rope_theta=5.5)),
        ("tokenizer", "tokenizer.json", lambda t: t["model"]["merges"].append(["a", "b"])),
        ("tokenizer", "tokenizer.json", lambda t: t["added_tokens"].append({"id": 258, "content": "<new>"})),
        ("tokenizer", "tokenizer.json", lambda t: t["model"]["vocab"].update({"!": 1, '"': 0})),
        ("tokenizer", "tokenizer_config.json", lambda t: t.update(add_bos_token=True)),
        ("end token", "tokenizer_config.json", lambda t: t.update(eos_token="<|im_start|>")),
        ("end token", "generation_config.json", lambda c: c.update(eos_token_id=[257, 3])),
        ("end token", "config.json", lambda c: c.update(eos_token_id=3)),
        ("chat template", "chat_template.jinja", "Hello"),
        ("chat template", "additional_chat_templates/tool_use.jinja", "Hello"),
    ],
)
def test_an_edit_changes_the_fingerprint_of_its_part(folder, part, file, change):
    before = fingerprints(folder)
    (folder / file).parent.mkdir(exist_ok=True)
    (folder / file).write_text(change) if isinstance(change, str) else edit(folder / file, change)
    assert [name for name, value in fingerprints(folder).items() if value != before[name]] == [part]


def test_layout_and_bookkeeping_change_nothing(folder):
    edit(folder / "tokenizer.json", lambda t: t["model"].update(merges=[["a", "b"]]))
    before = fingerprints(folder), weights_stamp(folder)
    edit(folder / "tokenizer.json", lambda t: t["model"].update(merges=["a b"]))
    edit(folder / "tokenizer.json", lambda t: t["model"].update(vocab=dict(reversed(t["model"]["vocab"].items()))))
    edit(folder / "config.json", lambda c: c.update(transformers_version="9", _name_or_path="x", dtype="float16"))
    edit(folder / "config.json", lambda c: c["rope_parameters"].update(rope_theta=10000))
    edit(folder / "generation_config.json", lambda c: c.update(temperature=0.1, eos_token_id=[257]))
    edit(folder / "tokenizer_config.json", lambda t: t.update(chat_template=tiny.TEMPLATE))
    (folder / "chat_template.jinja").unlink()
    (folder / "README.md").write_text("A model.")
    (folder / "model-old.safetensors").touch()
    assert (fingerprints(folder), weights_stamp(folder)) == before
    edit(folder / "tokenizer_config.json", lambda t: t.update(chat_template="Hello"))
    assert fingerprints(folder)["chat template"] != before[0]["chat template"]


def test_other_weights_of_the_same_size_change_the_stamp(folder):
    before, path = weights_stamp(folder), folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    assert weights_stamp(folder) != before


def test_a_damaged_file_is_named(folder):
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(EsoptError, match=r"tokenizer\.json is damaged"):
        fingerprints(folder)


def test_no_slow_library_is_imported(folder):
    script = (
        "import sys, esopt; from esopt.engines.model_files import *; folder, _ = locate(esopt.ModelConfig('base'));"
        "fingerprints(folder), weights_stamp(folder); assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
