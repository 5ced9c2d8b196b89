"""python -m benchmarks.vllm_steps [key=value ...]: vLLM's engine steps in a generation of the quickstart.

Members run as adapters, and then one at a time. The keys are those of `esopt train`, such as vLLM's own.
"""

import sys
from contextlib import closing
from typing import Any
from unittest.mock import patch

import torch

import esopt
from experiments.command import ROOT
from experiments.results import provenance


def measure(config: esopt.Config, engine: Any, path: str) -> dict[str, Any]:
    task, members = esopt.make_task(config.task), esopt.ES(config.es, engine.parameter_count).ask()
    with task.environments() as environments, patch.object(engine.llm, "step", wraps=engine.llm.step) as step:
        problems = task.training_problems(config.seed, 0, config.es.batch)
        esopt.Rollout(engine, task, environments, config.sampling).play(members, problems, config.seed)
    row = {"model": config.model.name, "members": len(members), "problems": len(problems), "path": path}
    row |= {"steps": step.call_count, "seed": config.seed}
    return row | provenance("cuda" if torch.cuda.is_available() else "cpu")


if __name__ == "__main__":
    config = esopt.configure("engine=vllm", *sys.argv[1:])
    with closing(esopt.load_engine(config)) as engine:
        engine.batchable()  # its trials take steps too, once in a run
        rows = [measure(config, engine, "adapters")]
        with patch.object(engine, "obstacle_to_batching", return_value="this is the baseline"):
            rows.append(measure(config, engine, "one_at_a_time"))
    esopt.write_rows(ROOT / "results/efficiency/vllm_steps.csv", rows)
    print(*rows, sep="\n")
