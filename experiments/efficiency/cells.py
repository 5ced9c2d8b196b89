"""One cell of the table: a contender on a workload."""

import gc
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

import esopt
from baselines.settings import GRPOSettings, PPOSettings, RLConfig
from esopt import read_rows
from experiments.efficiency import contenders, models
from experiments.efficiency.protocol import SCALES, WITH_GRADIENTS, Workload
from experiments.efficiency.scripts import ScriptedTask
from experiments.grid import gpus
from experiments.results import provenance

CONTEXT_BYTES = 500_000_000  # of a card, that CUDA itself takes
COUNTS = ("prompt_tokens", "generated_tokens", "computed_tokens", "flops")


def measure(scale: str, name: str, contender: str) -> dict[str, Any]:
    """No cell's memory may count in the next. At the desk scale, on a CPU, that takes a fresh process."""
    workload, device = SCALES[scale][name], "cuda" if scale != "desk" and gpus() else "cpu"
    if torch.cuda.is_initialized():
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
    if scale != "desk" and not workload.cold:
        return _measure(workload, contender, device)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_measure, workload, contender, device).result()


def configure(workload: Workload, contender: str, task: ScriptedTask | None) -> Any:
    kind: Any = {"grpo": GRPOSettings, "ppo": PPOSettings}.get(contender, esopt.Config)
    config: Any = esopt.configure(f"method={kind.method}")
    if task or workload.latency is not None:
        env, args = "experiments.efficiency.scripts:SlowEnv", {"seconds": workload.latency}
        slow = esopt.GymConfig(env=env, args=args, eval_args={"seconds": 0}, processes=8, slow=True)
        # Where episodes take time their number matters, and the paper gives GRPO a quarter of those of ES.
        group = workload.members if task else workload.members // 4
        config = kind(
            task=task.config if task else slow,
            es=esopt.ESConfig(workload.members, batch=workload.problems),
            sampling=esopt.SamplingConfig(workload.max_tokens, max_turns=workload.max_turns),
        )
        if contender in WITH_GRADIENTS:
            config.rl = RLConfig(group, batch=workload.problems, keep="last")
    config.schedule.generations, config.es.sigma_end = len(task.scripts) if task else 1, config.es.sigma
    config.es.noise = contender if contender in ("independent", "low_rank") else "shared"
    config.eval, config.model.name = esopt.EvalConfig(episodes=1), workload.model
    return config


def _measure(workload: Workload, contender: str, device: str) -> dict[str, Any]:
    """The last generation of the real training loop, as its own train.csv records it."""
    scripts = [script for script in (workload.warm_up, workload.shorter, workload.script) if script]
    task = ScriptedTask(scripts, workload.problems) if scripts else None
    config = configure(workload, contender, task)
    members = config.es.population if config.method == "es" else config.rl.group
    timed = config.es.population = workload.timed_members.get(contender, members)
    with tempfile.TemporaryDirectory() as folder:
        config.run_dir = f"{folder}/run"
        if workload.cold:
            os.environ["TRITON_CACHE_DIR"] = f"{folder}/kernels"
        model, tokenizer = models.load(workload.model, device, config.task.name != "clues", workload.dtype)
        batch = esopt.BatchConfig(workload.rows, workload.cache_gb, memory_gb=workload.memory_gb)
        engine = contenders.make(contender, model, tokenizer, batch)
        if device == "cuda":  # so that a workload that is held to a smaller card fails where that card would
            total = torch.cuda.get_device_properties().total_memory
            torch.cuda.set_per_process_memory_fraction(
                (workload.memory_gb * 1e9 - CONTEXT_BYTES) / total if workload.memory_gb else 1.0
            )
        train: Any = esopt.train
        if contender in WITH_GRADIENTS:
            from experiments.efficiency.unsaved import TRAINERS  # TRL must not count in the others' memory

            train = TRAINERS[contender].train
        train(config, task.next_script if task else None, engine, task)
        generations = read_rows(Path(config.run_dir, "train.csv"))

    last, to_all = generations[-1], members / timed
    seconds, noise = [float(row["seconds"]) for row in generations], engine.noise_seconds[: len(generations)]
    row = {
        "model": workload.model,
        "dtype": str(model.dtype).removeprefix("torch."),
        "members": members,
        "problems": config.schedule.batch,
        "timed_members": timed,
        "seconds": round(seconds[-1] * to_all, 2),
        "noise_seconds": round(noise[-1] * to_all, 2) if config.method == "es" else None,
        **{key: round(int(last[key]) * to_all) for key in COUNTS},
        "peak_memory_bytes": int(last["peak_memory_bytes"]),
        "weight_bytes": sum(tensor.nbytes for tensor in model.parameters()),
        "seed": config.seed,
        **provenance(device),
    }
    if workload.shorter:
        steps = (int(last["generated_tokens"]) - int(generations[-2]["generated_tokens"])) / int(last["episodes"])
        row["step_ms"] = round((seconds[-1] - noise[-1] - seconds[-2] + noise[-2]) * to_all / steps * 1000, 2)
    if workload.latency is not None:
        row["latency"] = workload.latency
    if workload.cold:
        row["start_seconds"] = round(engine.seconds_to_first_update - seconds[-1], 2)
    return row
