"""python -m benchmarks.vllm_quickstart [key=value ...]: the quickstart on vLLM, and its engine steps a generation.

The export is scored again by transformers' own `generate`. The keys are those of `esopt train`, such as vLLM's own.
"""

import sys
from contextlib import closing
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch

import esopt
from experiments.command import ROOT
from experiments.results import provenance


def steps_of_a_generation(config: esopt.Config, engine: Any) -> int:
    task, members = esopt.make_task(config.task), esopt.ES(config.es, engine.parameter_count).ask()
    with task.environments() as environments, patch.object(engine.llm, "step", wraps=engine.llm.step) as step:
        problems = task.training_problems(config.seed, 0, config.es.batch)
        esopt.Rollout(engine, task, environments, config.sampling).play(members, problems, config.seed)
    return step.call_count


def success_in_transformers(config: esopt.Config, folder: str) -> float | None:
    """With no description, the engine calls `generate` on the model as transformers loads it."""
    with patch.dict("esopt.engines.transformers.architectures.ARCHITECTURES", clear=True):
        base = replace(config, run_dir=None, engine="transformers", model=replace(config.model, name=folder))
        return esopt.evaluate(base).success


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        config = esopt.configure("engine=vllm", *sys.argv[1:], f"run_dir={scratch}/run")
        with closing(esopt.load_engine(config)) as engine:
            row: dict[str, Any] = {"model": config.model.name, "dtype": engine.base["dtype"], "seed": config.seed}
            row["steps_as_adapters"] = steps_of_a_generation(config, engine)
            with patch.object(engine, "obstacle_to_batching", return_value="this is the baseline"):
                row["steps_one_at_a_time"] = steps_of_a_generation(config, engine)
            print(row)
            summary = esopt.train(config, engine=engine)
        row |= {"success_before": summary.before.success, "success_after": summary.after.success}
        export = str(esopt.export(f"{scratch}/run", f"{scratch}/export"))
        row["success_of_export"] = success_in_transformers(config, export)
    esopt.write_rows(
        ROOT / "results/efficiency/vllm.csv", [row | provenance("cuda" if torch.cuda.is_available() else "cpu")]
    )
    print(row)
