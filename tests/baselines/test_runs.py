"""Whole runs of GRPO and PPO: learning, resuming, what is kept, and several processes."""

import json
import os
import pickle
import shutil
import socket
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from esopt_baselines.batches import rows_of
from esopt_baselines.distributed.team import Team
from esopt_baselines.ppo import PPO
from safetensors.torch import load_file, save_file

import esopt
from esopt import EsoptError
from esopt.cli import main
from esopt.runs.directory import RunDirectory
from tests.support.documents import blocks
from tests.support.rl import METHODS
from tests.support.runs import exported, same, table

SHORT = ["method=grpo", "rl.generations=2", "rl.group=4", "rl.batch=3", "rl.learning_rate=1e-3"]


@pytest.fixture(autouse=True)
def no_picture(request, monkeypatch):
    """Drawing it takes as long as one of these runs."""
    if "learns" not in request.node.name:
        monkeypatch.setattr("esopt.training.reporting.Reporter._draw_curve", lambda *_: None)


@pytest.fixture
def arguments(arguments):
    return [*(argument for argument in arguments if not argument.startswith("es.")), *SHORT]


def stored(folder):
    return sorted(int(path.stem) for path in Path("run", folder).iterdir())


@METHODS
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_it_learns(train, method, device):
    settings = ["rl.generations=15", "rl.group=8", "rl.learning_rate=1e-2", "eval.episodes=64", "log.episodes=0"]
    summary = train(f"method={method}", f"model.device={device}", *settings)
    assert summary.after.reward > summary.before.reward + 0.4 and Path("run/learning_curve.png").exists()


@METHODS
def test_the_columns_are_those_of_es_and_a_few_more(train, method):
    train("method=es", "run_dir=es", "es.generations=1", "es.population=2", "es.batch=1")
    train(f"method={method}", "log.report_to=tensorboard")
    [es_row], [row, _] = table("es/train.csv"), table("run/train.csv")
    assert list(row)[: len(es_row)] == list(es_row)
    assert table("run/eval.csv")[0] == table("es/eval.csv")[0]  # the same test of the same base model
    assert (row["episodes"], row["turns"], row["sigma"], row["kl"]) == ("12", "24", "", "0.0")
    per_token = [int(r["flops"]) / (int(r["prompt_tokens"]) + int(r["generated_tokens"])) for r in (row, es_row)]
    assert per_token[0] / per_token[1] == {"grpo": 8, "ppo": 14}[method] / 2


def test_training_and_evaluation_each_have_their_sampling(train):
    def replies(*settings):
        seen = []
        train(*settings, "rl.generations=1", hook=lambda generation: seen.extend(generation.episodes))
        return {tuple(row[0].turns[0].tokens) for row in seen}

    assert len(replies("run_dir=a", "sampling.temperature=0")) == 4
    assert len(replies("run_dir=b", "sampling.temperature=0", "rl.top_k=1")) == 1
    assert table("a/eval.csv")[0] == table("b/eval.csv")[0]


def test_a_template_that_rewrites_earlier_turns_is_trained_on_what_was_sampled(train, model_folder, monkeypatch):
    played, trained = [], []
    monkeypatch.setattr("esopt_baselines.grpo.rows_of", lambda *given: trained.extend(rows_of(*given)) or trained)
    train(f"model.name={model_folder('qwen3_5')}", "rl.generations=1", hook=lambda g: played.extend(g.episodes))
    turns = [turn for row in played for episode in row for turn in episode.turns]
    assert [row.tokens for row in trained] == [[*turn.prompt, *turn.tokens] for turn in turns]
    decode = transformers.AutoTokenizer.from_pretrained(model_folder("qwen3_5")).decode
    assert [decode(row.tokens).count("<think></think>") for row in trained] == [1] * 24


@pytest.mark.parametrize("task", ["clues", "sudoku", "prompts"])
def test_every_task_trains(model_folder, task):
    Path("grade.py").write_text("def length(reply, row):\n    return len(reply)\n")
    Path("rows.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b"}\n')
    own = {
        "sudoku": ["task.size=4", "task.horizon=1"],
        "prompts": ["task.train=rows.jsonl", "task.eval=rows.jsonl", "task.reward=grade:length", "task.processes=1"],
    }
    common = [*SHORT, "method=ppo", "rl.generations=1", "rl.group=1", "sampling.max_tokens=3", "eval.episodes=2"]
    esopt.train(
        esopt.configure("run_dir=run", f"model.name={model_folder()}", f"task={task}", *common, *own.get(task, []))
    )
    assert [(row["episodes"], row["optimizer_steps"]) for row in table("run/train.csv")] == [("3", "1")]


@pytest.mark.parametrize(("architecture", "dtype"), [("qwen3_5", "bfloat16"), ("gpt2", "float32")])
def test_the_export_is_the_trained_model(train, model_folder, architecture, dtype):
    models, base = [], model_folder(architecture)

    def hook(generation):
        models.append(generation.engine.model)
        return "Use letters."

    summary = train(f"model.name={base}", f"model.dtype={dtype}", hook=hook)
    assert esopt.evaluate("run") == summary.after
    out = esopt.export("run", "out")
    weights = transformers.AutoModelForCausalLM.from_pretrained(out).state_dict()
    assert same(weights, models[0].state_dict()) and (out / "skill.md").read_text() == "Use letters."
    assert not same(weights, transformers.AutoModelForCausalLM.from_pretrained(base, dtype=dtype).state_dict())


def test_a_model_in_memory_is_trained_in_place_and_no_cache_outlives_a_rollout(arguments, load, monkeypatch):
    engine, built, alive = load(), [], []

    def build(*arguments):
        built.append(weakref.ref(made := esopt.TransformersEngine(*arguments)))
        return made

    monkeypatch.setattr("esopt_baselines.engine.TransformersEngine", build)
    esopt.train(esopt.configure(*arguments), lambda _: alive.extend(ref for ref in built if ref()), engine)
    assert len(built) == 4 and not alive
    assert engine.fingerprint() == json.loads(Path("run/history.jsonl").read_text().splitlines()[-1])["fingerprint"]


class Killed(BaseException):
    pass


@pytest.mark.parametrize(("method", "dtype"), [("grpo", "float32"), ("ppo", "bfloat16")])
@pytest.mark.slow
def test_a_run_stopped_at_each_point_of_saving_equals_an_unbroken_one(train, history, monkeypatch, method, dtype):
    settings = [f"method={method}", f"model.dtype={dtype}", "rl.generations=5", "rl.minibatch=10", "eval.every=2"]
    train(*settings, "run_dir=unbroken")
    train(*settings, "rl.generations=1")

    def stop_at(target, generations, leave=lambda *_: None):
        def die(*arguments):
            leave(*arguments)
            raise Killed

        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(target, die)
            train(*settings)
        assert len(history()) == generations

    stop_at("esopt_baselines.optimizer.save_tensors", 1, lambda _, path: path.with_name("policy-7.safetensors").touch())
    stop_at("esopt_baselines.gradient.save_tensors", 1, lambda _, path: path.write_bytes(b"half a file"))
    stop_at("esopt.runs.history.History.append", 1)
    stop_at("esopt.training.reporting.Reporter.generation", 2)
    with monkeypatch.context() as patch:
        patch.setattr("esopt_baselines.gradient.GradientTrainer._prune", lambda _: None)
        stop_at("esopt.training.reporting.Reporter.generation", 3)
    train(*settings)

    resumed, unbroken = history(), history("unbroken")
    for lines in (resumed, unbroken):
        del lines[0]["origin"]["decay_generations"]
    assert resumed == unbroken
    assert [row for row in table("run/eval.csv") if row["generation"] != "1"] == table("unbroken/eval.csv")
    assert same(exported("run", "a"), exported("unbroken", "b"))
    assert (stored("weights"), stored("state")) == ([1, 2, 4, 5], [5])


def test_the_base_the_last_and_the_evaluated_generations_are_kept(train):
    train("rl.generations=5", "eval.every=2")
    assert (stored("weights"), stored("state")) == ([2, 4, 5], [5])
    for row in table("run/eval.csv"):
        assert esopt.evaluate("run", row["generation"]).reward == float(row["reward"])
    with pytest.raises(EsoptError, match="kept the weights of generations 0, 2, 4, 5, not of 3"):
        esopt.export("run", "out", 3)
    best = esopt.evaluate("run", "best").generation
    scores = {int(row["generation"]): float(row["reward"]) for row in table("run/validation.csv")}
    assert list(scores) == [0, 2, 4, 5] and scores[best] == max(scores.values())

    train("rl.generations=7", "eval.every=1", "eval.episodes=2", "rl.keep=last")
    assert stored("weights") == [2, 4, 7]
    assert [int(row["generation"]) for row in table("run/eval.csv")] == [0, 2, 4, 5, 6, 7]


def test_best_is_among_the_generations_that_were_kept(train):
    train("eval.every=1", "eval.split=validation", "rl.keep=last")
    rows = [row | {"reward": reward} for row, reward in zip(table("run/validation.csv"), (2, 3, 1), strict=True)]
    RunDirectory("run").write_table("validation.csv", rows)
    assert esopt.evaluate("run", "best").generation == 0


def test_damaged_or_newer_files_are_refused(train):
    train("eval.every=1")
    last = Path("run/weights/0002.safetensors")
    content = last.read_bytes()
    for damage, cause in [
        (lambda: shutil.copy("run/weights/0001.safetensors", last), "does not hold the weights of generation 2"),
        (lambda: save_file(load_file("run/weights/0001.safetensors"), last, {"esopt_format": "99"}), "Upgrade esopt"),
        (lambda: last.write_bytes(content[:-9]), "is damaged"),
        (last.unlink, "there is no run/weights/0002"),
    ]:
        damage()
        with pytest.raises(EsoptError, match=cause):
            esopt.export("run", "out")
    last.write_bytes(content)
    shutil.rmtree("run/state")
    with pytest.raises(EsoptError, match="Cannot load the policy's state"):
        train("rl.generations=3")
    assert train("eval.episodes=3").after.episodes == 3  # scoring a finished run anew needs no state


def test_other_training_settings_are_refused(train):
    train()
    assert "es" not in yaml.safe_load(Path("run/config.yaml").read_text())
    for change, cause in [
        ("method=es", "method was 'grpo' and is now 'es'. For"),
        ("rl.learning_rate=0.1", "rl.learning_rate was"),
        ("rl.generations=1", "more than rl.generations=1"),
    ]:
        with pytest.raises(EsoptError, match=cause):
            train(change)


@pytest.mark.parametrize(("method", "how"), [("grpo", "nan"), ("ppo", "none"), ("ppo", "raise")])
def test_failures_are_counted_and_weights_stay_finite(train, method, how):
    train(f"method={method}", f"task.args.how='{how}'", "task.args.every=4", "rl.batch=4", "rl.group=2", env="Faulty")
    for row in table("run/train.csv"):
        assert (row["failed_episodes"], row["dropped_problems"]) == ("2", "0" if how == "raise" else "1")
        assert float(row["gradient_norm"]) > 0
    assert all(tensor.isfinite().all() for tensor in exported("run", "out").values())


def test_an_overflowing_observation_ends_only_its_episode(train):
    train("rl.batch=2", env="Overflowing")
    assert [(row["failed_context"], row["turns"]) for row in table("run/train.csv")] == [("4", "12")] * 2


def test_a_run_shows_its_speed_and_says_when_there_is_nothing_to_learn_from(arguments, capsys):
    assert main(["train", *arguments, "rl.top_k=1", "es.sigma=0.1"]) == 0
    shown = capsys.readouterr().err
    assert "left, reward" in shown and "tokens/s" in shown
    assert "nothing to learn from" in shown and "trains with rl.*, so es.sigma will not affect" in shown


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ("rl.group=1", "rl.group must be at least 2"),
        ("rl.temperature=0", "rl.temperature must be a finite number above 0"),
        ("method=dpo", "method must be one of es, evolving_rl, grpo, ppo"),
        ("memory", "GB besides the model"),
        ("disk", "GB more on disk"),
        ("no TRL", "needs the module trl"),
    ],
)
def test_a_run_that_cannot_work_says_why_and_leaves_nothing(arguments, capsys, monkeypatch, mistake, cause):
    if mistake == "memory":
        monkeypatch.setattr("esopt.engines.checkpoint.host_memory", lambda: (10**9, 200_000))
    elif mistake == "disk":
        monkeypatch.setattr("shutil.disk_usage", lambda _, usage=shutil.disk_usage("."): usage._replace(free=500_000))  # noqa: B008
    elif mistake == "no TRL":
        for name in ("trainer", "grpo", "loss"):
            monkeypatch.delitem(sys.modules, f"esopt_baselines.{name}", raising=False)
        monkeypatch.setitem(sys.modules, "trl", None)
    assert main(["train", *arguments, *([mistake] if "=" in mistake else [])]) == 1
    assert cause in capsys.readouterr().err and not Path("run").exists()


@pytest.mark.slow
def test_two_processes_make_the_update_of_one_and_either_resumes_the_other(arguments, train, load):
    Path("keep.py").write_text(
        "import pathlib, pickle\n"
        "def episodes(generation):\n"
        "    pathlib.Path(f'{generation.number}.pickle').write_bytes(pickle.dumps(generation.episodes))\n"
    )
    settings = ["method=ppo", "hook=keep.py:episodes", "rl.minibatch=10", "rl.micro_batch_tokens=150"]
    settings += ["rl.learning_rate=1e-4", "ppo.critic_learning_rate=1e-3"]
    train(*settings, "rl.generations=1")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    # On a CPU too it is --multi_gpu that starts several processes. Mixed precision must have no effect.
    launcher = "--multi_gpu --num_processes 2 --mixed_precision bf16"
    launcher += f" --main_process_ip 127.0.0.1 --main_process_port {port}"
    launch = f"-m accelerate.commands.launch {launcher} -m esopt train run_dir=run rl.generations=3"
    command = [sys.executable, *launch.split()]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=240)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Trained 3 generations") == 1
    assert len(list(Path("run/state/0003").iterdir())) == 4  # policy and critic, from each process
    train(*settings, "rl.generations=4")

    config, engine = esopt.configure("run_dir=run"), load()
    alone = PPO(engine.model, engine.chat.tokenizer, config, Team(config))
    for number, row in enumerate(table("run/train.csv"), 1):
        episodes = pickle.loads(Path(f"{number}.pickle").read_bytes())
        problems = esopt.make_task(config.task).training_problems(0, number - 1, 3)
        assert [[episode.problem for episode in sample] for sample in episodes] == [problems] * 4
        columns = alone.update(episodes, esopt.derive_seed(0, "minibatches", number))
        for name in ("gradient_norm", "value_loss", "entropy", "kl"):
            assert float(row[name]) == pytest.approx(columns[name], rel=1e-4, abs=1e-7)
    weights = dict(engine.model.named_parameters())
    torch.testing.assert_close(load_file("run/weights/0004.safetensors"), weights, atol=1e-5, rtol=0)


def test_the_documented_method_trains_resumes_and_exports(train, history):
    Path("configs/method").mkdir(parents=True)
    Path("configs/method/rloo.yaml").write_text(blocks("baselines.md", "yaml")[0])
    Path("rloo.py").write_text(blocks("baselines.md", "python")[0])
    train("run_dir=grpo")
    train("method=rloo", "rloo.scale=2", "rl.generations=1")
    summary = esopt.train(esopt.configure("run_dir=run", "rl.generations=2"))
    assert yaml.safe_load(Path("run/config.yaml").read_text())["rloo"] == {"scale": 2}
    assert history()[0]["rewards"] == history("grpo")[0]["rewards"] and esopt.evaluate("run") == summary.after
    assert not same(exported("run", "a"), exported("grpo", "b"))
