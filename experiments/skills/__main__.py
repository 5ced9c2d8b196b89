"""python -m experiments.skills run_dir=DIR job=TEXT [key=value ...]: prints a skill distilled from a run's episodes."""

from pathlib import Path

import esopt
from experiments.results import arguments, one_of
from experiments.skills import Domain, LocalModel, distil, read_traces, select
from experiments.skills.options import ANALYST, endpoint


def main() -> None:
    given = arguments(run_dir="", job="", successes="true", **ANALYST)
    if not (given["run_dir"] and given["job"]):
        raise SystemExit(__doc__)
    domain = Domain(given["job"], successes=one_of(given, "successes", ("true", "false")) == "true")
    folder = Path(given["run_dir"]).expanduser() / "skills"
    traces = select(read_traces(given["run_dir"]), domain)
    if analyst := endpoint(given, folder / "cache"):
        skill = distil(traces, domain, analyst)
    else:
        with esopt.playing(esopt.configure(f"run_dir={given['run_dir']}"), "last") as (rollout, _):
            skill = distil(traces, domain, LocalModel(rollout.engine, folder / "cache"))
    if not skill.counts["edits"]:
        raise SystemExit("The analyst gave no usable edit, so there is no skill.")
    skill.save(folder / "skill.json")
    print(skill.prompt)


if __name__ == "__main__":
    try:
        main()
    except (esopt.EsoptError, ConnectionError) as error:
        raise SystemExit(str(error)) from error
