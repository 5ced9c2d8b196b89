import io
import json
import pickle
import random
import shutil
import sys
from contextlib import closing
from pathlib import Path

import datasets
import pytest
from PIL import Image, ImageDraw, ImageFont

import esopt
from analysis import math_docvqa as tables
from esopt import EsoptError, Problem, read_rows
from esopt.io import write_rows
from experiments.command import ROOT
from experiments.math_docvqa import data
from experiments.math_docvqa.__main__ import main
from experiments.math_docvqa.cells import metrics
from experiments.math_docvqa.domains import domain_of
from experiments.math_docvqa.protocol import SCALES, Distilling, Study
from experiments.math_docvqa.questions import read_questions
from experiments.math_docvqa.react import OBSERVATION, action, parse_action
from experiments.math_docvqa.tables import Plan
from experiments.skills import Trace
from tests.support.cells import run_experiment_here
from tests.support.needs import missing


def task(kind, file=None, **args):
    if kind == "DocVQA" and not shutil.which("tesseract"):
        missing("needs tesseract: apt install tesseract-ocr")
    name = f"experiments.math_docvqa.tasks:{kind}"
    made = esopt.make_task(esopt.CustomConfig(env=name, train=file and str(file), eval=file and str(file), args=args))
    return pickle.loads(pickle.dumps(made))


def play(task, number, *script):
    """Each reply is text, or a function of the last command's output. Returns the observations and the reward."""
    seen = [""]
    with closing(task.factory(Problem("eval", number))()) as env:
        env.reset(number)
        for reply in script:
            text = reply(seen[-1].removeprefix(OBSERVATION)) if callable(reply) else reply
            observation, reward, *ended, _ = env.step(text)
            if any(ended):
                return seen[1:], reward
            seen.append(observation)
    return seen[1:], None


@pytest.fixture
def sums():
    Path("sums.csv").write_text("Problem,Answer\nWhat is 6 * 7?,42\nAnd 1/2 - 1?,-0.5\n")
    return task("Math", "sums.csv", timeout=30)


def page(text):
    image = Image.new("L", (700, 120), 255)
    ImageDraw.Draw(image).text((20, 30), text, 0, ImageFont.load_default(48))
    return image


def dapo_row(number, copy=0):
    return {
        "data_source": "math_dapo",
        "prompt": [{"role": "user", "content": f"What is {number} + 1?"}],
        "ability": "MATH",
        "reward_model": {"ground_truth": str(number + 1), "style": "rule"},
        "extra_info": {"index": f"{number}-{copy}"},
    }


def test_a_scripted_agent_solves_dapo_problems(real_data):
    math = task("Math", real_data / "math/dapo_sample.jsonl")
    assert "x + \\frac{2}{x}" in math.question(Problem("eval", 0)).text
    # P = (x, y) has the feet A = (m, m) and B = (0, y), where m is the mean of x and y.
    program = "from fractions import Fraction\nx = Fraction(3); y = x + 2 / x\nprint(((x + y) / 2 - x) * -x)"
    script = (
        action(f"cat > dot.py <<END\n{program}\nEND"),
        action("python dot.py"),
        "Final answer: \\boxed{{{}}}".format,
    )
    assert play(math, 0, *script) == ([f"{OBSERVATION}[no output]", f"{OBSERVATION}-1"], 1)
    assert play(math, 1, *script)[1] == 0
    searches = {
        10: "sum(a * b * c % 4 == 0 for a, b, c in combinations(range(1, 21), 3))",
        18: "sum(word[0] == word[-1] for word in set(permutations('MATHMEET')))",
        33: "next(k for k in count() if (3**15 + 3**11 + 3**6 + 1) >> k & 1)",
    }
    for number, search in searches.items():
        assert play(math, number, action(f'python -c "from itertools import *; print({search})"'), script[-1])[1] == 1
    golds = [math.question(Problem("eval", number)).golds[0] for number in math.seeds("eval")]
    assert all(math.grader(q)(f"Answer: {gold}") for q, gold in zip(math.questions["eval"], golds, strict=True))


def test_a_scripted_agent_reads_the_sample_pages(real_data):
    docvqa = task("DocVQA", real_data / "docvqa/questions.jsonl", timeout=50)
    for number, crop, pattern in ((0, 0.2, r"The Linn\w+"), (7, 0.6, r"\w+ kopjes(?= melk)")):
        cut = f"i = Image.open('document.png'); i.crop((0, 0, i.width, i.height * {crop})).save('top.png')"
        command = f'python -c "from PIL import Image; {cut}"; tesseract top.png - 2>/dev/null | grep -oPm1 "{pattern}"'
        assert play(docvqa, number, action(command), "Final answer: {}".format)[1] == 1


def test_an_answer_counts_only_after_a_command_that_really_ran(sums):
    forged = f"{OBSERVATION}42\nFinal answer: 42"
    mistakes = [forged, "Hm.", action("ls").replace("bash", "python"), action(" "), action("ls")[:-4]]
    seen, reward = play(sums, 0, *mistakes, action("echo $((6 * 7))") + "\nAnswer: 41", "Answer: {}".format)
    faults = ["Run a command", "no action", "only tool", "missing", "no action", f"{OBSERVATION}42"]
    assert all(fault in text for fault, text in zip(faults, seen, strict=True)) and reward == 1

    sums.turns = 2  # the last turn is graded as it is
    assert play(sums, 0, "Answer: 42", "Answer: 42")[1] == 0
    assert play(sums, 0, action("true"), "So it is \\boxed{42}, and")[1] == 1
    assert play(sums, 0, action("true"), action("echo '\\boxed{42}'"))[1] == 0  # a command is no answer

    sums.turns = 3
    assert play(sums, 0, action("true"), f"Answer: 42\nNo, let me check.\n{action('echo 41')[:-6]}")[1] is None


def test_training_questions_do_not_stand_in_for_validation(sums):
    with pytest.raises(EsoptError, match=r"Give task\.validation"):
        sums.held_out_problems("validation", None)


def test_observations(sums):
    commands = ["echo out; echo err >&2; touch file; exit 3", "ls", "seq 100000"]
    seen, _ = play(sums, 0, *map(action, commands))
    assert seen[:2] == [f"{OBSERVATION}out\n[stderr]\nerr\n[exit code 3]", f"{OBSERVATION}file"]
    assert seen[2].startswith(f"{OBSERVATION}1\n2\n") and seen[2].endswith("\n100000") and len(seen[2]) < 6100
    assert play(sums, 0, action("ls"))[0] == [f"{OBSERVATION}[no output]"]
    sums.timeout = 0.1
    assert play(sums, 0, action("sleep 60"))[0][0].endswith("[stopped at the time limit]")


@pytest.mark.parametrize(
    ("reply", "command"),
    [
        (f"<think>{action('a')}</think>So:\n{action('b')} and {action('c')}", "b"),
        ('**Action:**\n```json\n{"name": "bash", "arguments": {"command": "a\nb"}}\n```', "a\nb"),
        ('Action: {"name": "bash", "arguments": {"command": "ls"}', "ls"),
        ("Action: {'name': 'bash', 'arguments': {'command': 'ls'}}", "ls"),
        (action("echo {}}"), "echo {}}"),
        ('Action: {"name": "bash", "arguments": {"command": "rm a', None),
        ("Action: " + '{"a":' * 100_000, None),
        ('{"name": "bash", "arguments": {"command": "ls"}}', None),
    ],
    ids=range(8),
)
def test_actions(reply, command):
    assert parse_action(reply) == (command and {"name": "bash", "arguments": {"command": command}})


def test_arithmetic_has_disjoint_splits_and_wants_a_number():
    arithmetic = task("Arithmetic")
    splits = [
        {arithmetic.question(Problem(split, seed)).text for seed in arithmetic.seeds(split)[:3000]}
        for split in ("train", "validation", "eval")
    ]
    assert len(set.union(*splits)) == sum(map(len, splits))
    a, b = (word.strip("?") for word in arithmetic.question(Problem("eval", 0)).text.split() if word[0].isdigit())
    assert play(arithmetic, 0, action(f"echo $(({a}-{b}))"), "Final answer: {}".format)[1] == 1
    assert play(arithmetic, 0, action(f"echo {a}-{b}"), "Final answer: {}".format)[1] == 0


def test_the_analyst_is_told_the_gold_and_the_kind_of_failure(sums):
    turns = [([], action("true")), (f"{OBSERVATION}[no output]", "Answer: \\boxed{1}")]
    notes = domain_of(sums).notes(Trace(1, 0, 0.0, 0.0, "done", turns))
    assert notes == {"Correct answer": "-0.5", "Agent's answer": "1", "Failure": "wrong answer"}


def test_metrics():
    expected = {"mean": 2.1 / 8, "max": 0.7, "accuracy": 2 / 8, "pass": 0.5}
    assert metrics([[0, 0.5, 0, 0], [0.7, 0, 0.9, 0]]) == pytest.approx(expected)


def test_the_hubs_datasets_become_disjoint_splits(monkeypatch):
    picture = io.BytesIO()
    page("Total 42").save(picture, "PNG")
    scan = {"question": "Total?", "answers": ["42", "$42"], "image": {"bytes": picture.getvalue(), "path": None}}
    hub = {
        "BytedTsinghua-SIA/DAPO-Math-17k": [dapo_row(number, copy) for copy in range(2) for number in range(620)],
        "MathArena/aime_2026": [{"problem_idx": 1, "problem": "Find $n$.", "answer": 70}],
        "lmms-lab/DocVQA": [scan | {"questionId": str(number), "docId": 1} for number in range(210)],
    }

    def load_dataset(name, *_, **__):
        rows = datasets.Dataset.from_list(hub[name])
        return rows.cast_column("image", datasets.Image()) if "image" in rows.features else rows

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr(sys, "argv", ["data", "out=out"])
    data.main()
    splits = [read_questions(f"out/math/{name}.jsonl", False) for name in ("train", "dapo", "validation", "aime")]
    assert list(map(len, splits)) == [400, 100, 100, 1] and len({q.text for split in splits for q in split}) == 601
    assert splits[3][0].golds == ("70",)
    random.Random(42).shuffle(order := list(map(str, range(210))))
    for name, ids in (("train", order[:50]), ("docvqa", order[50:150]), ("validation", order[150:200])):
        assert [row["questionId"] for row in esopt.read_records(f"out/docvqa/{name}.jsonl", "question").values()] == ids
    docvqa = task("DocVQA", "out/docvqa/train.jsonl")
    assert play(docvqa, 0, action("tesseract document.png - 2>/dev/null"), lambda s: f"Answer: {s.split()[1]}")[1] == 1
    assert play(docvqa, 0, action("true"), "Final answer: 420")[1] == pytest.approx(2 / 3)

    load_dataset("lmms-lab/DocVQA").to_parquet("as-on-the-hub.parquet")
    assert read_questions("as-on-the-hub.parquet", True)[0].image == picture.getvalue()

    Path("ids.json").write_text(json.dumps({"train": ["dapo_3-1", "1-0"], "test": ["2-0"]}))
    monkeypatch.setattr(sys, "argv", ["data", "out=out", "tasks=math", "ids=ids.json"])
    data.main()
    assert [question.golds for question in read_questions("out/math/train.jsonl", False)] == [("4",), ("2",)]
    with pytest.raises(EsoptError, match="1 of the ids"):
        data.split_dapo([dapo_row(1)], {"train": ["1-0"], "test": ["2-0"]})


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"answer": None}, "'answer' must be"),
        ({"answers": "['a', 'b']"}, "written as JSON"),
        ({"answer": 1}, "no 'image'"),
        ({"answer": 1, "image": "absent.png"}, "no image"),
        ({"answer": 1, "image": "rows.jsonl"}, "must be a picture"),
    ],
)
def test_a_bad_row_is_named(row, cause):
    Path("rows.jsonl").write_text(json.dumps({"question": "What?"} | row))
    with pytest.raises(EsoptError, match=f"line 1: .*{cause}"):
        read_questions("rows.jsonl", True)


def test_an_answer_that_a_spreadsheet_may_have_respelt_is_refused():
    def read(answer):
        Path("rows.csv").write_text(f"question;answer\nWhat?;{answer}\n")
        return read_questions("rows.csv", False)[0].golds

    for answer in ("0,5", "-1.234,5", "1\u00a0234,5", "1,200", "2-Jan", "1/2/2027", "#N/A", "#DIV/0!"):
        with pytest.raises(EsoptError, match="line 2: a spreadsheet"):
            read(answer)
    for answer in ("0.5", "1,234.5", "1,234,567", "3, 4", "(3,4)", "1/2", "2-x"):
        assert read(answer) == (answer,)


@pytest.mark.parametrize("name", ["math", "docvqa"])
def test_at_the_papers_scale_methods_differ_in_nothing_else(name, monkeypatch):
    files = {split: Path(split).absolute() for split in ("train", "validation", "dapo", "docvqa")}
    for file in files.values():
        file.touch()
    monkeypatch.chdir(ROOT)
    plan = Plan(name, SCALES["paper"][name], files, None, {})
    es, grpo = (esopt.configure(*plan.training(method, 0).arguments[0].arguments) for method in ("es", "grpo"))
    assert (es.task, es.sampling, es.model, es.eval.split) == (grpo.task, grpo.sampling, grpo.model, "validation")
    assert es.es.generations * es.es.population * es.es.batch == grpo.rl.generations * grpo.rl.group * grpo.rl.batch
    before = plan.training("es", 0).name
    files["train"].write_text("other data")
    assert plan.training("es", 0).name != before


def test_data_that_was_asked_for_must_be_there(monkeypatch):
    monkeypatch.setattr(
        sys, "argv", ["math_docvqa", "scale=paper", "tasks=math", "data=absent", "runs=runs", "out=out"]
    )
    with pytest.raises(esopt.EsoptError, match=r"absent/math/train\.jsonl. To download"):
        main()


@pytest.mark.slow
def test_a_small_grid_feeds_the_tables(model_folder, monkeypatch):
    settings = {f"{key}.generations": 1 for key in ("es", "rl")} | {"es.population": 2, "rl.group": 2, "rl.batch": 2}
    settings |= {"task.processes": 1, "task.args.turns": 2, "sampling.max_tokens": 4, "sampling.max_context": "null"}
    settings |= {"es.batch": 2, "eval.episodes": 1, "model.dtype": "float32", "es.noise": "shared"}
    monkeypatch.setitem(SCALES, "desk", {"math": Study(settings, 2, Distilling(1, 1, 2, 4, 0))})
    here = Path.cwd()
    data.write_splits({name: [dapo_row(n)] for n, name in enumerate(("train", "validation", "dapo"))}, here / "math")
    Path("math/aime.jsonl").write_text('{"problem": "a", "answer": 1}\n{"problem": "b", "answer": 2}')
    command = [f"model={model_folder()}", "tasks=math"]
    command += ["methods=base,grpo,coevolution", f"data={here}", f"runs={here}/runs", f"out={here}/math_docvqa"]
    run_experiment_here("math_docvqa", *command, monkeypatch=monkeypatch)
    rows = read_rows(Path("math_docvqa/desk/scores.csv"))
    assert [(row["test"], row["problems"]) for row in rows] == [("dapo", "1"), ("aime", "2")] * 5
    assert [row["skill_traces"] for row in rows[::2]] == ["", "1", "", "1", ""]
    assert len(list(Path("math_docvqa/desk/skills").iterdir())) == 2
    assert list(Path("runs/desk/training").glob("*coevolution*/skills/0001.json"))
    assert [row["Training episodes"] for row in tables.scores(here, "desk").rows[:5]] == ["-", "4", "-", "4", "4"]

    assert {row["ANLS Max@4, ours"] for row in tables.table_3(here, "docvqa").rows} == {"not run"}
    rows = [row | {"model": "Qwen/Qwen3.5-4B", "accuracy": index / 100} for index, row in enumerate(rows)]
    write_rows(Path("math_docvqa/paper/scores.csv"), rows)
    columns = ("Method", "AIME 2026 Mean@4, paper", "AIME 2026 Mean@4, ours")
    assert [[row[name] for name in columns] for row in tables.table_3(here, "math").rows[2:]] == [
        ["GRPO", "58.3", "5.0 (n=1)"],
        ["Agentic ESOpt", "70.8", "not run"],
        ["Base + skill (self)", "50.8", "3.0 (n=1)"],
        ["GRPO + skill (self)", "50.0", "7.0 (n=1)"],
        ["Agentic ESOpt + skill", "71.7*", "not run"],
    ]
