"""What make.py and the tests share: the stored work's settings, and how its results are measured."""

import json
from hashlib import sha256
from pathlib import Path

import torch
import transformers

import esopt

STORED = Path(__file__).resolve().with_name("stored")
QUICKSTART_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a folder of this name stands in for the hub's model
SHORT = ["model.device=cpu", "sampling.max_tokens=6", "eval.episodes=4", "log.episodes=0"]
ES = [*SHORT, "es.population=4", "es.generations=2", "es.batch=3", "es.sigma=0.05", "es.alpha=0.03"]
GRPO = [*SHORT, "method=grpo", "rl.generations=1", "rl.group=4", "rl.batch=3", "rl.learning_rate=1e-3"]
GYM = ["task=gym", "task.env=letters.py:Letters", "task.processes=1"]
PROMPTS = ["task=prompts", "task.train=train.jsonl", "task.eval=eval.jsonl", "task.reward=letters.py:reward"]
PROMPTS += ["task.processes=1"]
RUNS = {
    "shared_float32_hook": [*ES, *GYM, "model.name=llama", "hook=letters.py:advise"],
    "independent_float32_prompts": [*ES, *PROMPTS, "model.name=llama", "es.noise=independent"],
    "shared_bfloat16_qwen3_5": [*ES, *GYM, "model.name=qwen3_5", "model.dtype=bfloat16"],
    "independent_bfloat16": [*ES, *GYM, "model.name=llama", "model.dtype=bfloat16", "es.noise=independent"],
    "grpo": [*GRPO, *GYM, "model.name=llama"],
}
WITHOUT_RUN_DIR = ES  # the task and the model are the defaults
STORED_BATCHES = 2  # of the search, which has four


def save_models(folder, tiny):
    """`tiny` is the tests' module of that name, in the release that is running."""
    for name, architecture in {"llama": "llama", "qwen3_5": "qwen3_5", QUICKSTART_MODEL: "llama"}.items():
        tiny.model(architecture).save_pretrained(folder / name)
        tiny.tokenizer(tiny.REWRITING_TEMPLATE if name == "qwen3_5" else tiny.TEMPLATE).save_pretrained(folder / name)


def history(run_dir):
    return [json.loads(line) for line in Path(run_dir, "history.jsonl").read_text().splitlines()]


def exported(run_dir, out, generation="last"):
    """The weights of an export in one vector, as plain transformers loads them in the run's dtype."""
    dtype = history(run_dir)[0]["origin"]["model"]["dtype"]
    model = transformers.AutoModelForCausalLM.from_pretrained(esopt.export(run_dir, out, generation), dtype=dtype)
    return torch.cat([tensor.detach().flatten() for _, tensor in sorted(model.named_parameters())])


def bits(weights):
    return sha256(weights.view(torch.uint8).numpy()).hexdigest()


def extend(run_dir):
    """Trains for one more generation, and returns its line of the history."""
    section = "es" if "seeds" in history(run_dir)[0] else "rl"
    esopt.train(esopt.configure(f"run_dir={run_dir}", f"{section}.generations={len(history(run_dir)) + 1}"))
    return history(run_dir)[-1]


def search():
    """Runs or resumes ./search, and returns the cost of each candidate and the final weights' fingerprint."""
    from experiments.heuristics.problem import load_problem
    from experiments.heuristics.scoring import Scorer
    from experiments.heuristics.search import Search
    from experiments.heuristics.settings import Settings

    settings = Settings(
        problem="guess.py",
        method="sample_es",
        model="llama",
        budget=24,
        population=3,
        sigma=0.05,
        alpha=0.05,
        sampling=esopt.SamplingConfig(1, temperature=1.0, top_p=1.0, top_k=0),
        # The tiny model cannot write code. Its one token ends a name, and that name's last character is the cost.
        prefix="def {}: return ord(max(globals())[-1])\nimport math as z",
    )
    engine = esopt.load_engine(esopt.ModelConfig("llama", dtype="float32", device="cpu"))
    with Scorer(load_problem(settings.problem), workers=1) as scorer:
        *_, batches = Search(settings, engine, scorer).run(Path("search"))
    costs = [[candidate.cost if candidate.valid else None for candidate in batch.candidates] for batch in batches]
    return {"costs": costs, "weights": engine.fingerprint()}
