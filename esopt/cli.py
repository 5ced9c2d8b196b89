"""The `esopt` command."""

import logging
import os
import shlex
import signal
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import esopt
from esopt.commands.terminal import Console
from esopt.errors import EsoptError
from esopt.processes import ending_descendants

USAGE = """\
Full-parameter fine-tuning of LLM agents by evolution strategies.

  esopt train [key=value ...]         train; no arguments: the quickstart. The same run_dir again resumes.
  esopt train -m key=a,b ...          sweep: one run for each combination
  esopt plan [gpu_gb=24] ...          estimate a run's memory, disk and time first (measure=true: time a slice)
  esopt eval run_dir=DIR              score a run (generation=N|best|last), or model.name=...
  esopt export run_dir=DIR out=DIR    write a generation as an ordinary model folder (with es.focus: adapter=true)
  esopt probe [sigmas=[a,b,c]]        one generation at several sigmas, to choose sigma and alpha
  esopt play task=... [problem=N]     play by hand, or watch model.name=... or run_dir=... play

Common keys: run_dir seed preset model.name model.dtype task(clues|sudoku|gym|prompts|tools) task.horizon
  es.population es.generations es.batch es.sigma es.sigma_end es.alpha es.noise(low_rank|shared|...)
  sampling.max_tokens sampling.temperature eval.episodes eval.every
Variants: es.shaping(z_score|rank) es.mirrored es.alpha_decay es.focus es.anchor es.parameters es.strategy
Other methods: method=NAME, with settings of their own that --cfg shows
More hardware: engine=vllm workers=N cluster=ADDRESS, and for a sweep hydra/launcher=submitit_slurm
Your own environment: task=gym task.env=my_module:MyEnv
Add --cfg to print the settings instead of running. Hydra's groups, --config-dir and --config-name work."""

# The keys that belong to a command and not to a run.
OWN_KEYS = {
    "train": (),
    "plan": ("gpu_gb", "gpus", "reply_tokens", "measure"),
    "eval": ("generation",),
    "export": ("generation", "out", "adapter"),
    "probe": ("generation", "sigmas"),
    "play": ("generation", "problem"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    # Hooks and inline environments start processes too. A Python caller's processes are not ours to end.
    cleanup = ending_descendants() if arguments is None else nullcontext()
    arguments = sys.argv[1:] if arguments is None else arguments
    if not arguments or {"-h", "--help"} & set(arguments):
        print(USAGE)
        return 0
    sys.path.insert(0, str(Path.cwd()))
    # torch's idle threads spin 300,000 times before they sleep, which starves a thread that has to share its core.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "2000")
    log, handler = logging.getLogger("esopt"), Console()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that environments are closed
    try:
        with cleanup:
            return _run(arguments[0], list(arguments[1:]))
    except (EsoptError, OSError) as error:
        log.error(error)
        return 1
    except KeyboardInterrupt:
        log.info("Stopped." + (" The same command resumes the run." if arguments[0] == "train" else ""))
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous)
        log.removeHandler(handler)


def _run(command: str, arguments: list[str]) -> int:
    if command not in OWN_KEYS:
        raise EsoptError(f"There is no command {command}. The commands are {', '.join(OWN_KEYS)}.")
    import yaml

    from esopt.config.arguments import parse_arguments
    from esopt.config.values import parse_text, parse_value

    parsed = parse_arguments(arguments)
    given = parsed.values
    if parsed.multirun:
        if command != "train" or parsed.show_config:
            raise EsoptError("-m works only with `esopt train`, and without --cfg.")
        from esopt.commands.sweep import sweep

        return sweep(parsed)
    own: dict[str, Any] = {key: given.pop(key) for key in OWN_KEYS[command] if key in given}
    own = {key: parse_text(text) if key == "out" else parse_value(key, text) for key, text in own.items()}
    config = esopt.configure(*parsed.words)
    if "skill" in given and command not in (
        "train",
        "plan",
    ):  # even the skill that the run began with replaces a hook's
        own["skill"] = config.skill
    if parsed.show_config:
        print(yaml.safe_dump(config.in_use(), sort_keys=False, allow_unicode=True), end="")
    elif command == "train":
        summary = esopt.train(config)
        if (
            config.method == "es" or os.environ.get("RANK", "0") == "0"
        ):  # a launcher's processes share one run with gradients
            print(summary)
    elif command == "plan":
        print(esopt.plan(config, **own))
    elif command == "eval":
        print(esopt.evaluate(config, **own))
    elif command == "export":
        if not own.get("out"):
            raise EsoptError("export needs out=DIR.")
        print(f"Wrote {esopt.export(config, **own)}")
    elif command == "probe":
        print(probe := esopt.probe(config, **own))
        if probe.settings and not config.run_dir:  # a run cannot change its steps
            given.update({key: f"{value:g}" for key, value in probe.settings.items()})
            print(f"  {shlex.join(['esopt', 'train', *parsed.words])}")
    else:
        from esopt.commands.play import play

        play(config, watch=bool({"model.name", "run_dir"} & set(given)), **own)
    return 0
