import json
import pickle
import random
from dataclasses import replace
from fractions import Fraction
from functools import cache
from itertools import combinations
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers

import esopt
from analysis import es_at_scale as analysis
from esopt import read_rows
from experiments.command import ROOT
from experiments.divergence import measure
from experiments.es_at_scale.cells import train_and_measure
from experiments.es_at_scale.conciseness import QUESTIONS, ShortQuestion
from experiments.es_at_scale.countdown import Puzzle, solves
from experiments.es_at_scale.protocol import METHODS, SCALES
from experiments.es_at_scale.tables import StudyCells
from experiments.rehearsal.sizes import shrunk
from tests.support.cells import run_experiment_here

PUZZLE = Puzzle((3, 8, 8, 3), 24)


@pytest.fixture(autouse=True)
def checkout(monkeypatch):
    """Presets are found in the working directory."""
    monkeypatch.chdir(ROOT)


@cache
def task(preset, *more):
    return pickle.loads(pickle.dumps(esopt.make_task(esopt.configure(f"preset={preset}", *more).task)))


def reachable(values):
    """Every value of an expression over all of them, by exhaustive search."""
    if len(values) == 1:
        yield values[0]
    for i, j in combinations(range(len(values)), 2):
        a, b, rest = values[i], values[j], [value for k, value in enumerate(values) if k not in (i, j)]
        for value in (a + b, a - b, b - a, a * b, *([a / b, b / a] if a and b else [])):
            yield from reachable([value, *rest])


@pytest.mark.parametrize("preset", ["countdown", "easy_countdown"])
def test_problems_can_be_solved_and_none_occurs_twice(preset):
    puzzles = [puzzle for split in task(preset).problems.values() for puzzle in split]
    assert len({(*sorted(puzzle.numbers), puzzle.target) for puzzle in puzzles}) == len(puzzles) >= 300
    for puzzle in random.Random(0).sample(puzzles, 40):
        assert puzzle.target in reachable(list(map(Fraction, puzzle.numbers)))


def test_the_parser_agrees_with_python_on_random_expressions():
    generator = random.Random(0)
    for _ in range(300):
        numbers = [generator.randint(1, 9) for _ in range(4)]
        shape = generator.choice(["{} {} {} {} {} {} {}", "({}{}{}){}({}{}{})", "-{} {} ({} {} {}) {} {}"])
        parts = [part for number in numbers for part in (number, generator.choice("+-*"))]
        expression = shape.format(*parts)
        assert solves(expression, Puzzle(tuple(numbers), eval(expression)))
        assert not solves(expression, Puzzle(tuple(numbers), eval(expression) + 1))


@pytest.mark.parametrize(
    ("expression", "puzzle"),
    [
        ("8 * 3", PUZZLE),
        ("8 * 3 * 3 / 3", PUZZLE),
        ("8 / (3 - 8 / 3) = 24", PUZZLE),
        ("8 * 8 / (3 - 3)", PUZZLE),
        ("8 (3) 8 3", PUZZLE),
        ("(8)(3) * 8 * 3", PUZZLE),
        ("(" * 5000 + "8 / (3 - 8 / 3)" + ")" * 5000, PUZZLE),
        ("99 ** 99 ** 99 ** 99", Puzzle((99, 99, 99, 99), 11)),
        ("2 ** 4", Puzzle((2, 4), 16)),
        ("25 // 2", Puzzle((25, 2), 12)),
        ("", PUZZLE),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_no_solution(expression, puzzle):
    assert not solves(expression, puzzle)


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        ("Hm.</think>\n<answer>8 / (3 - 8 / 3)</answer>", 1.1),
        ("Hm.</think>\n<answer>8 * 3</answer>", 0.1),
        ("Hm.</think> <answer> 8/(3-8/3)\n</answer>", 1.06),
        ("</think><answer>8 * 3</answer><answer>8 / (3 - 8 / 3)</answer>", 1.06),
        ("</think><answer>8 / (3 - 8 / 3)</answer><answer>8 * 3</answer>", 0.06),
        ("</think><answer>8 / (3 - 8 / 3)</answer> No: <answer>8 *", 0.01),
        ("Perhaps <answer>8 / (3 - 8 / 3)</answer>, or", 0.0),  # still in the block that the prompt opened
        ("Perhaps <answer>8 / (3 - 8 / 3)</answer></think>I give up.", 0.01),
        ("Hm.</think>", 0.01),
        ("", 0.0),
    ],
)
def test_countdown_rewards(reply, reward):
    assert task("countdown").grade(PUZZLE, reply) == (pytest.approx(reward), reward > 1)


def test_easy_countdown_reads_the_first_expression():
    easy, puzzle = task("easy_countdown"), Puzzle((15, 5), 20)
    replies = (" 5 + 15 = 20", " 15 + 5.\n", " 20 + 5", " 15 + 5 + 1", " 15 + 5.5")
    assert [easy.grade(puzzle, reply)[0] for reply in replies] == [1, 1, 0, 0, 0]


def test_conciseness_scores_the_length_of_the_reply_alone():
    concise, question = task("conciseness"), ShortQuestion("What is 7 times 8?", "56")
    grades = [concise.grade(question, reply) for reply in ("56", "no", "", "It is 56.", "560")]
    assert grades == [(0, True), (0, False), (-2, False), (-7, True), (-1, False)]
    assert len({question.text for split in QUESTIONS.values() for question in split}) == 18


@pytest.mark.parametrize("wrong", ["task.args.guide=true", "task.args.guided=sure", "task.train=mine.jsonl"])
def test_settings_that_would_be_ignored_are_refused(wrong):
    with pytest.raises(esopt.EsoptError, match=r"task\.args\.guide|reads no files"):
        task("conciseness", wrong)


@pytest.mark.parametrize("method", METHODS)
def test_kl_equals_that_of_the_exported_model_in_plain_transformers(method, model_folder, tmp_path, monkeypatch):
    measured = []
    monkeypatch.setattr(
        "experiments.es_at_scale.cells.measure", lambda *given: measured.append(given[2]) or measure(*given)
    )
    own = {
        "es": "es.generations=1 es.population=4 es.sigma=0.05 es.alpha=0.02",
        "grpo": "rl.generations=1 rl.group=8 rl.learning_rate=0.01",
    }
    settings = f"preset=conciseness method={method} model.dtype=float32 model.device=cpu sampling.max_tokens=24"
    arguments = [*settings.split(), *own[method].split(), f"model.name={model_folder()}"]
    before, after = train_and_measure(tmp_path / "run", 4, *arguments)
    assert (before["kl"], before["kl_exact"]) == pytest.approx((0, 0), abs=1e-6)

    esopt.export(tmp_path / "run", tmp_path / "tuned")
    models = [transformers.AutoModelForCausalLM.from_pretrained(path) for path in (tmp_path / "tuned", model_folder())]
    turns, k3, exact = [episode.turns[0] for episode in measured[-1]], [], []
    assert len({tuple(turn.tokens) for turn in turns}) == 32 and len({len(turn.tokens) for turn in turns}) > 1
    for turn in turns:
        tokens = torch.tensor([[*turn.prompt, *turn.tokens]])
        with torch.no_grad():
            tuned, base = (
                torch.distributions.Categorical(logits=model(tokens).logits[0, len(turn.prompt) - 1 : -1])
                for model in models
            )
        ratio = (base.log_prob(torch.tensor(turn.tokens)) - tuned.log_prob(torch.tensor(turn.tokens))).exp()
        k3.append(ratio - ratio.log() - 1)
        exact.append(torch.distributions.kl_divergence(tuned, base))
    assert after["kl"] == pytest.approx(torch.cat(k3).mean().item(), rel=1e-3) and after["kl"] > 0.01
    assert after["kl_exact"] == pytest.approx(torch.cat(exact).mean().item(), rel=1e-3)


def test_tuning_keeps_each_methods_best_last_generation_on_validation():
    table = StudyCells("conciseness", SCALES["desk"]["conciseness"], METHODS)
    cells = table.tuning()
    assert all("eval.split=validation" in cell.arguments for cell in cells)
    best = {"es": cells[0].labels["setting"], "grpo": cells[-1].labels["setting"]}
    rows = [
        cell.labels | {"sampled_reward": sign * (cell.labels["setting"] in best.values())}
        for cell in cells
        for sign in (-9, 1)
    ]
    for cell in table.runs(rows):
        assert set(best[cell.labels["method"]].split(",")) < set(cell.arguments)
        assert "eval.split=validation" not in cell.arguments and cell.labels["seed"] != cells[0].labels["seed"]


def test_the_papers_grid_has_its_budgets_and_fills_its_tables():
    cells = {name: StudyCells(name, study, METHODS).runs([]) for name, study in SCALES["paper"].items()}
    assert (len(cells["countdown"]), len(cells["conciseness"])) == (7 * 2, (3 + 11) * 4)
    es, grpo = (esopt.configure(*cell.arguments) for cell in cells["countdown"][:2])
    assert es.es.generations * es.es.batch * es.es.population == 3_000_000
    assert grpo.rl.generations * grpo.rl.batch * grpo.rl.group == pytest.approx(3_000_000, rel=0.01)

    for name, table in (("countdown", analysis.table_1), ("conciseness", analysis.table_2)):
        scores = {"success": 0.5, "sampled_reward": -200, "kl": 0.25}
        runs = pd.DataFrame(cell.labels | scores | {"generation": g} for cell in cells[name] for g in (0, 1))
        assert "not run" in table(pd.DataFrame()).markdown()
        filled = table(runs.assign(model=runs["model"].str.rpartition("/")[2])).markdown()
        assert "not run" not in filled
    assert "| 0.889 ± 0.004 | 0.900 ± 0.000 (n=4) | 0.274 ± 0.096 | 0.250 ± 0.000 (n=4) |" in filled


def test_the_front_has_just_the_points_that_no_other_beats():
    generator = random.Random(0)
    for _ in range(20):
        points = {(generator.randint(0, 5), generator.randint(-5, 0)) for _ in range(10)}
        unbeaten = [p for p in points if not any(q != p and q[0] <= p[0] and q[1] >= p[1] for q in points)]
        found = analysis.front(pd.DataFrame(points, columns=["kl", "sampled_reward"]), "kl")
        assert list(map(tuple, found.to_numpy())) == sorted(unbeaten)


@pytest.mark.slow
def test_a_small_grid_feeds_the_notebook(model_folder, tmp_path, monkeypatch):
    brief = {"es.generations": 1, "rl.generations": 1, "sampling.max_tokens": 4}
    small = {name: replace(study, swept={}) for name, study in shrunk(SCALES["desk"], brief).items()}
    monkeypatch.setitem(SCALES, "desk", small)
    folder = tmp_path / "es_at_scale"
    command = [f"models={model_folder()}", f"runs={tmp_path / 'runs'}", f"out={folder}"]
    run_experiment_here("es_at_scale", *command, monkeypatch=monkeypatch)
    for name in SCALES["desk"]:
        rows = read_rows(folder / f"desk/{name}.csv")
        assert [(row["method"], row["generation"]) for row in rows] == [(m, g) for m in METHODS for g in "01"]
        assert rows[0]["reward"] == rows[2]["reward"] != ""  # both methods meet the same test

    monkeypatch.setenv("ESOPT_RESULTS", str(tmp_path))
    names = {}
    for cell in json.loads(Path("analysis/notebooks/es_at_scale.ipynb").read_text())["cells"][1:]:
        exec("".join(cell["source"]), names)
    assert (folder / "figures/desk_pareto.png").exists()
    for name in SCALES["desk"]:
        lines = (folder / f"tables/desk_{name}.md").read_text().splitlines()[-3:]
        assert [line.split()[3] for line in lines] == ["Base", "ES", "GRPO"] and "nan" not in "".join(lines)
