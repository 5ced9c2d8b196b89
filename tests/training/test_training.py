"""Whole runs: learning, resuming, replaying and exporting."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file

import esopt
from esopt import EsoptError, Member
from esopt.es.update import NoiseTable
from esopt.runs.directory import RunDirectory
from tests.support import ENVS, FORMAT_1, tiny
from tests.support.reference import noise_of
from tests.support.runs import exported, same, table, wait_for

KINDS = pytest.mark.parametrize("noise", ["shared", "independent", "low_rank"])


@KINDS
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_learns(train, noise, device):
    summary = train(
        f"model.device={device}",
        f"es.noise={noise}",
        "es.population=24",
        "es.generations=30",
        "es.batch=2",
        "es.alpha=0.1",
        "es.sigma_end=0.05",
        "eval.episodes=64",
        "task.args.turns=1",
    )
    assert summary.after.reward > summary.before.reward + 0.2


def test_the_run_directory(train):
    summary = train("es.generations=3", "eval.every=2", "log.report_to=tensorboard")
    rows = table("run/train.csv")
    assert [(row["generation"], row["episodes"], row["turns"]) for row in rows] == [(n, "12", "24") for n in "123"]
    for column in ("prompt_tokens", "generated_tokens", "flops", "seconds", "peak_memory_bytes"):
        assert all(float(row[column]) > 0 for row in rows)
    assert [row["generation"] for row in table("run/eval.csv")] == ["0", "2", "3"]
    assert float(table("run/eval.csv")[-1]["reward"]) == summary.after.reward == esopt.evaluate("run").reward
    assert esopt.evaluate("run", 0) == summary.before
    assert Path("run/learning_curve.png").read_bytes().startswith(b"\x89PNG")
    rewards = [episode["reward"] for episode in yaml.safe_load(Path("run/episodes/train-0001.yaml").read_bytes())]
    assert len(rewards) == 4 and rewards == sorted(rewards, reverse=True)

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logged = EventAccumulator("run/tensorboard").Reload().Scalars("train/reward_mean")
    assert [event.value for event in logged] == pytest.approx([float(row["reward_mean"]) for row in rows])


def test_all_episodes_are_kept_on_request(train):
    train("log.episodes=-1")
    assert len(yaml.safe_load(Path("run/episodes/train-0002.yaml").read_bytes())) == 12


@KINDS
def test_the_export_is_the_base_plus_the_papers_update_with_the_runs_alpha(train, history, model_folder, noise):
    train(f"es.noise={noise}", "es.alpha=0.0123")
    expected = load_file(Path(model_folder(), "model.safetensors"))
    for line in history():
        rewards = torch.tensor(line["rewards"], dtype=torch.float64)
        for seed, z in zip(line["seeds"], (rewards - rewards.mean()) / rewards.std(correction=0), strict=True):
            member = Member(
                seed, line["sigma"], line["table"] and NoiseTable(**line["table"]), rank=int(noise == "low_rank")
            )
            for name, tensor in expected.items():
                tensor += 0.0123 / 4 * z * noise_of(member, name, tensor.shape)
    torch.testing.assert_close(exported("run", "out"), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [("llama", "bfloat16"), *((name, "float32") for name in (*tiny.BATCHED, "gpt2", "mixtral"))],
)
def test_an_export_gives_plain_transformers_the_same_greedy_replies(train, model_folder, architecture, dtype):
    engines = []
    base = model_folder(architecture)
    train(f"model.name={base}", f"model.dtype={dtype}", hook=lambda generation: engines.append(generation.engine))
    out = esopt.export("run", "a folder/modèle")
    model = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert same(model.state_dict(), engines[0].model.state_dict())
    assert not same(
        model.state_dict(), transformers.AutoModelForCausalLM.from_pretrained(base, dtype=dtype).state_dict()
    )
    if dtype == "float32":
        prompt = [{"role": "user", "content": "Problem 5."}]
        [reply] = esopt.complete(
            engines[0], [None], [prompt], esopt.SamplingConfig(max_tokens=8, temperature=0, thinking=True)
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(out)
        inputs = tokenizer.apply_chat_template(
            prompt, add_generation_prompt=True, enable_thinking=True, return_tensors="pt"
        )
        tokens = model.generate(inputs["input_ids"], max_new_tokens=8, do_sample=False)
        assert tokens[0, inputs["input_ids"].shape[1] :].tolist() == reply.tokens
    before, after = (load_file(Path(folder, "model.safetensors")) for folder in (base, out))
    assert before.keys() == after.keys()
    assert all(torch.equal(before[name], after[name]) for name in before if "visual" in name)
    assert len({transformers.AutoConfig.from_pretrained(folder).architectures[0] for folder in (base, out)}) == 1


def test_export_never_overwrites(train):
    train()
    with pytest.raises(EsoptError, match="exists already"):
        esopt.export("run", "run")


def test_a_killed_run_resumes_to_the_same_history_and_weights(train, arguments, history):
    settings = [
        f"task.env={ENVS}:Stalling",
        "es.generations=4",
        "model.dtype=bfloat16",
        "eval.every=3",
    ]
    train(*settings, "run_dir=unbroken")
    Path("stall").touch()
    with subprocess.Popen([sys.executable, "-m", "esopt", "train", *arguments, *settings]) as process:
        try:
            wait_for(lambda: list(Path().glob("stalled-*")))
            with pytest.raises(EsoptError, match="in use by another"):
                train(*settings, "task.timeout=0.5")
        finally:
            process.send_signal(signal.SIGKILL)
    workers = [int(file.name.split("-")[1]) for file in Path().glob("stalled-*")]
    wait_for(lambda: all(not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie" for pid in workers))
    assert Path("closed").exists() and len(history()) == 2
    Path("stall").unlink()
    with Path("run/history.jsonl").open("a") as file:
        file.write('{"format": 1, "generation": 3, "see')  # as if the kill had come in mid-write
    esopt.train(esopt.configure("run_dir=run"))
    assert history() == history("unbroken")
    assert table("run/eval.csv") == table("unbroken/eval.csv")
    assert same(exported("run", "a"), exported("unbroken", "b"))


@KINDS
@pytest.mark.gpu
def test_a_run_on_a_gpu_resumes_to_the_bit_and_replays_on_a_cpu(train, history, model_folder, noise):
    settings = [f"model.name={model_folder('qwen3_5')}", "model.dtype=bfloat16", f"es.noise={noise}"]
    settings += ["es.sigma_end=0.05", "sampling.max_tokens=24"]
    train(*settings, "model.device=cuda", "es.generations=4", "run_dir=unbroken")
    train(*settings, "model.device=cuda", "es.generations=2")
    train(*settings, "model.device=cuda", "es.generations=4")
    assert [line["rewards"] for line in history()] == [line["rewards"] for line in history("unbroken")]
    on_gpu = exported("run", "a")
    train(*settings, "model.device=cpu", "es.generations=4")
    assert same(on_gpu, exported("run", "b")) and not same(on_gpu, exported("run", "c", 0))


def test_lost_files_are_repaired_from_the_history(train):
    train("eval.every=1")
    before = {name: Path("run", name).read_text() for name in ("train.csv", "eval.csv", "history.jsonl")}
    Path("run/train.csv").unlink()
    Path("run/eval.csv").write_text(before["eval.csv"][:-20])
    train("eval.every=1")
    assert before == {name: Path("run", name).read_text() for name in before}


def test_a_finished_run_extends_at_its_last_sigma(train, history):
    train("es.sigma_end=0.02")
    first = history()
    train("es.generations=4", "batch.rows=5", "task.processes=2")
    assert history()[:2] == first
    assert [line["sigma"] for line in history()] == [0.05, 0.02, 0.02, 0.02]


def test_scores_from_other_evaluation_settings_are_set_aside(train):
    train()
    train("eval.episodes=6")
    assert [row["episodes"] for row in table("run/eval.csv")] == ["6", "6"]
    assert [row["episodes"] for row in table(*Path("run").glob("eval-*.csv"))] == ["4", "4"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("es.sigma=0.2", "es.sigma was 0.05 and is now 0.2"),
        ("seed=1", "seed was 0"),
        ("skill=Remember:", "skill was ''"),
        (f"task.env={ENVS}:Jittery", "task.env was '<file>:Letters'"),
        ("task.args.turns=3", "task.args.turns was None"),
        ("sampling.temperature=1", "sampling.temperature"),
        ("es.generations=1", "2 generations already"),
    ],
)
def test_other_training_settings_are_refused(train, change, cause):
    train()
    before = {file: file.read_bytes() for file in Path("run").glob("*.*")}
    with pytest.raises(EsoptError, match=cause):
        train(change)
    assert before == {file: file.read_bytes() for file in Path("run").glob("*.*")}


def test_other_code_is_refused_but_other_comments_are_not(train):
    shutil.copy(ENVS, "helpers.py")
    Path("mine.py").write_text("from helpers import Letters\n")
    train("task.env=mine:Letters")
    Path("mine.py").write_text("# A remark.\nfrom helpers import Letters\n")
    train("task.env=mine:Letters", "es.generations=3")
    Path("helpers.py").write_text(Path("helpers.py").read_text().replace("/ 6", "/ 60"))
    with pytest.raises(EsoptError, match="code has changed"):
        train("task.env=mine:Letters", "es.generations=4")


def test_other_data_is_refused(arguments):
    Path("grade.py").write_text("def length(reply, row):\n    return len(reply)\n")
    Path("train.jsonl").write_text('{"prompt": "a", "answer": 1}\n')
    Path("eval.jsonl").write_text('{"prompt": "b"}\n')
    task = ["task=prompts", "task.train=train.jsonl", "task.eval=eval.jsonl", "task.reward=grade:length"]
    config = esopt.configure(*(a for a in arguments if not a.startswith("task.env")), *task)
    assert esopt.train(config).after.success is None
    Path("train.jsonl").write_text('{"prompt": "a", "answer": 2}\n')
    with pytest.raises(EsoptError, match="training data has changed"):
        esopt.train(config)


def test_another_base_model_is_refused_but_a_moved_one_is_not(train, model_folder):
    summary = train()
    shutil.copytree(model_folder(), "moved")
    assert esopt.evaluate(esopt.configure("run_dir=run", "model.name=moved")) == summary.after
    with pytest.raises(EsoptError, match="not the base model of this run"):
        train(f"model.name={model_folder('qwen2')}")


def test_a_folder_with_other_files_is_left_alone(train):
    Path("run").mkdir()
    Path("run/train.csv").write_text("mine")
    with pytest.raises(EsoptError, match="holds other files"):
        train()
    assert os.listdir("run") == ["train.csv"]  # noqa: PTH208


def test_best_is_chosen_on_validation_problems(train):
    train("es.generations=5", "eval.every=1")
    best = esopt.evaluate("run", "best")
    scores = [esopt.evaluate(esopt.configure("run_dir=run", "eval.split=validation"), n).reward for n in range(6)]
    assert [float(row["reward"]) for row in table("run/validation.csv")] == scores
    assert scores != [float(row["reward"]) for row in table("run/eval.csv")]
    assert scores[best.generation] == max(scores)


def test_a_hook_changes_the_skill_for_later_generations_and_for_replay(train, history):
    skills = []

    def hook(generation):
        skills.append(generation.engine.chat.decode(list(generation.episodes[0][0].turns[0].prompt)))
        return "Use letters." if generation.number == 1 else None

    summary = train(hook=hook)
    assert ["Use letters." in prompt for prompt in skills] == [False, True]
    assert [line["skill"] for line in history()] == ["Use letters.", None]
    assert esopt.evaluate("run") == summary.after
    assert (esopt.export("run", "out") / "skill.md").read_text() == "Use letters."


@pytest.mark.parametrize("how", ["nan", "none", "raise"])
def test_failures_are_counted_and_shown_once_and_weights_stay_finite(train, history, caplog, how):
    kept = []
    train(
        f"task.args.how='{how}'",
        "task.args.every=4",
        "es.batch=8",
        "es.population=2",
        env="Faulty",
        hook=lambda g: kept.append(g.episodes),
    )
    rows = table("run/train.csv")
    failed = sum(int(row["failed_exception" if how == "raise" else "failed_machinery"]) for row in rows)
    assert failed == sum(int(row["failed_episodes"]) for row in rows) > 0
    assert caplog.text.count({"nan": "was nan", "none": "was None", "raise": "ValueError: cannot parse"}[how]) == 1
    for row, episodes in zip(rows, kept, strict=True):
        assert [len(played) for played in episodes] == [8 - int(row["dropped_problems"])] * 2
        assert int(row["dropped_problems"]) == int(row["failed_machinery"]) / 2
    score = table("run/eval.csv")[0]
    assert (score["episodes"], score["dropped_episodes"]) == (("4", "0") if how == "raise" else ("3", "1"))
    assert all(tensor.isfinite().all() for tensor in exported("run", "out").values())


def test_persistent_failures_stop_the_run_with_their_cause(train, history):
    with pytest.raises(EsoptError, match=r"(?s)3 generations in a row.*HTTP 503"):
        train("es.generations=9", "es.population=2", "es.batch=1", env="Outage", hook=lambda _: Path("outage").touch())
    assert [line["rewards"] is None for line in history()] == [False, True, True]


def test_a_run_directory_of_format_1_still_opens(model_folder):
    """The stored run must replay to the same bits in every release."""
    shutil.copytree(FORMAT_1, "run")
    config = esopt.configure("run_dir=run", f"model.name={model_folder()}", "model.device=cpu")
    assert (
        esopt.load_engine(esopt.ModelConfig(str(esopt.export(config, "out")), dtype="bfloat16")).fingerprint()[:16]
        == "f927560a596e3edc"
    )
    assert (len(RunDirectory("run").history), config.es.alpha) == (2, 0.03)
    RunDirectory("run").check_settings(config)  # it may be resumed


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda lines: [lines[0][:40] + "\n", lines[1]], "line 1 is damaged"),
        (lambda lines: lines[1:], "expected generation 1"),
        (lambda lines: [json.dumps(json.loads(lines[0]) | {"format": 99}) + "\n"], "Upgrade esopt"),
    ],
)
def test_a_damaged_or_newer_history_is_refused(damage, cause):
    shutil.copytree(FORMAT_1, "run")
    path = Path("run/history.jsonl")
    path.write_text("".join(damage(path.read_text().splitlines(keepends=True))))
    with pytest.raises(EsoptError, match=cause):
        RunDirectory("run")
