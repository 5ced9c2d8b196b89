"""Hugging Face data sets, the columns that can hold a prompt, and the rows that are held out for evaluation."""

import json
import logging
import random
from pathlib import Path

import datasets
import pytest
from datasets import Dataset, DatasetDict

import esopt
from esopt import EsoptError


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def rows(name, count):
    return [{"prompt": f"{name} {number}"} for number in range(count)]


def write(name, content):
    Path(name).write_text("\n".join(map(json.dumps, content)))
    return name


def task_of(train, **settings):
    return esopt.make_task(esopt.PromptsConfig(train=train, reward="grading:score", **settings))


def prompts(train, **settings):
    return {split: [e.prompt for e in found] for split, found in task_of(train, **settings).examples.items()}


def test_a_saved_data_set_gives_the_same_splits_as_a_file(caplog):
    Dataset.from_list(rows("a", 100)).save_to_disk("saved")
    with caplog.at_level(logging.INFO, "esopt"):
        found = prompts("saved")
    assert found == prompts(write("rows.jsonl", rows("a", 100)))
    assert {split: len(own) for split, own in found.items()} == {"train": 81, "eval": 10, "validation": 9}
    assert "no evaluation data, so 10 rows of saved are held out" in caplog.text and "9 rows of saved" in caplog.text


def test_held_out_rows_never_train_and_do_not_depend_on_order_or_validation():
    generator = random.Random(0)
    for _ in range(20):
        content = [{"prompt": f"Say {n}."} for n in (0, 1, 2, *generator.choices(range(40), k=generator.randrange(60)))]
        found = prompts(write("rows.jsonl", content))
        assert all(found.values()) and sum(len(set(own)) for own in found.values()) == len({*map(str, content)})
        generator.shuffle(content)
        assert sorted(prompts(write("rows.jsonl", content), held_out=0)["eval"]) == sorted(found["eval"])


def test_a_data_set_s_own_splits_are_used():
    sizes = {"train": 20, "validation": 3, "test": 4, "hard": 5}
    DatasetDict({name: Dataset.from_list(rows(name, size)) for name, size in sizes.items()}).save_to_disk("saved")
    found = prompts("saved")
    assert [found[split][-1] for split in ("train", "validation", "eval")] == ["train 19", "validation 2", "test 3"]
    assert len(found["train"]) == 20
    found = prompts("saved", train_split="train[:10%]+hard[4:]", eval_split="hard[:1]")
    assert (found["train"], found["eval"]) == (["train 0", "train 1", "hard 4"], ["hard 0"])
    found = prompts("saved", train_split="test", eval_split="validation")
    assert [found[split][0].split()[0] for split in ("train", "validation", "eval")] == ["test", "test", "validation"]
    assert not set(found["train"]) & set(found["validation"])
    Dataset.from_list(rows("other", 1)).save_to_disk("other")
    assert prompts("saved", eval="other")["eval"] == ["other 0"]


def test_a_lone_test_split_that_trains_is_not_also_evaluated_on():
    DatasetDict({"test": Dataset.from_list(rows("a", 10))}).save_to_disk("saved")
    assert sorted(map(len, prompts("saved").values())) == [1, 1, 8]


def test_a_repository_with_configurations():
    """A folder in the hub's layout, which goes through the same call as a name on the hub."""
    Path("repository").mkdir()
    for name in ("easy", "hard"):
        write(f"repository/{name}.jsonl", [{"question": f"{name} {number}"} for number in range(3)])
    configs = "".join(f"- config_name: {name}\n  data_files: {name}.jsonl\n" for name in ("easy", "hard"))
    Path("repository/README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    found = prompts("repository", data_config="hard", prompt_column="question")
    assert sorted(prompt for own in found.values() for prompt in own) == ["hard 0", "hard 1", "hard 2"]
    with pytest.raises(EsoptError, match=r"(?s)easy.*hard.*task\.data_config"):
        task_of("repository")
    with pytest.raises(EsoptError, match=r"split train, row 0: no 'prompt' or 'messages'.*task\.prompt_column"):
        task_of("repository", data_config="hard")


def test_the_answer_in_a_messages_column_is_kept_from_the_model():
    chats = [[{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": f"gold {n}"}] for n in range(3)]
    Dataset.from_dict({"messages": chats}).save_to_disk("saved")
    for source in ("saved", write("rows.jsonl", [{"messages": chat} for chat in chats])):
        examples = task_of(source, eval=write("all.jsonl", rows("a", 1)), held_out=0).examples["train"]
        assert [(e.prompt, e.reference) for e in examples] == [(chat[:1], chat[1]["content"]) for chat in chats]
    with pytest.raises(EsoptError, match="line 1: 'messages' must be a list"):
        task_of(write("damaged.jsonl", [{"messages": f"{json.dumps(chats[0])} checked"}]))
    both = write("both.jsonl", [{"prompt": "Asked.", "messages": chats[0]}])
    assert prompts(both, eval=both)["train"] == ["Asked."]


@pytest.mark.parametrize(
    ("train", "settings", "cause"),
    [
        ("nobody/nothing", {}, "nobody/nothing is not a local path, and its download failed"),
        ("absent.jsonl", {}, "There is no file absent.jsonl"),
        ("empty", {}, "empty cannot be read as a data set"),
        ("saved", {"eval_split": "dev"}, "has no split dev. Its splits are train"),
        ("saved", {"eval": "saved"}, r"Choose a split of saved with task\.eval_split"),
        ("saved", {"train_split": "train[:0]"}, "has no rows"),
        ("one.jsonl", {"eval_split": "test"}, "is a single file"),
        ("one.jsonl", {}, r"only one prompt.*Give task\.eval"),
    ],
)
def test_mistakes_are_named(train, settings, cause):
    Dataset.from_list(rows("a", 5)).save_to_disk("saved")
    Path("empty").mkdir()
    write("one.jsonl", rows("a", 1))
    with pytest.raises(EsoptError, match=cause):
        task_of(train, **settings)
