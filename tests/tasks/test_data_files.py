"""From a user's file to the prompts: every format alike, every row checked, and validation rows held out."""

import csv
import json
import random
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

import esopt
from esopt import EsoptError, Problem
from esopt.seeds import digest
from experiments.math_docvqa.grading import math_score
from experiments.math_docvqa.questions import read_questions

FORMATS = ("jsonl", "json", "csv", "tsv", "parquet")
ASKED, GOLD = {"role": "user", "content": "What is 6 * 7?"}, {"role": "assistant", "content": "42"}


def write(suffix, rows, stem="rows"):
    path, names = Path(f"{stem}.{suffix}"), list(dict.fromkeys(key for row in rows for key in row))
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.table({name: [row.get(name) for row in rows] for name in names}), path)
    elif suffix in ("csv", "tsv"):
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, names, delimiter="," if suffix == "csv" else "\t")
            writer.writeheader()
            writer.writerows(
                {k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in r.items()} for r in rows
            )
    else:
        path.write_text(json.dumps(rows, indent=1) if suffix == "json" else "\n".join(map(json.dumps, rows)))
    return str(path)


def typed(name, text):
    Path(name).write_text(text)
    return name


def ends_in_the_reply(reply, row):
    return row["prompt"][-1]["content"] == reply


def task_of(file, **settings):
    return esopt.make_task(
        esopt.PromptsConfig(train=file, eval=file, reward=f"{__file__}:ends_in_the_reply", **settings)
    )


def opened(task, split="eval"):
    return [task.factory(Problem(split, seed))().reset(seed) for seed in task.seeds(split)]


def prompts(task, split="eval"):
    return [prompt for prompt, _ in opened(task, split)]


@pytest.mark.parametrize("suffix", FORMATS)
def test_any_text_is_the_same_prompt_in_every_format(suffix):
    generator = random.Random(0)
    pieces = ["a", "é", " ", ",", ";", "|", "\t", '"', "\n", "\r\n", "\r", "\u2028", "\\", "[", "NA", "prompt"]
    for names in (["prompt"], ["prompt", "answer"], ["answer", "prompt"]):
        for _ in range(10):
            texts = ["".join(generator.choices(pieces, k=5)) + generator.choice("x,") for _ in range(8)] + ["a\nb"]
            assert prompts(task_of(write(suffix, [dict.fromkeys(names, text) for text in texts]))) == texts


@pytest.mark.parametrize("suffix", FORMATS)
def test_numbers_and_a_capital_in_the_header(suffix):
    assert prompts(task_of(write(suffix, [{"Prompt": 12}, {"Prompt": 0}]))) == ["12", "0"]


@pytest.mark.parametrize("suffix", FORMATS)
def test_chats_and_tools_are_the_same_in_every_format(suffix):
    def row(name):
        call = {"type": "function", "function": {"name": name, "arguments": {name: 1}}}
        chat = [ASKED, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "name": name, "content": "42"}]
        return {"prompt": chat, "tools": [{"name": name, "parameters": {name: {"type": "integer"}}}]}

    rows = [row("add"), row("multiply")]
    task = task_of(write(suffix, rows))
    assert [info for _, info in opened(task)] == [{"tools": row["tools"]} for row in rows]
    # A template is never given the keys of a message that are null.
    shown = [[{key: value for key, value in m.items() if value is not None} for m in chat] for chat in prompts(task)]
    assert shown == [row["prompt"] for row in rows]
    places, _, tools = zip(*task.openings(), strict=True)
    assert len(places) == 4 and len(set(places)) == 2 and all(tools) and all(f"rows.{suffix}, " in p for p in places)


def test_a_file_that_was_always_read_correctly_keeps_the_hashes_that_stored_runs_hold():
    rows = [{"prompt": [ASKED | {"name": "Ann"}], "answer": 1.0}, {"prompt": [ASKED], "answer": float("nan")}]
    task, filled = task_of(write("parquet", rows), held_out=0), pyarrow.parquet.read_table("rows.parquet").to_pylist()
    assert filled[1]["prompt"][0]["name"] is None
    assert digest(task.data("train")) == digest(filled) and prompts(task, "train") == [r["prompt"] for r in filled]
    for changed in ([{"prompt": [ASKED, GOLD]}], [{"prompt": "a", "tools": [{"name": "add"}]}]):
        assert digest(task_of(write("jsonl", changed)).data("train")) != digest(changed)


@pytest.mark.parametrize("suffix", FORMATS)
def test_the_gold_answer_that_ends_a_chat_reaches_only_the_reward(suffix):
    task = task_of(write(suffix, [{"prompt": [ASKED, GOLD]}]))
    assert prompts(task) == [[ASKED]] and task.factory(Problem("eval", 0))().step("42")[1] == 1
    begun = [ASKED | {"prefix": False}, GOLD | {"content": "It is", "prefix": True}]
    assert prompts(task_of(write(suffix, [{"prompt": begun}]))) == [begun]
    [question] = read_questions(write(suffix, [{"prompt": [ASKED, GOLD], "reward_model": {"ground_truth": 42}}]), False)
    assert (question.text, question.golds) == (ASKED["content"], ("42",))


@pytest.mark.parametrize(
    ("name", "text", "rows"),
    [
        ("a.tsv", "Prompt\nprompt\tanswer\nWhy?\t1\n", [{"prompt": "Why?", "answer": "1"}]),
        ("a.tsv", "Prompt, v2\n\nprompt\tanswer\nWhy?\t1\n", [{"prompt": "Why?", "answer": "1"}]),
        ("a.csv", "Prompt,\nprompt,answer\nWhy?,1\n", [{"prompt": "Why?", "answer": "1"}]),
        ("a.csv", "Prompt\n\nprompt\nWhy?\n", [{"prompt": "Why?"}]),
        (
            "a.tsv",
            "prompt\nDear Sir,\nYes, prompt, please\n",
            [{"prompt": "Dear Sir,"}, {"prompt": "Yes, prompt, please"}],
        ),
    ],
)
def test_titles_and_lone_columns_read_as_the_clean_file(name, text, rows):
    assert list(esopt.read_records(typed(name, text), "prompt").values()) == rows


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "prompt\nDear Sir,\n", "line 2: 2 fields"),
        ("a.csv", 'prompt,answer\n"a\nb",1,2\n', "line 2: 3 fields"),
        ("a.csv", f'prompt\n"{[ASKED]}"\n', "line 2: .*looks like a chat"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "line 1: .*'prompt' appears twice"),
        ("a.jsonl", '{"prompt": NaN}', "line 1: 'prompt' is empty"),
        ("a.jsonl", json.dumps({"prompt": [GOLD]}), "line 1: .*asks nothing"),
        ("a.jsonl", '{"prompt": "a", "tools": ["add"]}', "line 1: 'tools' must be"),
        ("a.json", '[\n{"prompt": "a"},\n{"text": "b"}\n]', "line 3, row 2: no 'prompt'"),
        ("a.json", '[\n{"prompt": "a"}\n{"prompt": "b"}]', "line 3: not one JSON array"),
        ("a.json", '[{"prompt": "a"}]\n[{"prompt": "b"}]', "line 2: .*More follows"),
        ("a.json", '[{"prompt": "a"},\n', "line 2: not one JSON array"),
    ],
)
def test_an_ambiguous_or_broken_file_is_refused_by_line(name, text, cause):
    with pytest.raises(EsoptError, match=f"{name}, {cause}"):
        task_of(typed(name, text))


@pytest.mark.parametrize("message", [{"content": "Hi"}, {"role": "user"}, "Hi", {"role": "user", "content": 5}])
def test_a_malformed_message_in_a_late_row_is_refused_at_the_start(message):
    with pytest.raises(EsoptError, match=r"rows\.jsonl, line 19: .*message"):
        task_of(write("jsonl", [{"prompt": [ASKED]}] * 18 + [{"prompt": [message]}]))


def test_every_step_of_a_mind2web_file_is_checked_and_none_is_validated_on():
    step = {"lines": [], "action": "", "op": "CLICK", "refs": [], "value": ""}
    row = {"format": 1, "id": "a", "kind": "train", "task": "Buy.", "steps": [step]}
    config = esopt.CustomConfig(env="experiments.evolving_rl.mind2web:Mind2Web", train="rows.jsonl", eval="rows.jsonl")
    write("jsonl", [row, row | {"steps": [step, {"op": "CLICK"}]}])
    with pytest.raises(EsoptError, match="line 2, step 2: 'lines'"):
        esopt.make_task(config)
    write("jsonl", [row])
    with pytest.raises(EsoptError, match=r"Give task\.validation"):
        esopt.make_task(config).seeds("validation")


def test_two_columns_that_could_be_the_question_are_refused():
    with pytest.raises(EsoptError, match="line 2: two columns could be meant, 'problem' and 'prompt'"):
        read_questions(typed("a.csv", "problem,prompt,answer\n1,What is 1 + 1?,2\n"), False)
    wrapped = [{"role": "user", "content": "Solve: What is \\pi?"}]
    for suffix in FORMATS:
        rows = [
            {"question": "What is \\pi?", "problem": 7, "prompt": wrapped, "answer": 3},
            {"problem": 8, "answer": 1},
        ]
        assert [question.text for question in read_questions(write(suffix, rows), False)] == ["What is \\pi?", "8"]


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
@pytest.mark.parametrize("answer", ["She sells 9 * 2 = <<9*2=18>>18.\n#### 18", "Add 9 and 9 to get $\\boxed{18}$."])
def test_a_worked_solution_gives_its_answer(suffix, answer):
    [question] = read_questions(write(suffix, [{"question": "How many?", "answer": answer}]), False)
    assert question.golds == ("18",) and math_score("Answer: 18", question.golds[0]) == 1


@pytest.mark.parametrize(
    ("suffix", "answer"), [("csv", "1.23457E+11"), ("jsonl", "1.23457E+11"), ("csv", "Jan-50"), ("csv", "####")]
)
def test_an_answer_that_a_spreadsheet_rounded_is_refused(suffix, answer):
    with pytest.raises(EsoptError, match=r"line \d: a spreadsheet"):
        read_questions(write(suffix, [{"question": "How many?", "answer": answer}]), False)


def test_no_part_of_a_math_chat_is_dropped():
    system = {"role": "system", "content": "Work in base 8."}
    [question] = read_questions(write("jsonl", [{"prompt": [system, ASKED], "answer": 52}]), False)
    assert question.text == "Work in base 8.\n\nWhat is 6 * 7?"
    with pytest.raises(EsoptError, match="line 1: a chat must ask"):
        read_questions(write("jsonl", [{"prompt": [ASKED, GOLD, ASKED], "answer": 42}]), False)


def test_validation_rows_are_held_out_from_training():
    generator = random.Random(0)
    for count, distinct in [(2, 2), (3, 3), (30, 2), (50, 20), (100, 100)]:
        texts = [f"Say {number % distinct}." for number in generator.sample(range(count), count)]
        tasks = [task_of(write(suffix, [{"prompt": text} for text in texts])) for suffix in ("jsonl", "csv")]
        train, validation = prompts(tasks[0], "train"), prompts(tasks[0], "validation")
        assert train and validation and not set(train) & set(validation) and sorted(train + validation) == sorted(texts)
        assert prompts(tasks[1], "validation") == validation
    assert len(validation) == 10
    assert len(task_of(write("csv", [{"prompt": f"Say {n}."} for n in range(3000)])).seeds("validation")) == 256


def test_with_nothing_held_out_every_row_trains_and_validation_asks_for_a_file():
    one, two = write("csv", [{"prompt": "a"}], "one"), write("csv", [{"prompt": "b"}, {"prompt": "c"}], "two")
    for task, train in ((task_of(one), ["a"]), (task_of(two, held_out=0), ["b", "c"])):
        assert prompts(task, "train") == train
        with pytest.raises(EsoptError, match=r"Give task\.validation"):
            task.held_out_problems("validation", None)
    given = task_of(two, validation=one)
    assert (prompts(given, "train"), prompts(given, "validation")) == (["b", "c"], ["a"])


def test_generated_validation_puzzles_leave_out_those_of_the_training_file():
    puzzles = esopt.make_task(esopt.SudokuConfig()).data("validation")
    task = esopt.make_task(esopt.SudokuConfig(train=write("jsonl", [{"puzzle": puzzle} for puzzle in puzzles[:3]])))
    assert (task.data("train"), task.data("validation")) == (puzzles[:3], puzzles[3:])
