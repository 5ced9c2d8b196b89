import functools
import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
import torch

import esopt
from tests.support import ENVS, tiny
from tests.support.needs import missing

torch.set_num_threads(1)  # at these sizes threads only get in each other's way
os.environ.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="PASSIVE")  # likewise in the processes that tests start
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # kernels then run on numpy, slowly


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    @functools.cache
    def folder(architecture="llama"):
        path = tmp_path_factory.mktemp(architecture)
        tiny.model(architecture).save_pretrained(path)
        tiny.tokenizer(tiny.REWRITING_TEMPLATE if "qwen3" in architecture else tiny.TEMPLATE).save_pretrained(path)
        return str(path)

    return folder


@pytest.fixture
def load(model_folder):
    def engine(architecture="llama", dtype="float32", device="cpu", **batch):
        model = esopt.ModelConfig(model_folder(architecture), dtype=dtype, device=device)
        return esopt.load_engine(model, esopt.BatchConfig(**batch))

    return engine


@pytest.fixture
def seen(monkeypatch):
    """(member, tokens, logits) for every token that gets sampled."""
    from esopt.engines.transformers.sampler import Sampler  # it imports Triton, which reads TRITON_INTERPRET then

    record, choose = [], Sampler.choose

    def recording(self, drafts, logits):
        record.extend(
            (d.request.member, list(d.tokens), row.float().cpu()) for d, row in zip(drafts, logits, strict=True)
        )
        return choose(self, drafts, logits)

    monkeypatch.setattr(Sampler, "choose", recording)
    return record


@pytest.fixture(autouse=True)
def own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def arguments(model_folder):
    """A short run of the tiny model on `envs.Letters`, in ./run."""
    return [
        "run_dir=run",
        f"model.name={model_folder()}",
        "model.device=cpu",
        "model.dtype=float32",
        "task=gym",
        f"task.env={ENVS}:Letters",
        "task.processes=1",
        "es.population=4",
        "es.generations=2",
        "es.batch=3",
        "es.sigma=0.05",
        "es.alpha=0.03",
        "sampling.max_tokens=6",
        "eval.episodes=4",
    ]


@pytest.fixture
def train(arguments):
    def run(*more, env=None, hook=None):
        chosen = [f"task.env={ENVS}:{env}"] if env else []
        return esopt.train(esopt.configure(*arguments, *chosen, *more), hook)

    return run


@pytest.fixture
def history():
    """A run's history, without what is measured."""

    def read(run_dir="run"):
        lines = [json.loads(line) for line in Path(run_dir, "history.jsonl").read_text().splitlines()]
        for line in lines:
            line["stats"] = {k: v for k, v in line["stats"].items() if k != "seconds" and "memory" not in k}
        return lines

    return read


@pytest.fixture
def real_data():
    if "ESOPT_TEST_DATA" not in os.environ:
        missing("set ESOPT_TEST_DATA to a folder that holds the papers' data, as CONTRIBUTING.md says")
    return Path(os.environ["ESOPT_TEST_DATA"])


@pytest.fixture
def kernel_device():
    """Where Triton kernels run: compiled on a GPU if there is one, and otherwise interpreted."""
    if not find_spec("triton"):
        missing("needs Triton: pip install triton")
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "real_data" in item.fixturenames:
            item.add_marker("real_data")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("vllm") and not find_spec("vllm"):
        missing("needs vLLM: pip install '.[vllm]'")
    if item.get_closest_marker("ray"):  # the head of a test cluster probes cloud metadata addresses
        networks = {name for name, interface in psutil.net_if_stats().items() if interface.isup}
        if not os.environ.get("ESOPT_TEST_RAY") or networks != {"lo"}:
            missing("starts Ray: needs ESOPT_TEST_RAY=1, in a network namespace that has only loopback")
