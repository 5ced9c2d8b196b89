"""The user's own modules among those that a process has imported."""

import ast
import sys
import sysconfig
from collections.abc import Iterable
from hashlib import sha256
from pathlib import Path


def is_library(path: Path) -> bool:
    libraries = (Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1])
    return any(map(path.is_relative_to, libraries)) or bool({"site-packages", "dist-packages"} & set(path.parts))


def sources(modules: Iterable[str], named: str = "") -> dict[str, bytes]:
    """By their path in a folder of the import path. Installed libraries are left out, except the module `named`."""
    found = {}
    for name in sorted(modules):
        file = Path(getattr(sys.modules[name], "__dict__", {}).get("__file__") or "")
        if file.suffix == ".py" and file.is_file() and (name == named or not is_library(file)):
            found[name.replace(".", "/") + ("/__init__.py" if file.stem == "__init__" else ".py")] = file.read_bytes()
    return found


def fingerprint(files: dict[str, bytes]) -> str:
    """Comments and layout do not count."""
    return sha256("".join(ast.unparse(ast.parse(source)) for source in files.values()).encode()).hexdigest()[:16]
