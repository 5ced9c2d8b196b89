"""Makes stored/ with the release that wrote format 1: python tests/format_1/make.py CHECKOUT_OF_b4bd274

The results are committed. They stand for users' old work, so never make them again with a later release.
"""

import json
import os
import shutil
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

INPUTS = ("letters.py", "guess.py", "train.jsonl", "eval.jsonl")


def main(checkout):
    sys.path[:0] = [str(checkout), str(checkout / "tests")]
    os.environ.update(PYTHONPATH=str(checkout), OMP_NUM_THREADS="1")  # for the environments' processes too
    import cases
    import tiny

    import esopt
    from experiments.skills import Skill

    if not Path(esopt.__file__).is_relative_to(checkout):
        sys.exit(f"esopt was imported from {esopt.__file__}, not from {checkout}.")
    cases.save_models(Path(), tiny)
    for name in INPUTS:
        shutil.copy(cases.STORED / name, name)
    for name in ("baselines", "configs"):  # that release finds GRPO from the working directory
        Path(name).symlink_to(checkout / name)

    esopt.train(esopt.configure(*cases.WITHOUT_RUN_DIR))
    [default] = Path("runs").iterdir()
    for name, arguments in cases.RUNS.items():
        esopt.train(esopt.configure(f"run_dir=runs/{name}", *arguments))
    keep(Path("runs"), cases.STORED / "run_dirs")  # git ignores folders that are named runs

    recorded = {"default_name": default.name, "runs": {}}
    for run in sorted(Path("runs").iterdir()):
        score, weights = esopt.evaluate(run), cases.exported(run, f"{run.name}-stored")
        line, extended = cases.extend(run), cases.exported(run, f"{run.name}-extended")
        recorded["runs"][run.name] = {
            "score": asdict(score),
            "weights": cases.bits(weights),
            "next": {key: line[key] for key in ("generation", "seeds", "sigma", "rewards") if key in line},
            "next_step_norm": (extended.float() - weights.float()).norm().item(),
        }

    recorded["search"] = cases.search()
    for batch in sorted(Path("search/batches").iterdir())[cases.STORED_BATCHES :]:  # as if it had been killed
        batch.unlink()
    keep(Path("search"), cases.STORED / "search")

    skill = Skill("# Skill\n\n- Use letters, such as é.", "# Skill\n\n- Use letters, such as é.\n- Stop.", {"kept": 1})
    skill.save(cases.STORED / "skill.json")
    recorded["skill"] = asdict(skill) | {"prompt": skill.prompt}
    (cases.STORED / "recorded.json").write_text(json.dumps(recorded, indent=1) + "\n")


def keep(source, target):
    """A copy without pictures and locks, whose paths are relative."""
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.png", ".lock"))
    for path in target.rglob("*"):
        if path.suffix in (".yaml", ".jsonl", ".json"):
            path.write_bytes(path.read_bytes().replace(f"{Path.cwd()}/".encode(), b""))


if __name__ == "__main__":
    old = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main(old)
