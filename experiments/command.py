"""The command line that every experiment has. It imports little, so that help and mistakes come back at once."""

import os
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from tempfile import mkdtemp

import esopt
from esopt import EsoptError

ROOT = Path(__file__).parents[1]
SCALES = ("rehearsal", "desk", "paper")
REHEARSING = "ESOPT_REHEARSAL"  # an environment variable, so that cells know it too


def run(main: Callable[[], object]) -> None:
    """What a user can fix is shown without a traceback."""
    try:
        with esopt.ending_descendants():
            main()
    except (EsoptError, OSError) as error:
        raise SystemExit(str(error)) from error
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        raise SystemExit(130) from None


class Arguments(dict[str, str]):
    """The command line's key=value pairs, over the defaults."""

    def __init__(self, **defaults: str) -> None:
        parsed = esopt.parse_arguments(sys.argv[1:])
        given = parsed.values
        listed = "The arguments and their defaults:" + "".join(f"\n  {key}={value}" for key, value in defaults.items())
        if parsed.help:
            print(f"{sys.modules['__main__'].__doc__}\n\n{listed}")
            raise SystemExit
        if parsed.config_dirs or parsed.config_name or parsed.multirun or parsed.show_config:
            raise EsoptError(f"This command has no flag but --help. {listed}")
        self.launcher = esopt.Launcher.take_from(given)
        if unknown := given.keys() - defaults.keys():
            sentences = (f"There is no argument {min(unknown)}.", esopt.did_you_mean(min(unknown), defaults), listed)
            raise EsoptError(" ".join(filter(None, sentences)))
        super().__init__(defaults | given)

    def one_of(self, key: str, known: Collection[str]) -> str:
        if self[key] not in known:
            raise EsoptError(f"{key} must be one of {', '.join(known)}.")
        return self[key]

    def read_scale(self) -> str:
        if self["scale"] in ("rehearsal", "smoke"):
            self["scale"] = "rehearsal"
            os.environ["OMP_NUM_THREADS"] = "1"  # on tiny models, threads only wait for each other
        return self.one_of("scale", SCALES)

    def flag(self, key: str) -> bool:
        return self.one_of(key, ("true", "false")) == "true"

    def path(self, key: str) -> Path:
        return Path(self[key]).expanduser().absolute()

    def listed(self, key: str) -> tuple[str, ...]:
        """The values of a list with commas, each once. A blank list is empty, and leaves the choice to the scale."""
        return tuple(dict.fromkeys(filter(None, self[key].split(","))))

    def among(self, key: str, known: Collection[str]) -> tuple[str, ...]:
        if set(self.listed(key)) - set(known):
            raise EsoptError(f"{key} must be among {', '.join(known)}.")
        return self.listed(key)

    def numbers(self, key: str, low: int = 0, high: int = 2**31) -> tuple[int, ...]:
        """In order."""
        if not all(value.isdecimal() and low <= int(value) <= high for value in self.listed(key)):
            raise EsoptError(f"{key} must be whole numbers from {low} to {high}, with commas between them.")
        return tuple(sorted(set(map(int, self.listed(key)))))


def new_rehearsal_folder(runs: Path) -> Path:
    """Each rehearsal has its own, so that no cell is skipped as finished."""
    runs.mkdir(parents=True, exist_ok=True)
    return Path(mkdtemp(prefix="rehearsal-", dir=runs))


def experiment(name: str, *blank: str, **defaults: str) -> Arguments:
    """Its own keys, of which those that are `blank` default to the scale's values, and those that all have."""
    folders = {"runs": str(ROOT / "runs" / name), "out": str(ROOT / "results" / name)}
    given = Arguments(scale="desk", **dict.fromkeys(blank, ""), **defaults, plan="false", gpus="", **folders)
    if given.read_scale() == "rehearsal":
        given["runs"] = str(new_rehearsal_folder(given.path("runs")))
        # huggingface_hub reads these when it is imported, which is after this.
        os.environ.update({REHEARSING: "1", "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": f"{given['runs']}/hub"})
    return given
