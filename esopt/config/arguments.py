"""The command line of every command and experiment: Hydra's flags and key=value pairs, with values still as typed."""

import argparse
from collections.abc import Collection, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple, NoReturn

from esopt.errors import EsoptError


class CommandLine(NamedTuple):
    values: dict[str, str]  # by key. Hydra's + and ++ are dropped, and a key to delete keeps its ~.
    config_dirs: list[Path]
    config_name: str | None
    multirun: bool
    show_config: bool
    help: bool

    @property
    def words(self) -> list[str]:
        """For `configure`, from any working directory."""
        flags = [f"--config-dir={folder}" for folder in self.config_dirs]
        flags += [f"--config-name={self.config_name}"] if self.config_name else []
        return [*flags, *(f"{key}={text}" for key, text in self.values.items())]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise EsoptError(f"{message[0].upper()}{message[1:]}. See --help.")


def parse_arguments(words: Sequence[str]) -> CommandLine:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("pairs", nargs="*")
    parser.add_argument("--config-dir", "-cd", "--config-path", "-cp", action="append", default=[], type=Path)
    parser.add_argument("--config-name", "-cn")
    for flag in ("--multirun -m", "--cfg -c", "--resolve", "--help -h"):  # values are always shown resolved
        parser.add_argument(*flag.split(), action="store_true")
    found = parser.parse_intermixed_args(words)
    values = {}
    for pair in found.pairs:
        key, equals, text = pair.partition("=")
        if key and (equals or key.startswith("~")):
            values[key.lstrip("+")] = text
        elif not (found.help or (found.cfg and pair in ("job", "all"))):  # as in Hydra's --cfg job
            raise EsoptError(f"Arguments look like key=value, but got {pair!r}. Quote a value that has spaces.")
    folders = [folder.expanduser().absolute() for folder in found.config_dir]
    return CommandLine(values, folders, found.config_name, found.multirun, found.cfg, found.help)


def did_you_mean(key: str, known: Collection[str]) -> str:
    """A question that names the nearest keys, or nothing if none is near."""
    similar = [name for name in known if key in name.split(".")] or get_close_matches(key, known, n=1)
    return f"Did you mean {' or '.join(similar)}?" if similar else ""
