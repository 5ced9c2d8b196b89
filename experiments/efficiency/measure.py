"""One cell of the table: a contender on a workload."""

import tempfile
from pathlib import Path
from typing import Any

import esopt
from experiments.efficiency import contenders, models
from experiments.efficiency.scripts import ScriptedTask
from experiments.efficiency.workloads import SCALES
from experiments.results import provenance, read_rows

FROM_TRAIN_CSV = ("prompt_tokens", "generated_tokens", "computed_tokens", "flops", "peak_memory_bytes")


def measure(scale: str, name: str, contender: str) -> dict[str, Any]:
    """One generation of the real training loop, as its own train.csv records it."""
    workload, device = SCALES[scale][name], "cuda" if scale == "paper" else "cpu"
    config, task = esopt.configure(), None
    if workload.script:
        task = ScriptedTask(workload.script, workload.problems)
        es = esopt.ESConfig(workload.members, batch=workload.problems)
        config = esopt.Config(task=task.config, es=es, sampling=esopt.SamplingConfig(max_tokens=4096))
    members = config.es.population
    config.es.population = workload.timed_members.get(contender, members)
    config.es.generations, config.es.sigma_end = 1 + workload.warm_up, config.es.sigma
    config.es.noise = "independent" if contender == "independent" else "shared"
    config.eval, config.model.name = esopt.EvalConfig(episodes=1), workload.model
    model, tokenizer = models.load(workload.model, device, fixed_lengths=task is not None)
    engine = contenders.make(contender, model, tokenizer, esopt.BatchConfig(workload.rows))
    with tempfile.TemporaryDirectory() as config.run_dir:
        esopt.train(config, engine=engine, task=task)
        generations = read_rows(Path(config.run_dir, "train.csv"))
    last, to_all = generations[-1], members / config.es.population
    return {
        "model": workload.model,
        "dtype": str(model.dtype).removeprefix("torch."),
        "members": members,
        "problems": config.es.batch,
        "timed_members": config.es.population,
        "seconds": round(float(last["seconds"]) * to_all, 2),
        "noise_seconds": round(engine.noise_seconds[len(generations) - 1] * to_all, 2),
        "first_generation_extra_seconds": round(float(generations[0]["seconds"]) - float(last["seconds"]), 2),
        **{key: round(int(last[key]) * (1 if "memory" in key else to_all)) for key in FROM_TRAIN_CSV},
        "weight_bytes": sum(tensor.nbytes for tensor in model.parameters()),
        "seed": config.seed,
        **provenance(device),
    }
