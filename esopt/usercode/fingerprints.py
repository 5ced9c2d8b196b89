"""Hashes of the user's code, by which a run or a result knows that it has changed. Comments and layout do not count."""

import ast
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha256
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from esopt.usercode.importing import ESOPT, is_library

SCRIPTS = (".py", ".js")


def code_fingerprint(*code: Any, skip: Callable[[Path], bool] = lambda _: False) -> str:
    """Of functions, classes or `module:name`s, and all the user's code that they can reach. Nothing is imported."""
    reader = _Reader(skip)
    for item in code:
        if not isinstance(item, str):
            reader.definition(item)
        elif (location := item.rpartition(":")[0]).endswith(".py"):
            reader.folders.insert(0, str(Path(location).parent))
            reader.file(Path(location), "")
        else:
            reader.module(location, named=True)
    return sha256("\0".join(sorted(reader.texts.values())).encode(errors="replace")).hexdigest()[:16]


class _Reader:
    def __init__(self, skip: Callable[[Path], bool]) -> None:
        self.texts: dict[object, str] = {}
        self.folders, self._skip = [*sys.path, str(Path.cwd())], skip

    def definition(self, code: Any, named: bool = True) -> None:
        """A module counts whole. In a script or a notebook, which also holds settings, only what `code` uses does."""
        while isinstance(code, partial) or inspect.ismethod(code) or inspect.unwrap(code) is not code:
            code = code.func if isinstance(code, partial) else getattr(code, "__func__", None) or inspect.unwrap(code)
        if inspect.ismodule(code):
            return self.module(code.__name__)
        parts = [code] if inspect.isfunction(code) else inspect.getmro(code if inspect.isclass(code) else type(code))
        for part in parts:
            if part.__module__ not in ("__main__", "__mp_main__"):
                module = _globals_of(part)
                if (file := module.get("__file__")) and (named or not is_library(Path(file))):
                    self.file(Path(file), module.get("__package__") or "")
            elif part not in self.texts:
                self.texts[part] = part.__qualname__
                self._in_script(part)
            named = False

    def _in_script(self, code: Any) -> None:
        if inspect.isclass(code):
            used = {
                name: getattr(value, "fget", getattr(value, "__func__", value)) for name, value in vars(code).items()
            }
            changing: set[str] = {name for name in used if name.startswith("_") and not callable(used[name])}
        else:
            nodes = [node for tree in _syntax_of(code) for node in ast.walk(tree)]
            self.texts[code] += "".join(map(ast.unparse, nodes[:1]))
            self._imports(nodes, "")
            scope = code.__globals__ | inspect.getclosurevars(code).nonlocals
            used = {node.id: scope[node.id] for node in nodes if isinstance(node, ast.Name) and node.id in scope}
            changing = {name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
        for name, value in sorted(used.items()):
            if inspect.ismodule(value) or callable(value):
                self.definition(value, named=False)
            elif name not in changing and (isinstance(value, str | int | float) or name.isupper()):  # a constant
                shown = repr(sorted(value, key=repr) if isinstance(value, set | frozenset) else value)
                self.texts[code] += "" if " at 0x" in shown else f"\n{name} = {shown}"

    def module(self, name: str, named: bool = False) -> None:
        """The module and the packages above it."""
        top, *inner = name.split(".")
        with suppress(ImportError, ValueError):
            if not (spec := PathFinder.find_spec(top, self.folders) or find_spec(top)):
                return
            places = [Path(place) for place in spec.submodule_search_locations or ()]
            found = {top: Path(spec.origin or "")}
            for depth, part in enumerate(inner, 2):
                files = (file for place in places for file in (place / part / "__init__.py", place / f"{part}.py"))
                found[".".join([top, *inner][:depth])] = next(filter(Path.is_file, files), Path())
                places = [place / part for place in places]
            for module, file in found.items():
                if file.suffix == ".py" and ((named and module == name) or not is_library(file)):
                    self.file(file, module if file.stem == "__init__" else module.rpartition(".")[0])

    def file(self, path: Path, package: str) -> None:
        path = path.resolve()
        if path in self.texts or not path.is_file() or path.is_relative_to(ESOPT) or self._skip(path):
            return
        self.texts[path] = path.read_text("utf-8", "replace")
        with suppress(SyntaxError, ValueError):  # a file that is not Python counts as it is
            tree = ast.parse(path.read_bytes())
            tree.body = [node for node in tree.body if not _imports_esopt(node)]  # an upgrade may move those
            self.texts[path] = ast.unparse(tree)
            self._imports(nodes := list(ast.walk(tree)), package)
            for script in (found for node in nodes for found in _scripts_beside(node, path)):
                self.file(script, "")

    def _imports(self, nodes: list[ast.AST], package: str) -> None:
        """Those inside functions too, which a process may not have run yet."""
        for node in nodes:
            if isinstance(node, ast.Import):
                for alias in node.names:
                    self.module(alias.name)
            elif isinstance(node, ast.ImportFrom):
                above = package.rsplit(".", node.level - 1)[0] if node.level else ""
                for alias in node.names:
                    self.module(".".join(filter(None, (above, node.module, alias.name))))


def _globals_of(code: Any) -> dict[str, Any]:
    """By now another module may have the name of the one that defined it."""
    scopes = [item.__globals__ for item in (code, *vars(code).values()) if inspect.isfunction(item)]
    scopes.append(vars(sys.modules[code.__module__]) if code.__module__ in sys.modules else {})
    return next((scope for scope in scopes if scope.get("__name__") == code.__module__), {})


def _syntax_of(function: Any) -> Sequence[ast.AST]:
    with suppress(OSError, SyntaxError):  # typed at a prompt, with no source
        tree, line = ast.parse("".join(inspect.findsource(function)[0])), function.__code__.co_firstlineno
        functions = (n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda))
        return [n for n in functions if line in (part.lineno for part in (n, *getattr(n, "decorator_list", ())))][:1]
    return []


def _imports_esopt(node: ast.AST) -> bool:
    name = (
        node.module if isinstance(node, ast.ImportFrom) else node.names[0].name if isinstance(node, ast.Import) else ""
    )
    return (name or "").partition(".")[0] == "esopt"


def _scripts_beside(node: ast.AST, path: Path) -> Iterator[Path]:
    """Code that a module runs by its path, as `Path(__file__).with_name("grader.py")`, or a package of such code."""
    match node:
        case ast.Call(func=ast.Attribute(attr="with_name"), args=[ast.Constant(value=str(name))]):
            if (found := path.parent / name).suffix in SCRIPTS:
                yield found
            elif (found / "__init__.py").is_file():
                yield from sorted(found.glob("*.py"))
