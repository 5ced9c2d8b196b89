"""Whole runs of Evolving-RL, and its experiment. Retrieval uses the real default embedder, from the hub."""

import shutil
import sys
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import pytest
import torch
import yaml
from esopt_baselines.evolving import Extractor, Library
from esopt_baselines.evolving.library import embed
from esopt_baselines.settings import EvolvingConfig

import esopt
from analysis import evolving_rl as tables
from esopt import EsoptError, Problem, read_rows
from experiments.evolving_rl import cells, starting_model
from experiments.evolving_rl.__main__ import main
from experiments.evolving_rl.protocol import METHODS, SCALES, arguments_of
from experiments.rehearsal.sizes import shrunk
from tests.support import (
    rl,  # noqa: F401
    tiny,
)
from tests.support.alfworld import games  # noqa: F401
from tests.support.cells import run_cells_here
from tests.support.documents import blocks
from tests.support.needs import missing
from tests.support.runs import table


@cache
def embedded(embedder, *texts):
    return embed(list(texts), EvolvingConfig(embedder=embedder))


@pytest.fixture(scope="module", autouse=True)
def embedder():
    try:
        embed(["a"], EvolvingConfig())
    except EsoptError as error:
        missing(str(error))


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # the embedder is here by now
    monkeypatch.setattr(
        "esopt_baselines.evolving.library.embed", lambda texts, config: embedded(config.embedder, *texts)
    )
    monkeypatch.setattr("esopt.training.reporting.Reporter._draw_curve", lambda *_: None)


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    starting_model.make(folder := tmp_path_factory.mktemp("toy"))
    return folder


class Chores(esopt.Task):
    """Two turns. The reward is the length of the first reply."""

    texts = ("heat an egg", "wash a cloth", "warm up a potato", "rinse a towel", "heat an egg")

    def __init__(self, broken=lambda seed: False, page=""):
        super().__init__(esopt.CustomConfig())
        self.broken, self.page = broken, page

    def seeds(self, split):
        return range(len(self.texts))

    def data(self, split):
        return [(split, seed) for seed in self.seeds(split)]

    def factory(self, problem):
        return partial(Chore, self)


class Chore:
    def __init__(self, task):
        self.task, self.replies = task, []

    def reset(self, seed):
        self.seed = seed
        return [{"role": "system", "content": "Rules."}, {"role": "user", "content": self.task.texts[seed]}], {}

    def step(self, reply):
        self.replies.append(reply)
        if len(self.replies) == 1:
            return f"Go on.{self.task.page} End.", len(reply), False, False, {}
        return "", float("nan") if self.task.broken(self.seed) else 0, True, False, {"success": False}


@pytest.fixture
def run(model_folder):
    def train(*more, task=None, hook=None):
        settings = ["method=evolving_rl", "run_dir=run", f"model.name={model_folder()}", "model.device=cpu"]
        settings += ["rl.generations=1", "rl.batch=2", "rl.group=3", "rl.learning_rate=1e-3", "eval.episodes=1"]
        settings += ["evolving.retrieved=2", "evolving.max_tokens=5", "evolving.instructions=Sum up: a, b"]
        return esopt.train(esopt.configure(*settings, "sampling.max_tokens=3", *more), hook, task=task or Chores())

    return train


def rollout_of(engine, task):
    return esopt.Rollout(engine, task, task.environments(), esopt.SamplingConfig(max_tokens=3))


def test_it_learns_to_write_and_to_follow_skills_for_places_that_it_never_trained_on(toy):
    arguments = arguments_of(SCALES["desk"]["toy"], "evolving_rl", {"model.name": toy, "rl.learning_rate": 2e-3})

    def scores(*more, tests):
        rows = cells.assess(Path(), [*arguments, *more], "validation", 360, tests)
        return {row["skills"]: row["success"] for row in rows if row["kind"] == "unseen"}

    before = scores(tests=["nearest"])
    esopt.train(esopt.configure(*arguments, "run_dir=run"))
    after = scores("run_dir=run", tests=["none", "nearest", "farthest", "to_base"])
    assert after["nearest"] > before["nearest"] + 0.25
    assert max(after["none"], after["farthest"]) < 0.45  # chance is a quarter
    assert before["nearest"] < after["to_base"] < after["nearest"]  # each role has improved


def test_the_manuals_test_with_skills_runs_as_written(toy):
    esopt.train(esopt.configure("preset=doors", "run_dir=runs/doors", f"model.name={toy}", "rl.generations=1"))
    exec(blocks("evolving-rl.md", "python")[0], names := {})
    assert [episode.skill for episode in names["episodes"]] == names["skills"] and all(names["skills"])


def test_retrieval_goes_by_meaning_and_ties_fall_by_lot(load):
    library = Library(rollout_of(load(), Chores()), EvolvingConfig())

    def seeds(seed, count, lot=0, **options):
        return [problem.seed for problem in library.nearest([Problem("eval", seed)], count, lot, **options)[0]]

    assert seeds(1, 2) == [1, 3] and sorted(seeds(2, 3)) == [0, 2, 4] and seeds(0, 1, least=True)[0] in (1, 3)
    assert {seeds(0, 1, lot)[0] for lot in range(12)} == {0, 4}
    clues = Library(rollout_of(load(), esopt.make_task(esopt.CluesConfig())), EvolvingConfig(pool=7))
    assert len(clues.problems) == 7 and clues.nearest(clues.problems[3:4], 1, 0) == [clues.problems[3:4]]


@pytest.mark.parametrize("pooling", ["mean", "last"])
def test_padding_does_not_change_an_embedding(pooling):
    tokenizer, model = tiny.tokenizer(), tiny.model("qwen3")
    tokenizer.pad_token, tokenizer.padding_side = "<|im_end|>", "left"
    tokenizer.save_pretrained("embedder")
    model.save_pretrained("embedder")
    hidden = model.base_model(torch.tensor([tokenizer.encode("abc")])).last_hidden_state[0]
    expected = hidden[-1] if pooling == "last" else hidden.mean(0)
    found = embed(["abc", "a longer text"], EvolvingConfig(embedder="embedder", pooling=pooling))[0]
    torch.testing.assert_close(found, expected / expected.norm())


def test_the_extractor_reads_the_episode_and_as_much_of_a_long_one_as_fits(load):
    engine = load()

    def prompt(task, **settings):
        config = EvolvingConfig(max_tokens=4, instructions="Sum up.", prefix="Skill:", **settings)
        [round] = Extractor(rollout_of(engine, task), config).extract([Problem("train", 1)], 2, 0)
        assert round.skills[1].text.endswith(f"Skill:{round.extractions[1].turns[0].reply}".strip())
        prompt = list(round.extractions[0].turns[0].prompt)
        return engine.chat.tokenizer.decode(prompt, skip_special_tokens=True), round.source

    text, source = prompt(Chores())
    first, second = (turn.reply for turn in source.turns)
    transcript = f"Observation: Rules.\nwash a cloth\nAgent: {first}\n\nObservation: Go on. End.\nAgent: {second}"
    report = f"The agent failed. Its reward was {len(first)}."
    assert text == f"system\nSum up.user\n{transcript}\n\n{report}assistant\nSkill:"

    long = Chores(page="x" * 300)
    text, _ = prompt(long, max_transcript_tokens=140)
    assert "wash a cloth" in text and "[...]" in text and "End." in text and text.count("x") < 100
    long.excerpts = lambda episode: ["one", "two"]
    assert "Observation: two" in prompt(long, max_transcript_tokens=140)[0] and "x" * 300 in prompt(long)[0]


def test_every_skill_meets_every_retrieved_problem_and_all_tokens_are_counted(run):
    seen = []
    run("skill=Be brief.", "evolving.extractor_weight=0", "rl.kl=1e-3", hook=seen.append)
    skills, [generation] = yaml.safe_load(Path("run/episodes/skills-0001.yaml").read_text()), seen
    for index, column in enumerate(zip(*generation.episodes, strict=True)):
        own = skills[3 * index : 3 * index + 3]
        assert [episode.skill for episode in column] == [skill["text"] for skill in own for _ in range(2)]
        assert [episode.problem for episode in column] == [episode.problem for episode in column[:2]] * 3
        assert own[0]["source"] in [episode.problem.seed for episode in column]
        for episode in column:
            assert f"Rules.\n\nBe brief.\n\n{episode.skill}" in generation.engine.chat.decode(episode.turns[1].prompt)

    [row] = table("run/train.csv")
    assert (row["episodes"], row["turns"], row["skills_parsed"]) == (str(2 + 6 + 12), str(4 + 6 + 24), "0.0")
    trials = esopt.tally([episode for row in generation.episodes for episode in row], 1)["flops"]
    everything = 2 * (int(row["prompt_tokens"]) + int(row["generated_tokens"]))
    assert int(row["flops"]) == (everything + 3 * trials) * generation.engine.parameter_count  # only they are trained


def test_a_resumed_run_equals_an_unbroken_one(run, history):
    run("rl.generations=2", "run_dir=unbroken")
    run()
    run("rl.generations=2")
    assert history()[1] == history("unbroken")[1] and history()[1]["fingerprint"] != history()[0]["fingerprint"]
    with pytest.raises(EsoptError, match=r"evolving\.retrieved was 2"):
        run("rl.generations=3", "evolving.retrieved=1")


def test_a_lost_episode_drops_its_round(run, monkeypatch):
    run("rl.batch=5", task=Chores(lambda seed: seed == 3))  # a source itself, and retrieved for 1
    extract = Extractor.extract

    def losing_a_source(*arguments):
        rounds = extract(*arguments)
        rounds[0].source.ending = type(rounds[0].source.ending)("machinery")
        return rounds

    monkeypatch.setattr(Extractor, "extract", losing_a_source)
    run("rl.batch=5", "run_dir=source", "log.episodes=-1")
    assert [table(f"{name}/train.csv")[0]["dropped_problems"] for name in ("run", "source")] == ["2", "1"]
    for name, rounds in (("run", 3), ("source", 4)):
        assert len(yaml.safe_load(Path(name, "episodes/skills-0001.yaml").read_text())) == 3 * rounds


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ("rl.group=1", "at least 2"),
        ("evolving.solver_weight=0 evolving.extractor_weight=0", "nothing is trained"),
        ("evolving.retrieved=6", "more than the 5 training problems"),
        ("evolving.embedder=.", "Cannot load evolving.embedder"),
    ],
)
def test_a_run_that_cannot_work_says_why_and_leaves_nothing(run, mistake, cause):
    with pytest.raises(EsoptError, match=cause):
        run(*mistake.split())
    assert not Path("run").exists()


def test_the_papers_methods_get_equal_budgets():
    for name, steps in (("alfworld", 75), ("mind2web", 150)):
        study = SCALES["paper"][name]
        ours, grpo, es = (esopt.configure(*arguments_of(study, m, {})) for m in ("evolving_rl", "grpo", "es"))
        assert (ours.rl.batch, ours.rl.group, ours.evolving.retrieved) == (16, 8, 4) and name in ours.task.env
        assert 4 * grpo.rl.batch * grpo.rl.group == es.es.batch * es.es.population == 4 * 512
        assert ours.rl.generations == grpo.rl.generations == es.es.generations == steps


def test_a_small_grid_fills_every_row_of_the_table(monkeypatch, toy):
    small = shrunk(SCALES["desk"]["toy"], {"rl.group": 2, "rl.batch": 2, "es.population": 2, "eval.every": 0})
    candidates = {"evolving_rl": small.candidates["evolving_rl"]}
    monkeypatch.setitem(SCALES, "desk", {"toy": replace(small, episodes=32, candidates=candidates)})
    monkeypatch.setattr(starting_model, "make", lambda folder: shutil.copytree(toy, folder) and [{}])
    monkeypatch.setattr(sys, "argv", ["", "runs=runs", "out=evolving_rl"])
    run_cells_here(monkeypatch)
    main()
    scores, training = (tables.load(Path(), "desk", name) for name in ("scores", "training"))
    assert set(scores["method"]) == set(METHODS) and len(read_rows(Path("evolving_rl/desk/tuning.csv"))) == 2
    rows = tables.desk_table(scores, training, "toy").rows
    assert [row["Method"] for row in rows] == list(tables.ROWS) and all("(n=1)" in row["Unseen"] for row in rows)
    assert tables.desk_table(scores, training, "alfworld") is None
