"""An export is the base model with new weights, and nothing else has changed."""

import json
import os
import shlex
import shutil
import stat
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
import yaml
from huggingface_hub.utils import filter_repo_objects
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

import esopt
from esopt import EsoptError
from esopt.cli import main
from tests.support import tiny
from tests.support.documents import blocks
from tests.support.envs import Letters
from tests.support.runs import table

INDEX = "model.safetensors.index.json"
SIDE_FILES = {
    "LICENSE": "Apache-2.0",
    ".gitattributes": "*.safetensors filter=lfs",
    "modeling_tiny.py": "WIDTH = 32",
    "training_args.bin": "settings",
    "additional_chat_templates/terse.jinja": tiny.TEMPLATE,
    "assets/figures/logo.svg": "<svg/>",
}
STALE_FILES = (
    *("pytorch_model.bin", "pytorch_model.bin.index.json", "tf_model.h5", "flax_model.msgpack", "tiny-Q4.gguf"),
    *("consolidated.safetensors", "onnx/model.onnx", "onnx/config.json", "original/consolidated.00.pth"),
    *("original/params.json", "checkpoint-50/model.safetensors", "checkpoint-50/config.json", "skill.md"),
)


class Inline(esopt.Task):
    """Its rewards differ from member to member, and it starts no process."""

    def factory(self, problem):
        return Bytes


class Bytes:
    def reset(self, seed):
        return f"{seed}", {}

    def step(self, reply):
        return "", sum(reply.encode()) / 1000, True, False, {}


@pytest.fixture
def base(model_folder):
    return lambda architecture="llama": Path(shutil.copytree(model_folder(architecture), "base"))


@pytest.fixture
def trained(monkeypatch):
    """Trains ./run for a generation, and returns its weights."""
    monkeypatch.setattr("esopt.training.reporting.Reporter._draw_curve", lambda *_: None)

    def run(dtype="float32", name="base", alpha=0.03, run_dir="run"):
        config = esopt.Config(
            run_dir=run_dir,
            model=esopt.ModelConfig(name, dtype=dtype, device="cpu"),
            es=esopt.ESConfig(population=3, generations=1, batch=1, sigma=0.2, alpha=alpha),
            sampling=esopt.SamplingConfig(max_tokens=3),
            eval=esopt.EvalConfig(episodes=1),
        )
        engines = []
        esopt.train(config, lambda generation: engines.append(generation.engine), task=Inline(config.task))
        return engines[0].model.state_dict()

    return run


def files(folder):
    """Without the model card."""
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != "README.md")
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def write(folder, contents):
    for name, text in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())


def edit(path, change):
    change(content := json.loads(path.read_text()))
    path.write_text(json.dumps(content, indent=3))


def store(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "changed", {"format": "pt"})
    (folder / "changed").replace(folder / "model.safetensors")


def shard(folder):
    """Into two, named as Qwen3.5's are."""
    tensors, names = load_file(folder / "model.safetensors"), {}
    for part in (1, 2):
        file, chosen = f"model.safetensors-0000{part}-of-00002.safetensors", sorted(tensors)[part - 1 :: 2]
        save_file({name: tensors[name] for name in chosen}, folder / file, {"format": "pt"})
        names |= dict.fromkeys(chosen, file)
    size = sum(tensor.nbytes for tensor in tensors.values())
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": names}))
    (folder / "model.safetensors").unlink()


def stored(folder):
    return {name: t for path in Path(folder).glob("*.safetensors") for name, t in load_file(path).items()}


def layout(folder):
    return {(p.name, name, t.dtype) for p in Path(folder).glob("*.safetensors") for name, t in load_file(p).items()}


def assert_loads_as(folder, weights):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    torch.testing.assert_close(loaded, weights, rtol=0, atol=0)


def in_older_style(config):
    """As SmolLM2's. transformers 4 does not read rope_parameters, which transformers 5 would write instead."""
    del config["rope_parameters"], config["dtype"]
    config.update(rope_theta=100000, torch_dtype="bfloat16", transformers_version="4.42.3")


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_config_is_the_bases_but_for_the_dtype(base, trained, dtype):
    store(folder := base(), lambda tensors: {name: tensor.bfloat16() for name, tensor in tensors.items()})
    edit(folder / "config.json", in_older_style)
    weights = trained(dtype)
    out = esopt.export("run", "out")
    assert (out / "config.json").read_text() == (folder / "config.json").read_text().replace("bfloat16", dtype)
    assert_loads_as(out, weights)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
def test_a_config_without_a_dtype_gains_one_only_if_it_must(base, trained, architecture):
    folder = base(architecture)
    edit(folder / "config.json", lambda config: config.get("text_config", config).pop("dtype", None))
    trained("float32", run_dir="same")
    assert files(esopt.export("same", "a"))["config.json"] == files(folder)["config.json"]
    weights = trained("bfloat16")
    assert_loads_as(esopt.export("run", "b"), weights)


def test_all_side_files_come_along_and_no_stale_weights(base, trained):
    write(folder := base(), SIDE_FILES)
    expected = files(folder)
    write(folder, dict.fromkeys([*STALE_FILES, INDEX, ".git/HEAD", "int8/config.json", "int8/model.bin"], "{}"))
    (folder / "assets/up").symlink_to("..")
    trained(run_dir="base/runs/first")
    assert files(esopt.export("base/runs/first", "out", 0)) == expected


def test_the_documented_export_names_its_generation_and_writes_a_card(base, train, capsys, monkeypatch):
    monkeypatch.setattr("esopt.training.reporting.Reporter._draw_curve", lambda *_: None)
    own_cards = {
        "README.md": "\ufeff---\r\nlicense: mit\r\nmetrics: [bleu]\r\n---\r\nA model.",
        "base_README.md": "Older.",
    }
    write(folder := base(), own_cards)
    Path("keyed.py").write_text(f"from {Letters.__module__} import Letters\ndef make(**_):\n    return Letters()\n")
    skill, private = "```\n<script>", ["task.args.api_key=hunter2", "task.args.judge=https://me:hunter2@judge.invalid"]
    train(
        "run_dir=runs/first",
        f"model.name={folder}",
        "task.env=keyed.py:make",
        "eval.every=1",
        f"skill={skill}",
        *private,
    )
    assert main(shlex.split(blocks("export.md", "sh")[0])[1:]) == 0
    best = max(table("runs/first/validation.csv"), key=lambda row: (float(row["reward"]), row["generation"]))
    assert f"Exported generation {best['generation']} of 2, the best" in capsys.readouterr().err
    card = huggingface_hub.ModelCard.load("my-model/README.md")
    assert (card.data.license, card.data.metrics, card.data.base_model) == ("mit", None, None)
    assert (
        f"generation {best['generation']} of a run of 2" in card.text
        and f"| {float(best['reward']):.4g} |" in card.text
    )
    assert "| eval | The base model |" in card.text and "hunter2" not in card.text and str(Path.cwd()) not in card.text
    settings = yaml.safe_load(card.text.split("````")[1].removeprefix("yaml"))
    assert (settings["skill"], settings["es"]["alpha"], settings["task"]["env"]) == (skill, 0.03, "keyed.py:make")
    kept = [Path("my-model", f"base_{name}").read_bytes().decode() for name in own_cards]
    assert kept == list(own_cards.values())


def test_a_card_does_not_give_the_scores_of_another_generation(base, trained):
    base()
    trained()
    scores = Path("run/eval.csv")
    scores.write_text("".join(scores.read_text().splitlines(keepends=True)[:2]))
    card = (esopt.export("run", "out") / "README.md").read_text()
    assert "did not evaluate this generation" in card and "| This model |" not in card


def test_a_hub_model_brings_its_side_files_and_downloads_no_other_weights(base, trained, monkeypatch):
    write(repository := base(), SIDE_FILES)
    expected, snapshot = files(repository), Path("cache", "c0ffee").absolute()
    write(repository, dict.fromkeys(STALE_FILES, "{}"))

    def download(name, revision, tqdm_class, **patterns):
        for file in filter_repo_objects(files(repository), **patterns):
            (snapshot / file).parent.mkdir(parents=True, exist_ok=True)
            (snapshot / file).unlink(missing_ok=True)
            (snapshot / file).symlink_to(repository.absolute() / file)
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # no request may pass the stand-in
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    trained(name="someone/tiny")
    assert "additional_chat_templates/terse.jinja" in files(snapshot)  # training sees what the export will
    out = esopt.export("run", "out", 0)
    assert files(out) == expected and not any(path.is_symlink() for path in out.rglob("*"))
    card = huggingface_hub.ModelCard.load(out / "README.md")
    assert card.data.base_model == "someone/tiny" and "at revision `c0ffee`" in card.text
    assert files(snapshot).keys() - expected.keys() <= {"skill.md", "pytorch_model.bin.index.json"}


def test_a_hub_model_exports_without_a_connection(base, trained, monkeypatch, caplog):
    folder = base().absolute()

    def cached(name, revision, tqdm_class, allow_patterns=None, ignore_patterns=None):
        if "model*.safetensors" not in (allow_patterns or ()):
            raise ConnectionError("offline")
        return str(folder)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", cached)
    trained(name="someone/tiny")
    assert files(esopt.export("run", "out", 0)) == files(folder) and "such as its licence" in caplog.text


def test_float32_tensors_of_a_bfloat16_model_keep_their_bits_until_training_moves_them(base, trained):
    def is_float32(name):
        return name.endswith(("A_log", "linear_attn.norm.weight"))

    folder = base("qwen3_5")
    store(folder, lambda tensors: {n: t if is_float32(n) else t.bfloat16() for n, t in tensors.items()})
    store(folder, lambda tensors: tensors | {"mtp.fc.weight": torch.ones(2, 2, dtype=torch.bfloat16)})
    (folder / "config.json").write_text((folder / "config.json").read_text().replace('"float32"', '"bfloat16"'))
    shard(folder)
    weights = trained("bfloat16", alpha=0.005)
    torch.testing.assert_close(stored(esopt.export("run", "first", 0)), before := stored(folder), rtol=0, atol=0)
    assert files("first") == files(folder)
    assert_loads_as(out := esopt.export("run", "last"), weights)
    assert layout(out) == layout(folder)
    old, new = (torch.cat([tensors[n] for n in before if is_float32(n)]) for tensors in (before, stored(out)))
    unmoved = old.bfloat16() == new.bfloat16()
    assert 0 < unmoved.sum() < len(old) and torch.equal(old[unmoved], new[unmoved])


@pytest.mark.parametrize(
    ("kept_in", "dtype"), [("float32", "bfloat16"), ("bfloat16", "float32"), ("float16", "bfloat16")]
)
def test_a_run_in_another_dtype_loses_neither_the_bases_bits_nor_its_own(base, trained, kept_in, dtype):
    store(folder := base(), lambda tensors: {name: t.to(getattr(torch, kept_in)) for name, t in tensors.items()})
    edit(folder / "config.json", lambda config: config.update(dtype=kept_in))
    shard(folder)
    weights = trained(dtype)
    torch.testing.assert_close(stored(esopt.export("run", "first", 0)), stored(folder), rtol=0, atol=0)
    assert_loads_as(out := esopt.export("run", "last"), weights)
    size = json.loads((out / INDEX).read_text())["metadata"]["total_size"]
    assert size == sum(tensor.nbytes for tensor in stored(out).values())


LAYOUTS = {
    "a tied head stored twice": ("llama", lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"].clone()}),
    "only the tied head": ("llama", lambda t: {n.replace("model.embed_tokens", "lm_head"): v for n, v in t.items()}),
    "no prefix, and a mask": (
        "gpt2",
        lambda t: {n.removeprefix("transformer."): v for n, v in t.items()} | {"h.0.attn.bias": torch.ones(1, 4, 4)},
    ),
    "experts one by one": ("mixtral", lambda t: t | {"mtp.weight": torch.ones(2)}),
    "experts fused": ("mixtral", lambda _: tiny.model("mixtral").state_dict()),
}


@pytest.mark.parametrize("case", LAYOUTS)
def test_tensors_keep_the_bases_names_and_shards(base, trained, case):
    architecture, change = LAYOUTS[case]
    store(folder := base(architecture), change)
    shard(folder)
    expected, before = layout(folder), stored(folder)
    save_file({"stray": torch.ones(1)}, folder / "model-00003-of-00003.safetensors")
    weights = trained()
    assert_loads_as(out := esopt.export("run", "out"), weights)
    assert layout(out) == expected and (out / INDEX).read_bytes() == (folder / INDEX).read_bytes()
    unchanged = {name for name, tensor in stored(out).items() if torch.equal(tensor, before[name])}
    assert unchanged == before.keys() & {"h.0.attn.bias", "mtp.weight"}


def test_an_adapter_beside_merged_weights_is_left_out_or_refused(base, trained, monkeypatch):
    expected = files(folder := base())
    write(folder, {"adapter_config.json": '{"peft_type": "LORA"}', "adapter_model.safetensors": ""})
    with monkeypatch.context() as patch:
        for module in (transformers.utils, transformers.integrations.peft, transformers.models.auto.auto_factory):
            patch.setattr(module, "is_peft_available", lambda: False)
        trained()
        assert files(esopt.export("run", "out", 0)).keys() == expected.keys()
    with pytest.raises(EsoptError, match="holds both a model and an adapter"):
        esopt.export("run", "other")


def test_the_files_have_the_modes_of_any_new_file(base, trained):
    write(folder := base(), {"convert.sh": "true"})
    for path in folder.iterdir():
        path.chmod(0o500 if path.suffix == ".sh" else 0o400)
    trained()
    previous = os.umask(0o027)
    try:
        out = esopt.export("run", "out")
    finally:
        os.umask(previous)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in (out, *out.iterdir())}
    assert {name: mode for name, mode in modes.items() if mode != 0o640} == {"out": 0o750, "convert.sh": 0o750}


@pytest.mark.parametrize("out", [".", "../link", "../dangling", "../a/b/c", "../base/tuned", "../run/model"])
def test_out_may_be_any_new_or_empty_folder(base, trained, monkeypatch, out):
    expected = files(folder := base().absolute())
    trained(name=str(folder))
    Path("empty").mkdir()
    Path("link").symlink_to("empty")
    Path("dangling").symlink_to("elsewhere")
    monkeypatch.chdir("empty")
    assert files(esopt.export("../run", out, 0)) == expected
    assert files(esopt.export("../run", "../again", 0)) == expected  # and no export holds an earlier one
    assert not list(folder.parent.rglob(".export*"))


@pytest.mark.parametrize("generation", ["last", "best"])
def test_a_bad_out_is_reported_before_the_model_loads(base, trained, monkeypatch, generation):
    base()
    trained()
    Path("loop").symlink_to("loop")
    before = set(Path().rglob("*"))
    monkeypatch.setattr("esopt.engines.checkpoint.Checkpoint.load", lambda _: pytest.fail("the model was loaded"))
    for out, cause in [
        ("base/config.json/model", "Not a directory"),
        ("new/" + "x" * 300, "too long"),
        ("base", "exists already"),
        ("base/config.json", "exists already"),
        ("loop", "exists already"),
        ("run/weights", "its own files"),
    ]:
        with pytest.raises(EsoptError, match=cause):
            esopt.export("run", out, generation)
    usage = shutil.disk_usage(".")._replace(free=50_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(EsoptError, match="MB are free"):
        esopt.export("run", "new/out", generation)
    assert set(Path().rglob("*")) == before


def test_a_failed_or_killed_export_leaves_nothing_in_the_way(base, trained, monkeypatch):
    def full(*_):
        raise SafetensorError("No space left on device")

    expected = files(base())
    trained()
    Path("out").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr("esopt.engines.model_writer.save_file", full)
        with pytest.raises(EsoptError, match="Cannot write out: No space"):
            esopt.export("run", "out")
        assert not files("out")
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)  # a kill cleans nothing up
        with pytest.raises(EsoptError):
            esopt.export("run", "out")
        assert files("out")
    assert files(esopt.export("run", "out", 0)) == expected


@pytest.mark.parametrize(("size", "cause"), [(300, r"\[258, 32\].*\[300, 32\]"), (200, "258 tokens")])
def test_a_vocabulary_that_differs_from_the_configs_is_refused(base, size, cause):
    edit(base() / "config.json", lambda config: config.update(vocab_size=size))
    with pytest.raises(EsoptError, match=cause):
        esopt.load_engine("base")


def test_a_token_without_an_embedding_is_refused_if_the_template_writes_it(base):
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.save_pretrained(folder := base())
    esopt.load_engine("base")
    (folder / "chat_template.jinja").write_text("<pad>" + tiny.TEMPLATE)
    with pytest.raises(EsoptError, match="259 tokens"):
        esopt.load_engine("base")


def test_a_missing_shard_is_named(base):
    shard(folder := base())
    (folder / "model.safetensors-00002-of-00002.safetensors").unlink()
    with pytest.raises(EsoptError, match="00002-of-00002"):
        esopt.load_engine("base")
