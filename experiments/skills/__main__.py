"""python -m experiments.skills run_dir=DIR job=TEXT [key=value ...]: prints a skill distilled from a run's episodes."""

import esopt
from experiments.command import Arguments, run
from experiments.skills import Domain, LocalModel, distil, read_traces, select
from experiments.skills.options import ANALYST, endpoint


def main() -> None:
    given = Arguments(
        successes="true", max_tokens="2048", **dict.fromkeys(("run_dir", "job", "problems", *ANALYST), "")
    )
    if not (given["run_dir"] and given["job"]):
        raise esopt.EsoptError(__doc__)
    domain = Domain(given["job"], successes=given.flag("successes"))
    folder = given.path("run_dir") / "skills"
    problems, max_tokens = (max(given.numbers(key, 1, 10**6), default=None) for key in ("problems", "max_tokens"))
    traces = select(read_traces(given["run_dir"]), domain, problems)
    if analyst := endpoint(given, folder / "cache"):
        skill = distil(traces, domain, analyst)
    else:
        with esopt.playing(esopt.configure(f"run_dir={given['run_dir']}"), "last") as (rollout, _):
            sampling = esopt.SamplingConfig(max_tokens=max_tokens or rollout.engine.context)
            skill = distil(traces, domain, LocalModel(rollout.engine, folder / "cache", sampling))
    if not skill.counts["edits"]:
        raise esopt.EsoptError("The analyst gave no usable edit, so there is no skill.")
    skill.save(folder / "skill.json")
    print(skill.prompt)


if __name__ == "__main__":
    run(main)
