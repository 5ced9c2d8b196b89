"""What import-linter cannot hold. .importlinter has the layers."""

import ast
import re

import esopt
from tests.support import ROOT


def files(*folders):
    return [file for folder in folders for file in (ROOT / folder).rglob("*.py") if "stored" not in file.parts[:-1]]


def nodes(file, kind):
    return [node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, kind)]


def imports(file):
    named = [f"{node.module}.{alias.name}" for node in nodes(file, ast.ImportFrom) for alias in node.names]
    return named + [alias.name for node in nodes(file, ast.Import) for alias in node.names]


def test_experiments_and_baselines_use_only_what_esopt_exports():
    public = {"esopt", *(f"esopt.{name}" for name in esopt.__all__)}
    for file in files("experiments", "baselines"):
        reached = [f"esopt.{node.attr}" for node in nodes(file, ast.Attribute) if ast.unparse(node.value) == "esopt"]
        assert {name for name in imports(file) + reached if name.split(".")[0] == "esopt"} <= public, file


def test_the_core_names_no_other_method_and_has_few_loose_modules():
    assert [file for file in files("esopt") if re.search(r"(?i)grpo|\bppo\b|evolving|\brl\.", file.read_text())] == []
    assert len(list((ROOT / "esopt").glob("*.py"))) <= 9


def test_no_test_imports_another():
    assert [(file, name) for file in files("tests") for name in imports(file) if ".test_" in f".{name}"] == []


def test_each_class_name_has_one_meaning():
    sources = files("esopt", "baselines", "experiments", "analysis", "benchmarks")
    names = [node.name for file in sources for node in nodes(file, ast.ClassDef) if not node.name.startswith("_")]
    assert {name for name in names if names.count(name) > 1} <= {"Study"}  # each experiment's sizes
