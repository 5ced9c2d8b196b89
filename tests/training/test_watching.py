"""Dashboards, metrics, early stopping and episode logs. No dashboard here reaches another host."""

import json
import os
import random
import shlex
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import yaml

import esopt
from esopt import EsoptError, EvalConfig
from esopt.cli import main
from esopt.config.stored import default_path
from esopt.runs.stopping import reason_to_stop
from esopt.training.reporting import Reporter
from tests.support import FORMAT_1
from tests.support.documents import blocks
from tests.support.needs import missing
from tests.support.runs import table

METHODS = pytest.mark.parametrize("method", ["es", "grpo"])
SIZES = {"es": ["es.population=2", "es.batch=1"], "grpo": ["method=grpo", "rl.group=2", "rl.batch=1"]}
DRAW_CURVE = Reporter._draw_curve


class Scripted(esopt.Task):
    """Validation pays `rewards[generation]`, whatever the model says. The eval split gets better for ever."""

    def __init__(self, rewards=(0,) * 9, info=lambda seed: {}):
        super().__init__(esopt.CluesConfig())
        self.rewards, self.info = rewards, info

    def factory(self, problem):
        history = Path("run/history.jsonl")
        generation = len(history.read_text().splitlines()) if history.exists() else 0
        reward = {"validation": self.rewards[generation], "eval": generation}.get(problem.split)
        return lambda: Paying(reward, self.info(problem.seed))


class Paying:
    def __init__(self, reward, info):
        self.reward, self.info = reward, info

    def reset(self, seed):
        return f"Problem {seed}.", {}

    def step(self, reply):
        return "", sum(reply.encode()) / 1000 if self.reward is None else self.reward, True, False, self.info


class Killed(Exception):
    pass


def kill_in(number):
    def hook(generation):
        if generation.number == number:
            raise Killed

    return hook


@pytest.fixture(autouse=True)
def no_picture(monkeypatch):
    monkeypatch.setattr(Reporter, "_draw_curve", lambda _: None)


@pytest.fixture
def run(model_folder):
    def train(*more, task=None, method="es", generations=8, hook=kill_in(None)):  # noqa: B008
        if method != "es" and not find_spec("trl"):
            missing("needs TRL: pip install '.[baselines]'")
        model = [f"model.name={model_folder()}", "model.device=cpu", "model.dtype=float32", "~preset"]
        length = f"{'es' if method == 'es' else 'rl'}.generations={generations}"
        short = ["run_dir=run", "sampling.max_tokens=3", "eval.episodes=2", "eval.every=1", length]
        return esopt.train(esopt.configure(*model, *short, *SIZES[method], *more), hook, task=task or Scripted())

    return train


def generations(path):
    return [int(row["generation"]) for row in table(path)]


def in_tensorboard(name, folder="run"):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [(event.step, event.value) for event in EventAccumulator(f"{folder}/tensorboard").Reload().Scalars(name)]


def test_the_page(monkeypatch, model_folder, capsys):
    monkeypatch.setattr("esopt.engines.model_files.locate", lambda *_: (Path(model_folder()), None))
    Path("brief.py").write_text(blocks("watching.md", "python")[0])
    short = ["es.generations=2", "eval.episodes=2", *SIZES["es"]]
    watched, brief = (shlex.split(block)[1:] for block in blocks("watching.md", "sh"))
    assert main([*watched, *short]) == main([*brief, *short, "task.processes=1"]) == 0
    assert [step for step, _ in in_tensorboard("validation/reward", "runs/watched")] == [0, 2]
    assert all("info/words" in table(f"runs/brief/{name}.csv")[0] for name in ("train", "eval"))


@METHODS
def test_patience_reads_validation_alone_and_ends_the_run_properly(run, method, caplog):
    task = Scripted([1, 0, 2, 2, 1, 5, 0, 0, 0])
    with pytest.raises(Killed):
        run("eval.patience=2", task=task, method=method, hook=kill_in(4))
    summary = run("eval.patience=2", task=task, method=method)
    assert generations("run/eval.csv") == generations("run/validation.csv") == [0, 1, 2, 3, 4]
    assert summary.after.generation == 4 and summary.after.drift is not None
    assert "stopped early, because the validation reward has not improved since generation 2" in str(summary)
    assert {row["planned_generations"] for row in esopt.read_sweep(Path())} == {4}
    with caplog.at_level("INFO"):
        assert run("eval.patience=2", task=task, method=method) == summary and "finished already" in caplog.text
    assert esopt.evaluate("run", "best", task=task).generation == 3  # the later of equals
    longer = run("eval.patience=3", task=task, method=method)
    assert longer.after.generation == 8 and longer.early_stop is None


@METHODS
def test_a_time_budget_ends_with_an_evaluation_and_can_be_lifted(run, method):
    summary = run("eval.stop_after_hours=1e-9", "eval.every=0", method=method, generations=2)
    assert generations("run/eval.csv") == [0, 1] and summary.after.drift is not None
    assert "eval.stop_after_hours" in summary.early_stop
    assert run("eval.stop_after_hours=null", method=method, generations=2).after.generation == 2


def test_patience_agrees_with_a_plain_counter():
    generator = random.Random(0)
    for _ in range(300):
        config = EvalConfig(every=generator.randint(1, 3), patience=generator.randint(1, 3))
        rewards, best, waited = {}, -1, 0
        for generation in range(20):
            rewards[generation] = generator.randint(0, 5)  # those off the schedule must not count
            if is_due := generation % config.every == 0:
                best, waited = max(best, rewards[generation]), 0 if rewards[generation] > best else waited + 1
            assert bool(reason_to_stop(config, [1.0] * generation, rewards)) == (is_due and waited >= config.patience)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["eval.patience=2", "eval.every=0"], "Set eval.every"),
        (["log.report_to=mlflow"], "must be none, tensorboard, wandb, trackio"),
        (["log.report_to=[tensorboard,wandb]"], "pip install wandb"),
    ],
)
def test_bad_settings_are_refused_before_the_run_begins(run, monkeypatch, settings, cause):
    monkeypatch.setattr("esopt.training.dashboards.find_spec", lambda name: name != "wandb")
    with pytest.raises(EsoptError, match=cause):
        run(*settings)
    assert not Path("run").exists()


def test_the_curve_is_redrawn_at_each_evaluation(run, monkeypatch):
    monkeypatch.setattr(Reporter, "_draw_curve", DRAW_CURVE)
    seen, path = [], Path("run/learning_curve.png")
    run(
        "eval.every=2",
        "eval.patience=9",
        generations=4,
        hook=lambda _: seen.append(path.exists() and path.read_bytes()),
    )
    assert seen[:2] == [False, False] and seen[2] == seen[3] != path.read_bytes() and seen[2].startswith(b"\x89PNG")


@METHODS
def test_numbers_in_info_become_columns_that_read_back(run, method):
    def info(seed):
        others = {"text": "7", "nan": float("nan"), "huge": 10**400, "list": [1], "success": True, "max_tokens": 2}
        numbers = {"reward/Exact": np.float32(seed % 2), "=a, b\n": np.bool_(True)}
        return others | numbers | ({"odd": 3} if seed % 2 else {})

    summary = run("log.report_to=tensorboard", task=Scripted(info=info), method=method, generations=2)
    assert summary.after.metrics == {"info/_a__b_": 1, "info/odd": 3, "info/reward/exact": 0.5}
    assert [row["info/_a__b_"] for row in esopt.read_rows(Path("run/train.csv"))] == ["1.0", "1.0"]
    assert run(task=Scripted(info=info), method=method, generations=2).after.metrics == summary.after.metrics
    assert in_tensorboard("eval/info/reward/exact") == [(0, 0.5), (1, 0.5), (2, 0.5)]


def test_tensorboard_gets_each_generation_once(run):
    with pytest.raises(Killed):
        run(hook=kill_in(2))
    with pytest.raises(Killed):
        run("log.report_to=tensorboard", hook=kill_in(4))
    run()
    expected = [(int(row["generation"]), pytest.approx(float(row["reward_mean"]))) for row in table("run/train.csv")]
    assert in_tensorboard("train/reward_mean") == expected and len(expected) == 8
    Path("run/dashboards.json").write_text("{")
    run()
    assert in_tensorboard("eval/reward") == [(generation, generation) for generation in range(9)]


def test_a_stored_run_with_log_tensorboard_keeps_its_dashboard_and_its_name():
    path = Path(shutil.copytree(FORMAT_1, "run"), "config.yaml")
    path.write_text(path.read_text().replace("tensorboard: false", "tensorboard: true"))
    assert esopt.configure("run_dir=run").log.dashboards == ["tensorboard"]
    sudoku = ["task=sudoku", "es.noise=shared"]
    assert default_path(esopt.configure(*sudoku, "log.report_to=tensorboard")) == "runs/sudoku-6239bf04"
    free = ["log.report_to=wandb", "log.project=mine", "eval.patience=1", "eval.stop_after_hours=1"]
    assert default_path(esopt.configure(*sudoku, *free)) == default_path(esopt.configure(*sudoku))


@pytest.mark.slow
def test_wandb_and_trackio_continue_one_run(arguments):
    """In a process of its own, because both keep threads and global state."""
    if not (find_spec("wandb") and find_spec("trackio")):
        missing("needs Weights & Biases and Trackio: pip install wandb trackio")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB", "TRACKIO"))}
    environment |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HF_HUB_OFFLINE": "1"}
    environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "TRACKIO_DIR": str(Path("trackio-data").absolute())}
    environment |= {f"WANDB_{kind}_DIR": str(Path("wandb-data").absolute()) for kind in ("CACHE", "CONFIG", "DATA")}
    program = (
        "import sys; from esopt.cli import main\n"
        "sys.exit(main(sys.argv[1:]) or main(['train', 'run_dir=run', 'es.generations=3']))"
    )
    reporting = ["log.report_to=[wandb,trackio]", "log.project=mine"]
    subprocess.run([sys.executable, "-c", program, "train", *arguments, *reporting], env=environment, check=True)
    expected = [(0, None), *((int(row["generation"]), float(row["reward_mean"])) for row in table("run/train.csv"))]
    assert len(expected) == 4

    with closing(sqlite3.connect("trackio-data/mine.db")) as database:
        rows = database.execute("SELECT run_id, step, metrics FROM metrics ORDER BY id").fetchall()
    assert [(step, json.loads(metrics).get("train/reward_mean")) for _, step, metrics in rows] == expected
    assert len({run_id for run_id, *_ in rows}) == 1

    records = [record for path in sorted(Path("run/wandb").glob("offline-*/*.wandb")) for record in wandb_records(path)]
    logged = [
        (
            record.history.step.num,
            {"/".join(item.nested_key) or item.key: item.value_json for item in record.history.item},
        )
        for record in records
        if record.HasField("history")
    ]
    assert [(step, json.loads(row.get("train/reward_mean", "null"))) for step, row in logged] == expected
    runs = [(record.run.project, record.run.run_id) for record in records if record.HasField("run")]
    assert set(runs) == {("mine", json.loads(Path("run/dashboards.json").read_text())["id"])}


def wandb_records(path):
    """LevelDB's log format, after a header of 7 bytes. A file within one block of 32 KiB has no split records."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, start = path.read_bytes(), 7
    assert len(content) < 2**15
    while start < len(content):
        end = start + 7 + int.from_bytes(content[start + 4 : start + 6], "little")
        yield Record.FromString(content[start + 7 : end])
        start = end


class WithTools(esopt.Task):
    """Its prompts differ inside a character of two bytes."""

    def factory(self, problem):
        return Accents


class Accents:
    def reset(self, seed):
        tool = {"type": "function", "function": {"name": "look_up", "description": "Finds a word. " * 200}}
        return [{"role": "user", "content": "café"}], {"tools": [tool], "level": 2}

    def step(self, reply):
        self.done = hasattr(self, "done")
        return [{"role": "user", "content": "cafè"}], 0, self.done, False, {}


def test_episode_logs_show_the_prompt_as_the_model_saw_it(run, model_folder):
    engines, prompts = [], []

    def hook(generation):
        engines.append(generation.engine)
        prompts.extend(turn.prompt for turn in generation.episodes[0][0].turns)

    shutil.copytree(model_folder(), "roomy")
    config = json.loads(Path("roomy/config.json").read_text())
    Path("roomy/config.json").write_text(json.dumps(config | {"max_position_embeddings": 4096}))
    settings = ["model.name=roomy", "eval.episodes=1"]
    run(*settings, task=WithTools(esopt.CluesConfig()), generations=1, hook=hook)
    episode = yaml.safe_load(Path("run/episodes/train-0001.yaml").read_bytes())[0]
    (first, second), decode = episode["turns"], engines[0].chat.tokenizer.decode
    assert first["prompt"] == decode(list(prompts[0])) and "<|im_start|>user\ncafé" in first["prompt"]
    assert '"name": "look_up"' in first["prompt"] and second["prompt"].startswith("è")
    assert decode(list(prompts[0][: second["prompt_repeats_tokens"]])) + second["prompt"] == decode(list(prompts[1]))
    assert episode["info"] == {"level": 2}
