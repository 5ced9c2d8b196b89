"""Sample and EoH on the real engine and sandbox, and the tables made of them."""

import csv
import math
import multiprocessing
import os
import random
import re
import shutil
import signal
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

import esopt
from analysis import heuristics as tables
from esopt import read_rows
from experiments.command import ROOT
from experiments.heuristics import cells, score
from experiments.heuristics.journal import Candidate, Journal, Offspring
from experiments.heuristics.problem import load_problem
from experiments.heuristics.prompts import OPERATORS, parse, prompt
from experiments.heuristics.protocol import ONE_LINE, SCALES, Block, Study
from experiments.heuristics.scoring import Scorer
from experiments.heuristics.search import Search, draw_parents, gain, rewards, survivors
from experiments.heuristics.settings import METHODS, Settings
from tests.support.cells import run_experiment_here
from tests.support.needs import missing

GUESS = """
SIGNATURE, DESCRIPTION = "guess()", "Low."
def instances(name): return [0]
def play(function, instance): return function()
def cost(instance, answer, seed): return answer
"""
SMALL = Settings(
    budget=24,
    population=2,
    sigma=0.05,
    alpha=0.05,
    noise="shared",
    sampling=esopt.SamplingConfig(1, temperature=1.0, top_p=1.0, top_k=0),
    prefix="def {}: return ",
)


def candidate(cost, number=1, **more):
    fields = {"parents": [], "reply": "", "idea": "", "code": "", "error": "bad" * (cost is None), "tokens": 0}
    return Candidate(number, cost=math.inf if cost is None else cost, **fields | more)


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    if not shutil.which("bwrap"):
        missing("needs bubblewrap: apt install bubblewrap")
    (path := tmp_path_factory.mktemp("problem") / "guess.py").write_text(GUESS)
    with Scorer(load_problem(str(path)), workers=1) as opened:
        yield opened


@pytest.fixture
def asked(monkeypatch):
    """The members of each call. The tiny model cannot write code, so its token is read as a number, or as a slip."""
    calls, complete = [], esopt.complete

    def in_numbers(engine, members, *more):
        calls.append(members)
        replies = complete(engine, members, *more)
        return [replace(r, text=str(r.tokens[0]) if r.tokens[0] % 4 else "(") for r in replies]

    monkeypatch.setattr(esopt, "complete", in_numbers)
    return calls


@pytest.fixture
def search(load, scorer, asked):
    def run(folder="search", scorer=scorer, **changes):
        engine = load()
        *_, batches = Search(replace(SMALL, **changes), engine, scorer).run(Path(folder))
        return [replace(b, generating_seconds=0, scoring_seconds=0) for b in batches], engine.fingerprint()

    return run


def test_the_references_reward_examples():
    sampled = rewards([gain(candidate(cost), []) for cost in (4, 5, 7, None)])
    assert sampled == pytest.approx([-4, -5, -7, -8.247], abs=1e-3)
    # The reference gives 2, -2, -1, -1 here, which puts the invalid child and the cost of 15 above the cost of 12.
    mutated = rewards([gain(candidate(cost), [candidate(10)]) for cost in (8, 12, 15, None)])
    assert mutated == pytest.approx([2, -2, -5, -7.867], abs=1e-3)
    assert rewards([-4, -4, None]) == [-4, -4, -5] and rewards([-2000, None]) == [-2000, -2020]
    assert rewards([None, None]) is None


def test_an_invalid_program_never_outranks_a_valid_one():
    generator = random.Random(0)
    for _ in range(300):
        scale = 10 ** generator.uniform(-9, 9)
        costs = [None, *(generator.uniform(-scale, scale) for _ in range(generator.randint(1, 5)))]
        invalid, *valid = rewards([gain(candidate(c), [candidate(generator.uniform(-scale, scale))]) for c in costs])
        assert invalid < min(valid)


def test_selection():
    met = [candidate(cost, number) for number, cost in enumerate((5, None, 3, 5, 9, 3, 7))]
    population = survivors(met, 3)
    assert [one.number for one in population] == [2, 0, 6]
    drawn = Counter(one.number for one in draw_parents(population, 30_000, random.Random(0)))
    assert [drawn[0] / drawn[2], drawn[6] / drawn[2]] == pytest.approx([4 / 5, 4 / 6], abs=0.03)


@pytest.mark.parametrize("budget, mutations", [(1000, 10), (2000, 30)])
def test_the_papers_budgets(budget, mutations):
    for name, method in METHODS.items():
        steps = Settings(method=name, budget=budget).steps()
        assert sum(step.size for step in steps if step.generation) == budget
        generation = [("e1", 10), ("e2", 10), ("m1", mutations), ("m2", mutations)]
        wanted = [("i1", 10), *generation * 25] if method.evolves else [("i1", 20)] * (budget // 20)
        assert [step[1:] for step in steps] == wanted
    for odd in (0, 30, 1040):
        with pytest.raises(esopt.EsoptError, match="multiple of"):
            Settings(budget=odd).steps()


@pytest.mark.parametrize(
    "reply, idea, code",
    [
        ("{Be\n greedy.}\n```python\ndef f():\n    return {1}\n```\nDone.", "Be greedy.", "def f():\n    return {1}"),
        ("Plain.\n```py\ndef f(): return {1}\n```", "Plain.", "def f(): return {1}"),
        ("```sh\nls\n```\n```\ndef f(): pass\n```\n{Late.}", "Late.", "def f(): pass"),
        ("Bare.\nimport math\ndef f(): pass", "Bare.", "import math\ndef f(): pass"),
        ("```python\n  def f():\n    return (", "", "def f():\n  return ("),
        ("I cannot.", "", ""),
    ],
)
def test_a_reply_is_an_idea_and_code(reply, idea, code):
    assert parse(reply) == (idea, code)


def test_prompts_show_parents_without_their_costs():
    problem, parent = load_problem("kp"), candidate(123.456, idea="An idea.", code="def old(): pass")
    texts = {name: prompt(problem, name, [parent] * count, "")[0]["content"] for name, (count, _) in OPERATORS.items()}
    assert len(set(texts.values())) == 5 and all(problem.SIGNATURE in t and "123" not in t for t in texts.values())
    assert [text.count("An idea.\n```python\ndef old(): pass") for text in texts.values()] == [0, 2, 2, 1, 1]


@pytest.mark.parametrize(
    "method, sigmas, learns",
    [
        ("sample", [0] * 6, False),
        ("sample_es", [(1 + math.cos(math.pi * g / 5)) / 2 for g in range(6)], True),
        ("eoh", [0] * 13, False),
        ("eoh_es", [0, 0, 0, 1, 1, 0, 0, 0.5, 0.5, 0, 0, 0, 0], True),
        ("eoh_noise_only", [0, 0, 0, 1, 1, 0, 0, 0.5, 0.5, 0, 0, 0, 0], False),
        ("eoh_constant_sigma", [0, *[0, 0, 1, 1] * 3], True),
    ],
)
def test_where_each_method_perturbs_and_learns(search, asked, load, method, sigmas, learns):
    batches, weights = search(method=method)
    assert [members[0].sigma / SMALL.sigma if members[0] else 0 for members in asked] == pytest.approx(sigmas)
    perturbed = [member.seed for members in asked for member in members if member]
    assert len(set(perturbed)) == len(perturbed)
    assert sum(map(len, asked)) == sum(len(b.candidates) for b in batches) == 24 + 2 * METHODS[method].evolves

    replayed, earlier = load(), []
    for batch, members in zip(batches, asked, strict=True):
        alive = {one.number: one.cost for one in survivors(earlier, 2)}
        for child in batch.candidates:
            assert len(child.parents) == OPERATORS[batch.operator][0] and set(child.parents) <= alive.keys()
        if learns and members[0]:
            gains = [sum(map(alive.get, c.parents)) - c.cost if c.valid else None for c in batch.candidates]
            if told := rewards(gains):
                replayed.apply(esopt.Update.mean(members, esopt.z_scores(told, 1e-8), SMALL.alpha))
        earlier += batch.candidates
    assert weights == replayed.fingerprint() and (weights != load().fingerprint()) == learns


@pytest.mark.parametrize("noise, sizes", [("shared", [4, 4]), ("independent", [1, 1, 1, 1, 4])])
def test_shared_noise_writes_a_batch_at_once(search, monkeypatch, noise, sizes):
    held, decoder = [], esopt.TransformersEngine.decoder
    monkeypatch.setattr(esopt.TransformersEngine, "decoder", lambda e, m, s: held.append(len(m)) or decoder(e, m, s))
    search(method="sample_es", budget=8, noise=noise)
    assert held == sizes


@pytest.mark.parametrize("method", ["sample_es", "eoh_es"])
def test_a_search_with_no_valid_program_spends_its_budget_and_learns_nothing(search, load, method):
    settings = {"method": method, "budget": 8, "prefix": "No code: "}
    batches, weights = search(**settings)
    assert weights == load().fingerprint() and {batch.operator for batch in batches} == {"i1"}
    cells.plot(Path("search"), cells.report(Path("search"), batches))
    [row] = [r for r in cells.score_best(Path(), replace(SMALL, **settings), Path("search")) if r["set"] == "N=20"]
    assert (row["cost"], row["valid"], row["candidates"]) == (None, 0, 8 + 2 * METHODS[method].evolves)
    assert not Path("search/best.py").exists()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_killed_search_ends_as_an_unbroken_one(search, scorer, asked):
    def until_killed():
        record = Journal.record
        Journal.record = lambda *a: os.kill(os.getpid(), signal.SIGKILL) if a[1] == 7 else record(*a)
        search("killed", Scorer(scorer.problem, workers=1))

    process = multiprocessing.get_context("fork").Process(target=until_killed)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    Path("killed/batches/0007.part").write_text('{"genera')
    resumed = search("killed")
    assert len(asked) == 13 - 7 and any(len(set(batch.rewards or ())) > 1 for batch in resumed[0][:7])
    assert resumed == search("unbroken")


def test_a_folder_serves_one_search(search):
    search(budget=8)
    with pytest.raises(esopt.EsoptError, match="seed was 0 and is now 1"):
        search(budget=8, seed=1)
    with Journal(Path("search")).opened({}), pytest.raises(esopt.EsoptError, match="in use"):
        search(budget=8)
    Path("search/batches/0001.json").write_text("{")
    with pytest.raises(esopt.EsoptError, match=r"0001\.json is missing or damaged"):
        search(budget=8)


@pytest.mark.parametrize(
    "line, message",
    [
        ("SIGNATURE = 'def guess():'", "SIGNATURE must look like"),
        ("TESTS = ('large')", "TESTS must be a list"),
        ("import math\ndef play(function, instance): return math.floor(function())", "import math in it"),
        ("def instances(name): return [lambda: 0]", "An instance may hold only"),
    ],
)
def test_a_mistake_in_a_users_problem_is_named_before_the_search(line, message):
    Path("mine.py").write_text(GUESS + line)
    with pytest.raises(esopt.EsoptError, match=message):
        load_problem("mine.py").fingerprint()


def test_a_models_text_stays_text():
    best = candidate(1.5, idea="=1+1 coding: rot13\rraise", code="x = 3")
    cells.report(Path(), [Offspring(1, "i1", 0, None, [candidate(None), best], 0, 0)])
    with Path("candidates.csv").open(newline="") as file:
        assert [row["idea"][:2] for row in csv.DictReader(file)] == ["", "'="]
    exec(Path("best.py").read_bytes(), names := {})
    assert names["x"] == 3


def test_the_readmes_problem_and_search(scorer, capsys, model_folder, monkeypatch):
    monkeypatch.setattr("esopt.engines.model_files.locate", lambda *_: (Path(model_folder()), None))
    readme = (ROOT / "experiments/heuristics/README.md").read_text()
    problem, script = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    Path("jobs.py").write_text(problem)
    costs = []
    for urgency in ("weights / durations", "durations"):
        Path("mine.py").write_text(f"def urgency(durations, weights):\n    return {urgency}")
        score.main(["jobs.py", "mine.py"])
        costs.append(float(capsys.readouterr().out))
    assert costs[0] < costs[1]  # Smith's rule is optimal

    monkeypatch.setattr(esopt, "SamplingConfig", lambda **_: SMALL.sampling)
    exec(script, {})
    assert read_rows(Path("runs/jobs/progress.csv"))[-1]["spent"] == "18"


def test_a_small_grid_feeds_the_tables(scorer, model_folder, monkeypatch):
    """The model writes only a comment, so that any model's programs are valid."""
    brief = {"sampling": esopt.SamplingConfig(2, stop=["\n"]), "prefix": f"{ONE_LINE} unvisited_nodes[0] #"}
    settings = replace(SCALES["desk"].settings, population=2, **brief)
    monkeypatch.setitem(SCALES, "desk", Study(settings, (Block(("tsp",), ("eoh", "eoh_es"), (8,), (0,)),)))
    here = Path.cwd()
    given = [f"model={model_folder()}", f"runs={here / 'runs'}", f"out={here / 'heuristics'}"]
    run_experiment_here("heuristics", *given, monkeypatch=monkeypatch)
    scores, progress = (tables.load(here, "desk", name) for name in ("scores", "progress"))
    assert set(scores["candidates"]) == {10}
    assert scores["cost"].tolist() == pytest.approx([7.00437, 4.479725, 6.959266] * 2, abs=1e-5)
    for pattern in ("runs/**/best.py", "runs/**/best_so_far.png", "runs/**/candidates.csv", "heuristics/**/*.txt"):
        assert len(list(here.glob(pattern))) == 2
    assert [row["ES"] for row in tables.comparisons(scores, False).rows] == ["no test: one seed"] * 2
    assert [row["Candidates a search"] for row in tables.validity(progress).rows] == ["10", "10"]
    assert len(tables.best_so_far(progress).axes[0].lines) == 4


def costs(values, **columns):
    return pd.DataFrame({"seed": range(len(values)), "cost": values, "candidates": 10} | columns)


@pytest.mark.parametrize(
    "with_es, p, verdict",
    [
        (costs([4.0, 4.9, 6.1]), "0.003", "wins"),  # t = 1 / (0.1 / sqrt(3))
        (costs([6.0, 7.1, 7.9]), "0.003", "loses"),
        (costs([4.9, 5.8, 6.4]), "0.188", "ties"),  # better on every seed, but within the noise
        (costs([5.0, 6.0, 7.0]), "1.000", "ties"),
        (costs([1.0, None, 1.0]), "-", "no test: a search failed"),
        (costs([4.0, 4.9, 6.1], candidates=20), "-", "no test: budgets differ"),
    ],
)
def test_a_difference_within_noise_is_a_tie(with_es, p, verdict):
    row = tables.compare(costs([5.0, 6.0, 7.0]), with_es)
    assert (row["p"], row["ES"]) == (p, verdict)


def test_the_papers_grid_fills_its_36_comparisons_and_its_ablations():
    assert [row["ES"] for row in tables.comparisons(pd.DataFrame(), True).rows] == ["not run"] * 36
    tests = {name: load_problem(name).TESTS for name in SCALES["paper"].blocks[0].problems}
    scores = pd.DataFrame(
        {key: getattr(search, key) for key in ("problem", "method", "budget", "seed")}
        | {"model": Path(search.model).name, "noise": search.noise or None, "set": name, "cost": 1.0, "candidates": 1}
        for search in SCALES["paper"].searches()
        for name in tests[search.problem]
    )
    rows = tables.comparisons(scores, True).rows[:36]
    assert {row["ES"] for row in rows} == {"ties"}
    signs = Counter((d > 0) - (d < 0) for r in rows for d in [float(r["Paper, without"]) - float(r["Paper, with"])])
    assert signs[1] == 28  # the paper's count of wins
    assert all(row["Ours"].startswith("1.0") for row in tables.ablations(scores).rows)
