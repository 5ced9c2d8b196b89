"""ALFWorld's real games and Mind2Web's format, played by scripted agents through the rollout."""

import json
from contextlib import contextmanager
from pathlib import Path

import pytest

import esopt
from esopt import EsoptError, Problem
from esopt.engines import Reply
from experiments.evolving_rl.alfworld import command_of, read_games
from experiments.evolving_rl.cells import metrics
from experiments.evolving_rl.convert import convert
from experiments.evolving_rl.pages import Page
from tests.support import alfworld, tiny
from tests.support.web_records import PAGE, action, record, write

games = alfworld.games


class Scripted:
    """An engine, and its decoder, whose episodes each say their own lines."""

    rows, context, busy, computed_tokens = 1, 10**6, False, 0

    def __init__(self, scripts):
        self.chat, self.scripts, self.replies = esopt.Chat(tiny.tokenizer()), list(map(iter, scripts)), []

    def capacity(self, member):
        return 1

    @contextmanager
    def decoder(self, members, sampling):
        yield self

    def submit(self, request):
        text = next(self.scripts[request.episode])
        self.replies.append(Reply(request.episode, self.chat.encode([f"{text}<|im_end|>"])[0], text, False))

    def step(self):
        replies, self.replies = self.replies, []
        return replies

    def release(self, episode):
        pass


def make(name, *settings):
    env = f"task.env=experiments.evolving_rl.{name.lower()}:{name}"
    return esopt.make_task(esopt.configure("task=custom", env, "task.processes=1", *settings).task)


def play(task, seeds, scripts):
    with task.environments() as environments:
        rollout = esopt.Rollout(Scripted(scripts), task, environments, esopt.SamplingConfig())
        return rollout.play([None], [Problem("eval", seed) for seed in seeds], 0)[0]


def test_a_scripted_agent_wins_real_games(games):
    task = make("ALFWorld", f"task.train={games}/valid_seen", f"task.eval={games}/valid_unseen", "task.args.turns=12")
    walkthroughs = json.loads((games / "walkthroughs.json").read_text())
    seeds = [0, 2, 4, 0]  # the first again, on an engine that has been used
    plans = [walkthroughs[str(task.problems["eval"][seed].path.relative_to(games))] for seed in seeds]
    scripts = [["fly away", *(f"<reasoning>Hm.</reasoning>\n<action> {c.upper()}</action>" for c in p)] for p in plans]
    *won, lost = play(task, [*seeds, 0], [*scripts, ["look"] * 12])
    assert [(e.success, e.reward, len(e.turns)) for e in won] == [(1, 10, len(plan) + 1) for plan in plans]
    assert (lost.success, lost.reward, lost.ending) == (0, 0, "turn_budget")
    assert [task.kind(episode.problem) for episode in won] == ["unseen", "seen", "seen", "unseen"]
    assert [turn.observation for turn in won[0].turns] == [turn.observation for turn in won[-1].turns]
    for episode, plan in zip(won, plans, strict=True):
        first, *later = episode.turns
        assert task.describe(episode.problem) in first.observation[1]["content"]
        assert later[0].observation.startswith("Step 2. Nothing happens.\nCommands: ")
        assert all(command in turn.observation for command, turn in zip(plan, later, strict=True))
        assert list(later[0].prompt[: len(first.prompt) + len(first.tokens)]) == [*first.prompt, *first.tokens]


def test_training_leaves_out_two_types_and_the_library_the_test_games(games):
    task = make("ALFWorld", f"task.train={games}", f"task.eval={games}/valid_unseen")
    types = {split: len({game.type for game in task.problems[split]}) for split in ("train", "library")}
    assert types == {"train": 4, "library": 6} and len(task.data("library")) == 12
    assert not set(task.data("library")) & set(task.data("eval"))


def test_training_games_do_not_stand_in_for_validation(games):
    task = make("ALFWorld", f"task.train={games}", f"task.eval={games}/valid_unseen")
    with pytest.raises(esopt.EsoptError, match=r"Give task\.validation"):
        task.held_out_problems("validation", None)


def test_commands_and_game_files():
    assert command_of("<action>go to\n desk 1") == command_of(" Go to desk 1\nThen look.") == "go to desk 1"
    game = {"grammar": '"Your task is to: rest."', "pddl_domain": "", "pddl_problem": "", "solvable": True}
    for name, text in {
        "pick_and_place_simple-Mug": "\ufeff" + json.dumps(game, indent=1).replace("\n", "\r\n"),
        "pick_and_place_simple-AppleSliced": json.dumps(game),
        "pick_and_place_simple-Pen": json.dumps(game | {"solvable": False}),
        "pick_and_place_with_movable_recep-Pen": json.dumps(game),
    }.items():
        Path(name, "trial").mkdir(parents=True)
        Path(name, "trial/game.tw-pddl").write_text(text)
    [found] = read_games(".")
    assert found.goal == "rest."
    found.path.write_text("{}")
    for folder, cause in ((".", "Mug/trial/game.tw-pddl is not an ALFWorld game"), ("nowhere", "no solvable game")):
        with pytest.raises(EsoptError, match=cause):
            read_games(folder)


def test_a_page_lists_its_interactive_elements():
    page = Page(PAGE, depth=20)
    assert [element.line(ref) for ref, element in page.listed.items()] == [
        '[e1] link "Home page & news"',
        '[e2] searchbox "City" type="search" name="q" placeholder="City"',
        '[e3] combobox "Guests"',
        '[e4] option "Two"',
        '[e5] button "Find hotels"',
    ]
    assert "option" not in [element.role for element in Page(PAGE, depth=2).listed.values()]
    assert Page(f"<a>{'word ' * 30}", 20).listed["e1"].name == " ".join(["word"] * 14)


def web(**splits):
    convert(write(Path("raw"), **splits), Path("web"))
    return make("Mind2Web", "task.train=web/train.jsonl", "task.eval=web/test.jsonl")


def act(op, ref, value=None):
    return f'Not {{"op": "CLICK", "ref": "e1"}} but {json.dumps({"op": op, "ref": ref, "value": value})}'


def test_a_replay_pays_for_each_right_action_until_the_first_wrong_one():
    right = [act("type", "e2", " sa\u0303o  PAULO"), act("SELECT", "e3", "two"), act("ENTER", "e5", "ignored")]
    wrong = [[right[0], act("SELECT", "e3", "One")], [act("TYPE", "e3", "São Paulo")], [act("CLICK", "e2")], ["Hm."]]
    episodes = play(web(), [0] * 5, [right, *wrong])
    assert [(e.reward, e.success, len(e.turns)) for e in episodes] == [(3, 1, 3), (1, 0, 2), *[(0, 0, 1)] * 3]
    assert metrics(episodes) == {"episodes": 5, "overflows": 0, "success": 0.2, "paid_steps": 4 / 8}
    _, page = (message["content"] for message in episodes[0].turns[1].observation)
    assert page.startswith("Task: Find a room\n\nActions so far:\n[searchbox]  City -> TYPE: São Paulo\n\nElements:\n")


def test_neither_the_page_nor_retrieval_gives_the_answer_away(capsys):
    targets = [("[div]  Only text -> CLICK", 10), ("[link]  Home -> CLICK", 3), ("[button]  Find hotel -> CLICK", None)]
    targets += [("[button]  Fond motels -> CLICK", None), ("[link]  Find hotels -> CLICK", None)]
    tests = [record(f"Task {index}", (text, action("CLICK", node))) for index, (text, node) in enumerate(targets)]
    task = web(train=[record("Other"), tests[0]], test_task=tests[:2], test_domain=tests[2:])
    steps = [test["steps"][0] for test in task.data("eval")]
    assert [step["refs"] for step in steps] == [[], ["e1"], ["e5"], ["e5"], []]
    assert all(step["lines"] == steps[0]["lines"] for step in steps) and "3 of 5 steps" in capsys.readouterr().out
    assert [task.describe(Problem("library", seed)) for seed in task.seeds("library")] == ["Other"]
    assert [task.kind(Problem("eval", seed)) for seed in (0, 4)] == ["cross_task", "cross_domain"]


def test_an_excerpt_keeps_the_lines_around_the_chosen_element_and_the_right_one():
    page = "".join(f'<a backend_node_id="{node}">link</a>' for node in range(1, 41))
    task = web(test_task=[record("Long", ("[link]  link -> CLICK", action("CLICK", 30, page=page)))])
    [excerpt] = task.excerpts(*play(task, [0], [[act("CLICK", "e3")]]))
    refs = [line.split()[0] for line in excerpt.partition("Elements:\n")[2].splitlines()]
    assert refs == [f"[e{number}]" for number in (*range(1, 9), *range(25, 36))]


def test_files_that_are_not_mind2webs_are_named_and_change_nothing():
    web()
    before, file = Path("web/train.jsonl").read_bytes(), Path("raw/train/train_0.json")
    for text, cause in [
        ("[{", "train_0.json is not JSON"),
        ("{}", "one JSON list"),
        (json.dumps([record("a"), {"actions": []}]), "train_0.json, task 2: .*action_reprs"),
        (json.dumps([record("a", ("", action("DRAG", 3)))]), "no operation DRAG"),
    ]:
        file.write_text(text)
        with pytest.raises(EsoptError, match=cause):
            convert(Path("raw"), Path("web"))
    assert Path("web/train.jsonl").read_bytes() == before
    Path("web/train.jsonl").write_bytes(before.replace(b'"format": 1', b'"format": 2'))
    for name, cause in ((file, "give the .jsonl files"), ("web/train.jsonl", "line 1: not format 1")):
        with pytest.raises(EsoptError, match=cause):
            make("Mind2Web", f"task.train={name}", "task.eval=web/test.jsonl")


def test_a_page_lists_what_mind2web_marks_as_clickable_with_its_state():
    html = """<div is_clickable="true">Next</div><div is_clickable="false">Text</div><p aria_role="tab">Cars</p>
    <input input_value="Oslo"/><input type="checkbox" input_checked="true"/>"""
    lines = [element.line(ref) for ref, element in Page(html, 20).listed.items()]
    assert lines[:3] == ['[e1] div "Next"', '[e2] tab "Cars"', '[e3] textbox "" value="Oslo"']
    assert lines[3:] == ['[e4] checkbox "" type="checkbox" checked']
