"""The six problems against values from the authors' evaluators, and what a program can and cannot do to its scorer."""

import functools
import math
import random
import shutil
import subprocess
import sys
import textwrap
from itertools import combinations, combinations_with_replacement
from pathlib import Path

import numpy as np
import pytest

from esopt import EsoptError
from experiments.command import ROOT
from experiments.heuristics import score, scoring, solvers
from experiments.heuristics.problem import BUILT_IN, distances, draw_points, load_problem
from experiments.heuristics.problems import aco_cvrp, aco_tsp, asp, kp, tsp
from experiments.heuristics.scoring import Scorer
from experiments.heuristics.timings import program
from tests.support.needs import missing

NEAREST = program(tsp.SIGNATURE, "nearest")


@pytest.fixture(scope="module")
def scorer():
    """One warm worker for each problem, so every test also meets whatever the earlier ones left."""
    if not shutil.which("bwrap"):
        missing("needs bubblewrap: apt install bubblewrap")
    made = functools.cache(lambda name: Scorer(load_problem(name), workers=1))
    yield made
    for name in BUILT_IN:
        made(name).__exit__()


def function(name, body):
    return f"import os, numpy as np\ndef {load_problem(name).SIGNATURE}:\n{textwrap.indent(body, '    ')}"


@pytest.mark.parametrize(
    "name, which, first, total",
    [
        ("tsp", "train", 0.19151945, 3195.521295),
        ("tsp", "N=20", 0.64214968, 19976.428828),
        ("tsp", "N=50", 0.78219177, 49936.024285),
        ("kp", "train", 0.75157561, 6402.264279),
        ("kp", "N=50", 0.10998409, 50028.554550),
        ("kp", "N=100", 0.75838765, 99833.612206),
        ("aco_tsp", "train", 0.19151945, 260.272356),
        ("aco_tsp", "N=50", 0.85666758, 3197.896864),
        ("aco_tsp", "N=100", 0.28026484, 6400.085170),
        ("aco_cvrp", "train", 0.19151945, 2990.917215),
        ("aco_cvrp", "N=50", 0.58648849, 19738.199674),
        ("aco_cvrp", "N=100", 0.21873808, 38407.881171),
        ("aco_bpp", "train", 98, 149525),
        ("aco_bpp", "N=500", 66, 1921246),
        ("aco_bpp", "N=1000", 43, 3839478),
    ],
)
def test_instances_are_the_published_ones(name, which, first, total):
    instances = load_problem(name).instances(which)
    if name.endswith("tsp"):
        numbers = draw_points(1234, (tsp if name == "tsp" else aco_tsp).SETS, which)
        assert len(instances) == len(numbers)
        assert instances[-1][0, 1] == pytest.approx(math.dist(*numbers[-1, :2]))
    elif name == "aco_cvrp":
        numbers = np.array([np.roll(np.column_stack(instance[1:3]), -1, axis=0) for instance in instances])
    else:
        numbers = np.array([instance[1:] if name == "kp" else instance[0] for instance in instances])
    assert numbers.flat[0] == pytest.approx(first, abs=1e-8) and numbers.sum() == pytest.approx(total, abs=1e-6)


@pytest.mark.parametrize(
    "name, heuristic, which, cost, tolerance",
    [
        ("tsp", "nearest", "train", 7.00436980, 1e-5),
        ("tsp", "lowest_id", "train", 26.42233739, 1e-5),
        ("tsp", "nearest", "N=20", 4.479725, 1e-5),
        ("tsp", "nearest", "N=50", 6.959266, 1e-5),
        ("kp", "value_per_weight", "train", -40.14595176, 1e-5),
        ("kp", "highest_value", "train", -38.01236064, 1e-5),
        ("kp", "value_per_weight", "N=50", -19.985126, 1e-5),
        ("kp", "value_per_weight", "N=100", -40.224645, 1e-5),
        ("asp", "constant", "train", -1842, 0),
        ("asp", "sum", "train", -1740, 0),
        ("asp", "constant", "N=21", -9647, 0),
        # These depend on the random stream. The reference gave 6.49 to 6.65, and 18.64 to 19.25, over its seeds.
        ("aco_tsp", "inverse_distance", "train", 6.57, 0.08),
        ("aco_cvrp", "inverse_distance", "train", 18.945, 0.305),
        ("aco_bpp", "item_size", "train", 202.8, 0.5),
        ("aco_bpp", "ones", "train", 208.6, 0.5),
    ],
)
def test_costs_are_the_references(scorer, name, heuristic, which, cost, tolerance):
    found = scorer(name).score(program(scorer(name).problem.SIGNATURE, heuristic), which)
    assert found == (pytest.approx(cost, abs=tolerance), "")


def test_the_admissible_sets_counts():
    assert [len(asp.instances(name)[0][1]) for name in ("train", "N=21")] == [2432, 68_768]
    assert sum(asp.BAD[triples] for triples in combinations_with_replacement(range(7), 3)) == 35
    small = asp.instance(12, 7)
    assert asp.cost(small, np.zeros(len(small[1])), 0) == -690


@pytest.mark.parametrize("seed", range(4))
def test_the_admissible_set_equals_a_plain_greedy_one(seed):
    instance = asp.instance(9, 4 + seed)
    priorities, picks = np.random.RandomState(seed).randint(0, 5, len(instance[2])), []
    for _, string in sorted(zip(-priorities, instance[2].tolist(), strict=True)):
        alike = any((asp.WEIGHTS[string] == asp.WEIGHTS[pick]).all() for pick in picks)
        if not alike and not any(asp.BAD[string, a, b].all() for a, b in combinations(picks, 2)):
            picks.append(string)
    size = sum(3 ** sum(len(set(triple)) > 1 for triple in asp.TRIPLES[pick]) for pick in picks)
    assert asp.cost(instance, priorities, 0) == -size


@pytest.mark.parametrize("seed", range(4))
def test_bin_packing_equals_a_plain_one(seed):
    stream = np.random.RandomState(seed)
    sizes, appeal, counts = stream.randint(20, 101, 40), stream.randint(1, 4, (40, 40)).astype(float), []
    stream.seed(seed)  # numba's generator is numpy's legacy one
    for _ in range(solvers.PACKINGS):
        unpacked, bins = sorted(range(40), key=lambda item: -sizes[item]), 0
        while unpacked:
            bins, held = bins + 1, [unpacked.pop(stream.randint(len(unpacked)))]
            room = 150 - sizes[held[0]]
            while fitting := sorted(item for item in unpacked if sizes[item] <= room):
                held.append(fitting[appeal[held].sum(axis=0)[fitting].argmax()])
                unpacked.remove(held[-1])
                room -= sizes[held[-1]]
        counts.append(bins)
    assert solvers.fewest_bins(sizes, appeal, 150, seed) == min(counts)


def test_ants_walk_legal_routes_whatever_the_appeal():
    _, _, demands, capacity = aco_cvrp.instances("train")[0]
    for seed in range(20):
        path = solvers._walk_routes(10 ** np.random.RandomState(seed).uniform(-19, 200, (51, 51)), demands, capacity)
        assert path[0] == path[-1] == 0 and sorted(path[path > 0]) == list(range(1, 51))
        loads = [demands[trip].sum() for trip in np.split(path, np.flatnonzero(path == 0)[1:])[:-1]]
        assert min(loads) > 0 and max(loads) <= capacity


def test_ants_find_the_way_round_a_circle():
    angles = np.random.RandomState(0).permutation(12) * math.tau / 12
    matrix = distances(np.column_stack([np.cos(angles), np.sin(angles)]), diagonal=1)
    assert aco_tsp.cost(matrix, 1 / matrix, 0) == pytest.approx(24 * math.sin(math.pi / 12))


@pytest.mark.parametrize(
    "name, body, reason",
    [
        ("tsp", "return -1", "-1 is not an unvisited node"),
        ("tsp", "return 7", "7 is not an unvisited node"),
        ("tsp", "return 50", "50 is not an unvisited node"),
        ("tsp", "return 1.5", "cannot be interpreted as an integer"),
        ("tsp", "return (", "SyntaxError"),
        ("kp", "return weights.argmax()", "there is room for"),
        ("kp", "return -1", "-1 is not the index"),
        ("kp", "return None", "TypeError"),
        ("kp", "weights[:] = 0\nreturn 0", "there is room for"),
        ("asp", "return np.nan", "not finite"),
        ("asp", "return el", "shape"),
        ("asp", "x = 0\nreturn 1 / x", "ZeroDivisionError: division by zero (line 4)"),
        ("aco_tsp", "return 1 / (distance_matrix - 1)", "not finite"),
        ("aco_tsp", "return distance_matrix[0]", "shape"),
        ("aco_cvrp", "return distance_matrix * np.nan", "not finite"),
        ("aco_bpp", "return np.zeros((500, 500))", "positive and finite"),
        ("aco_bpp", "return np.diag(demand * np.nan) + 1", "positive and finite"),
    ],
)
def test_an_illegal_answer_is_invalid_in_search_and_test_alike(scorer, name, body, reason):
    for which in ("train", "N=20") if body == "return -1" and name == "tsp" else ("train",):
        cost, error = scorer(name).score(function(name, body), which)
        assert cost == math.inf and reason in error


def test_a_program_cannot_choose_its_cost(scorer):
    claim = "print(0.0, flush=True)\nnode = unvisited_nodes[0]\ndistance_matrix[:] = 0\nreturn node"
    assert scorer("tsp").score(function("tsp", claim)) == (7.00437, "")
    # The loop that calls it runs beside it, so that loop's checks count for nothing.
    assert "shape" in scorer("tsp").score(f"{NEAREST}np.asarray = lambda *_, **__: np.array([1.0, 2.0])").error
    with pytest.raises(ValueError, match="still fits"):
        kp.cost(kp.instances("train")[0], np.zeros(3), 0)


def test_other_names_and_forms_of_the_colonies_functions(scorer):
    short = "def heuristics_v2(distances, shares):\n    assert shares.max() == 9 / 50\n    return 1 / distances"
    assert scorer("aco_cvrp").score(short) == scorer("aco_cvrp").score(program(aco_cvrp.SIGNATURE, "inverse_distance"))
    assert "defines no function priority" in scorer("asp").score(short).error


def test_a_random_program_has_one_cost_on_any_worker(scorer):
    code = function("aco_tsp", "import random\nreturn np.random.rand(50, 50) ** random.uniform(1, 9) * scale")
    code += "\nscale = np.random.default_rng().random((50, 50))"
    with Scorer(load_problem("aco_tsp"), workers=2) as two:
        assert set(two.score_all([code] * 3)) == {(scorer("aco_tsp").score(code).cost, "")}


def test_a_failure_costs_one_candidate(scorer, monkeypatch):
    monkeypatch.setattr(scoring, "MEMORY_MB", 400)
    failures = {
        "while True: pass": "it took over 0.3 s",
        "while True: print('x' * 9999)": "it took over 0.3 s",
        "os.abort()": "it crashed with signal 6",
        "os._exit(0)": "it exited with status 0",
        "raise SystemExit(0)": "SystemExit",
        "raise ValueError('\\x1b[2J' * 9999)": "ValueError: [2J[2J",
        "return np.ones(10**8).sum()": "MemoryError",
    }
    good = program(asp.SIGNATURE, "constant")
    with Scorer(load_problem("asp"), seconds=0.3, workers=2) as two:
        scores = two.score_all([code for body in failures for code in (function("asp", body), good)])
    assert set(scores[1::2]) == {(-1842, "")}
    for (cost, error), reason in zip(scores[::2], failures.values(), strict=True):
        assert cost == math.inf and reason in error and len(error) <= 400


def test_a_program_that_waits_is_stopped_too(scorer, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(scoring, "GRACE", 0.2)
        patch.setattr(scorer("tsp"), "_seconds", 0.1)
        assert scorer("tsp").score("import time\ntime.sleep(999)").error == "it took over 0.1 s"
    assert scorer("tsp").score(NEAREST) == (7.00437, "")


@pytest.mark.parametrize(
    "leave, found",
    [
        ("np.mark = 1", "hasattr(np, 'mark')"),
        ("open('/tmp/mark', 'w')", "os.path.exists('/tmp/mark')"),
        ("subprocess.Popen(['sleep', '999'])", "sum(map(str.isdigit, os.listdir('/proc'))) > 3"),
    ],
)
def test_a_program_leaves_nothing_for_the_next(scorer, leave, found):
    start = f"import os, subprocess\n{NEAREST}"
    for check in (f"{leave}\nassert {found}", f"assert not {found}"):
        assert scorer("tsp").score(start + check) == (7.00437, "")


def test_a_program_sees_none_of_the_users_files(scorer):
    Path("mine").write_text("text")
    assert "FileNotFoundError" in scorer("tsp").score(f"open({str(Path('mine').absolute())!r})").error


def test_without_a_sandbox_nothing_runs(monkeypatch):
    monkeypatch.setenv("PATH", "")
    Path("program.py").write_text(f"open({str(Path('ran').absolute())!r}, 'w')")
    with pytest.raises(EsoptError, match="bubblewrap"):
        score.main(["tsp", "program.py"])
    assert not Path("ran").exists()


def test_the_command_prints_the_cost_or_fails_with_the_reason(scorer):
    def run(code):
        (file := Path("my prográm.py").absolute()).write_text(code, encoding="utf-8-sig", newline="\r\n")
        command = [sys.executable, "-m", "experiments.heuristics.score", "tsp", file]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    good, bad = run(f"# é\nprint(1)\n{NEAREST}"), run(function("tsp", "return 0"))
    assert (good.returncode, good.stdout) == (0, "7.00437\n")
    assert (bad.returncode, bad.stdout) == (1, "") and bad.stderr.endswith("invalid: 0 is not an unvisited node\n")


@pytest.mark.parametrize(
    "arguments, content, message",
    [
        (["tsp"], b"", "PROBLEM is one of"),
        (["vrp", "file.py"], b"", "There is no problem vrp"),
        (["file.py", "file.py"], b"SIGNATURE = 'f()'", "does not define DESCRIPTION, instances, play, cost"),
        (["tsp", "absent.py"], b"", "Cannot read"),
        (["tsp", "file.py", "N=7"], b"", "SET must be"),
        (["tsp", "file.py"], NEAREST.encode("utf-16"), "Save it as UTF-8"),
        (["tsp", "file.py"], random.Random(0).randbytes(score.MAX_BYTES + 1), "too large"),
    ],
    ids=range(7),
)
def test_the_command_names_a_mistake(arguments, content, message):
    Path("file.py").write_bytes(content)
    with pytest.raises(EsoptError, match=message):
        score.main(arguments)
