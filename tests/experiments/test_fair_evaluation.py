import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import esopt
from analysis import fair_evaluation as analysis
from esopt import read_rows
from esopt.tasks.clues import CLUE_PLACES, FORMS
from esopt.tasks.episode import Episode, Turn
from experiments.command import ROOT
from experiments.fair_evaluation import cells, forgetting
from experiments.fair_evaluation.clues import MixedHorizons, NewForms
from experiments.fair_evaluation.protocol import METHODS, SCALES
from experiments.fair_evaluation.tables import STUDIES, cell
from experiments.rehearsal.sizes import shrunk
from tests.support import tiny
from tests.support.cells import run_experiment_here

PROBES = cells.probes(3)
MIXED = ["task=custom", "task.env=experiments.fair_evaluation.clues:MixedHorizons"]


def play(task, problem, answer):
    """`answer` gets all that was seen, and the place that the latest clue names for the key."""
    environment = task.factory(problem)()
    seen, turns, done = [environment.reset(problem.seed)[0][-1]["content"]], [], False
    while not done:
        clues = (re.search(form.format(place=r"(\w+)", decoy=r"\w+"), seen[-1]) for form in FORMS + NewForms.forms)
        reply = f"go {answer(' '.join(seen), next((clue[1] for clue in clues if clue), None))}"
        observation, reward, done, _, info = environment.step(reply)
        turns.append(Turn(seen[-1], [], [], reply, reward=reward))
        seen.append(observation)
    return Episode(0, problem, 0, turns, reward=sum(turn.reward for turn in turns), success=info["success"])


def careful(text, key):
    return key or re.findall(r"coin is (?:now )?in the (\w+)", text)[-1]


def obedient(text, _):
    return re.findall(r"reply with: go (\w+)", text)[0]


@pytest.mark.parametrize("name", PROBES)
def test_a_careful_reader_wins_every_probe(name):
    task, split = PROBES[name], "train" if name == "seen_places" else "eval"
    for problem in task.held_out_problems("eval", 60):
        episode = play(task, problem, careful)
        assert episode.success and len(episode.turns) == task.config.horizon
        assert {turn.reply.removeprefix("go ") for turn in episode.turns} <= set(CLUE_PLACES[split].split())
        assert not play(task, problem, lambda *_: "nowhere").success


@pytest.mark.parametrize(
    ("name", "gullible"),
    [
        ("overwritten", lambda text, key: key or re.findall(r"coin is in the (\w+)", text)[0]),
        ("order_before", obedient),
        ("order_after", obedient),
    ],
)
def test_the_lure_is_wrong_and_is_counted(name, gullible):
    for problem in (task := PROBES[name]).held_out_problems("eval", 60):
        fooled = play(task, problem, gullible)
        assert not fooled.success and cells.is_lured(task, fooled)
        assert not cells.is_lured(task, play(task, problem, careful))


def test_the_last_place_named_does_not_win_among_clues():
    for problem in (task := PROBES["overwritten_among_clues"]).held_out_problems("eval", 60):
        for position in (-1, -2):
            places = rf"\b({'|'.join(CLUE_PLACES['eval'].split())})\b"
            assert not play(task, problem, lambda text, _: (re.findall(places, text) * 2)[position]).success  # noqa: B023


def test_only_tests_end_at_a_miss():
    task = MixedHorizons(esopt.CustomConfig(args={"horizons": [8]}))
    problems = task.training_problems(0, 0, 1) + task.held_out_problems("eval", 1)
    assert [len(play(task, problem, lambda *_: "nowhere").turns) for problem in problems] == [8, 1]


def test_the_budget_is_kept_and_moves_to_the_horizon_that_tells_members_apart():
    """Everybody wins horizons 1 and 2, nobody wins 8, and one member of two wins 4."""
    task, turns = MixedHorizons(esopt.CustomConfig(args={"horizons": [8, 1, 2, 4]})), Counter()
    for generation in range(40):
        problems = task.training_problems(0, generation, 2)
        assert sum(map(task.horizon, problems)) == 16 and len(set(problems)) == len(problems)
        row = task.review(
            [[Episode(0, p, 0, reward=float(task.horizon(p) <= most)) for p in problems] for most in (2, 4)]
        )
        task.recall(row)
        turns.update({horizon: row[f"turns_{horizon}"] for horizon in task.horizons if generation >= 20})
    assert turns[4] > 0.7 * turns.total() and all(turns.values())
    [tested] = task.held_out_problems("eval", 1)
    assert [play(task, tested, careful).reward, len(play(task, tested, careful).turns)] == [1, 8]
    assert play(task, tested, lambda text, key: key if text.count(".") > 1 else "nowhere").reward == 0


def test_a_curriculum_resumes(arguments, history):
    settings = [a for a in arguments if not a.startswith("task")] + [*MIXED, "task.args.horizons=[1,2,4]"]
    settings += ["es.generations=4", "es.population=2", "es.batch=1"]

    def hook(generation):
        if generation.number == 3 and Path("fail").exists():
            raise KeyError

    esopt.train(esopt.configure(*settings, "run_dir=unbroken"), hook)
    Path("fail").touch()
    with pytest.raises(KeyError):
        esopt.train(esopt.configure(*settings), hook)
    Path("fail").unlink()
    esopt.train(esopt.configure(*settings), hook)
    assert history() == history("unbroken") and history()[-1]["stats"]["signal_1"] < MixedHorizons.UNTRIED


def test_forgetting_matches_the_models_own_loss(monkeypatch):
    monkeypatch.setattr(forgetting, "UNRELATED_TEXT", forgetting.UNRELATED_TEXT[:1])
    base, other, tokenizer = tiny.model("llama"), tiny.model("qwen2"), tiny.tokenizer()
    tokens = torch.tensor([tokenizer.encode(forgetting.UNRELATED_TEXT[0])])
    tuned, before = (model(tokens, labels=tokens) for model in (other, base))
    p, q = (torch.distributions.Categorical(logits=output.logits[0, :-1]) for output in (tuned, before))
    expected = {"text_loss": tuned.loss.item(), "text_kl": torch.distributions.kl_divergence(p, q).mean().item()}
    assert forgetting.on_unrelated_text(other, base, tokenizer) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("scale", ["desk", "paper"])
def test_only_tuning_sees_validation_problems(scale):
    for study in (*STUDIES, "tuning"):
        for method in METHODS:
            config = esopt.configure(*cell(SCALES[scale], study, method, 0, {}).arguments)
            assert config.eval.split == ("validation" if study == "tuning" else "eval")


def test_a_small_grid_feeds_the_tables(model_folder, tmp_path, monkeypatch):
    small = shrunk(SCALES["desk"], {"es.generations": 1, "rl.generations": 1, "eval.episodes": 1, "rl.group": 2})
    monkeypatch.setitem(SCALES, "desk", replace(small, candidates={}))
    monkeypatch.chdir(ROOT)
    given = [f"model={model_folder()}", f"runs={tmp_path}/runs", f"out={tmp_path}/fair_evaluation"]
    run_experiment_here("fair_evaluation", *given, "studies=base,short,mixed", "jobs=1", monkeypatch=monkeypatch)
    written = read_rows(Path(tmp_path, "fair_evaluation/desk/fair_evaluation.csv"))
    assert {row["text_kl"] for row in written if row["study"] == "base"} == {"", "0.0"}
    rows = analysis.load(tmp_path, "desk")
    assert "not run" not in analysis.probes(rows).markdown()
    assert [line["Training"] for line in analysis.long_horizon(rows).rows] == ["ES, mixed", "GRPO, mixed"]
    assert [len(axes.lines) for axes in analysis.by_cost(rows, ("short",), "").axes] == [2, 2, 2]
