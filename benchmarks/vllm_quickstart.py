"""python -m benchmarks.vllm_quickstart [key=value ...]: the quickstart on vLLM, and its export in transformers.

The keys are those of `esopt train`, such as vLLM's own.
"""

import sys
from dataclasses import replace
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch

import esopt
from experiments.command import ROOT
from experiments.results import provenance


def success_in_transformers(config: esopt.Config, folder: str) -> float | None:
    """With no description, the engine calls `generate` on the model as transformers loads it."""
    with patch.dict("esopt.engines.transformers.architectures.ARCHITECTURES", clear=True):
        exported = replace(config, run_dir=None, engine="transformers", model=replace(config.model, name=folder))
        return esopt.evaluate(exported).success


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        config = esopt.configure("engine=vllm", "model.dtype=float32", *sys.argv[1:], f"run_dir={scratch}/run")
        summary = esopt.train(config)
        export = str(esopt.export(f"{scratch}/run", f"{scratch}/export"))
        row = {"model": config.model.name, "dtype": config.model.dtype, "seed": config.seed}
        scores = {"success_before": summary.before.success, "success_after": summary.after.success}
        scores["success_of_export"] = success_in_transformers(config, export)
    origin = provenance("cuda" if torch.cuda.is_available() else "cpu")
    esopt.write_rows(ROOT / "results/efficiency/vllm_quickstart.csv", [row | scores | origin])
    print(scores)
