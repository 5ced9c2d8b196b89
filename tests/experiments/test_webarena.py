"""The web agent in a real Chromium: on MiniWoB++, and on WebArena-format tasks against `web_site`."""

import contextlib
import json
import os
import random
import re
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import psutil
import pytest

import esopt
from analysis import webarena as tables
from esopt import read_rows
from esopt.engines import Reply
from experiments.command import ROOT
from experiments.webarena.protocol import SCALES
from tests.support import tiny
from tests.support.cells import run_cells_here
from tests.support.needs import missing
from tests.support.web_site import Site, task

pytest.importorskip("browsergym", reason="needs BrowserGym: make web")

from experiments.skills import Endpoint
from experiments.webarena import cells, data, scores
from experiments.webarena.__main__ import main
from experiments.webarena.actions import Action, parse
from experiments.webarena.evaluators import Evaluation, includes, requirements, url_matches
from experiments.webarena.judge import Judge, JudgeFailed
from experiments.webarena.protocol import Skilling, Study
from experiments.webarena.tasks import read_tasks


def do(action, element=None, argument=None):
    return f"do(action={action!r}, element='{element}', argument={argument!r})"


def answer(text=""):
    return f"exit(message={text!r})"


class Scripted:
    """An engine whose replies come from `script(goal, round, page)`."""

    chat, context, rows, computed_tokens = esopt.Chat(tiny.tokenizer()), 10**6, 2, 0

    def __init__(self, script):
        self.script, self.busy, self.prompts = script, [], []

    def capacity(self, member):
        return 1

    def decoder(self, members, sampling):
        return contextlib.nullcontext(self)

    def submit(self, request):
        self.prompts.append(prompt := self.chat.tokenizer.decode(request.prompt))
        number, page = re.findall(r"Round (\d+)\n(.*?)<\|im_end", prompt)[-1]
        reply = self.script(re.findall("Task: (.*)", prompt)[-1], int(number), page)
        self.busy.append(Reply(request.episode, [0], reply, False))

    def step(self):
        replies, self.busy = self.busy, []
        return replies

    def release(self, episode):
        pass


def settings(name, **more):
    return esopt.CustomConfig(env=f"experiments.webarena.tasks:{name}", processes=1, **more)


def miniwob(*names):
    return esopt.make_task(settings("MiniWoB", args={"tasks": list(names)}))


@pytest.fixture(scope="module", autouse=True)
def chromium():
    if not shutil.which(os.environ.get("ESOPT_CHROMIUM", "chromium")):
        missing("needs Chromium")


@pytest.fixture(scope="module")
def worker():
    with miniwob("click-button").environments() as environments:
        yield environments


@pytest.fixture
def site(monkeypatch):
    for name in [name for name in os.environ if name.startswith("WA_")]:
        monkeypatch.delenv(name)
    with Site() as other, Site(elsewhere=other.url) as shop:
        shop.other = other
        monkeypatch.setenv("WA_SHOPPING", shop.url)
        monkeypatch.setenv("WA_RESET_COMMAND", "none")
        yield shop


@pytest.fixture
def arena(site, tmp_path):
    def make(*tasks, splits=("train", "validation", "eval"), **args):
        (file := tmp_path / "tasks.json").write_text(json.dumps(tasks))
        judge = {"url": f"{site.url}/v1", "model": "judge", "cache": str(tmp_path / "cache")}
        files = dict.fromkeys(splits, str(file))
        config = settings("WebArena", **files, args={"judge": judge} | args)
        return esopt.make_task(config)

    return make


@pytest.fixture
def play(worker):
    """Each of a task's first problems, through the rollout that training uses. A list of replies is a script too."""

    def run(chosen, script, count=None):
        engine = Scripted(script if callable(script) else lambda goal, number, page: script[number])
        run.rollout = esopt.Rollout(engine, chosen, worker, esopt.SamplingConfig())
        return run.rollout.play([None], chosen.held_out_problems("eval", count), 0)[0]

    return run


def pages(episode):
    return [turn.observation[-1]["content"].rpartition("\n")[2] for turn in episode.turns]


def started_by(environments):
    return psutil.Process(environments.hosts[0]._process.pid).children(recursive=True)


def browser_of(environments):
    return next(p for p in started_by(environments) if "--remote-debugging-pipe" in " ".join(p.cmdline()))


@pytest.mark.parametrize(
    ("reply", "action"),
    [
        ('# Open it (now).\ndo(action="Click", element="7")', Action("Click", 7)),
        ('do(action="Hover", element=1)\n```\ndo("Scroll Down")\n```', Action("Scroll Down")),
        ('do(action="Type", element="2", argument="exit(\\"a\\") :)")', Action("Type", 2, 'exit("a") :)')),
        ('exit(message="it\'s 5")\ndo(action="Click", element="7")', Action("exit", argument="it's 5")),
        ("exit(message=12.5)", Action("exit", argument="12.5")),
        ("exit()", Action("exit")),
        ('exit(message="\\ud800")', Action("exit", argument="?")),
        ('exit(answer="5")', None),
        ("exit(message=open)", None),
        ('do(action="Type", element="2")', None),
        ('do(action="Click", element="the button")', None),
        ('do(action="Right Click", element="2")', None),
        ("go_backward()", None),
    ],
)
def test_replies_are_read_as_literal_calls(reply, action):
    assert parse(reply) == action


def test_any_text_can_be_typed_and_no_reply_raises():
    generator, parts = (
        random.Random(0),
        ["do(", "exit(", ")", '"', "'", "\\", "\n", "\0", "action=", '"Click"', "**", "é"],
    )
    for _ in range(2000):
        text = "".join(generator.choices(parts, k=generator.randrange(12)))
        assert parse(do("Type", 3, text)) == Action("Type", 3, text)
        parse(text)


def test_the_splits_are_the_papers_and_every_task_can_be_scored(monkeypatch, tmp_path):
    splits = data.splits()
    assert {name: len(tasks) for name, tasks in splits.items()} == {"train": 582, "validation": 65, "eval": 165}
    assert [task["task_id"] for task in splits["train"][:4]] == [267, 223, 515, 602]
    judged = {}
    for name, tasks in splits.items():
        Path("tasks.json").write_text(json.dumps(tasks))
        judged[name] = sum(any("fuzzy_match" in r for r in requirements(t)) for t in read_tasks(Path("tasks.json")))
    assert (judged["train"], judged["eval"]) == (83, 40)

    monkeypatch.setattr(data, "SPLIT_SEED", 1)
    with pytest.raises(esopt.EsoptError, match="train split"):
        data.splits()
    Path("test.raw.json").write_text("[]")
    with pytest.raises(esopt.EsoptError, match="Delete it"):
        data.splits(tmp_path)


def test_an_answer_made_from_its_reference_passes_every_test_task():
    """The judge accepts an answer that holds all of the reference, and is asked once for a list."""
    asked = []
    judge = SimpleNamespace(accepts=lambda _, reference, answer: asked.append(reference) or reference in answer)
    checked = [task for task in data.splits()["eval"] if task["eval"]["eval_types"] != ["program_html"]]
    for chosen in checked:
        check = chosen["eval"] | {"eval_types": [k for k in chosen["eval"]["eval_types"] if k != "program_html"]}
        references = (check["reference_answers"] or {}) if "string_match" in check["eval_types"] else {}
        parts = [part for value in references.values() for part in ([value] if isinstance(value, str) else value)]
        reply = ", ".join(part.split(" |OR| ")[0] for part in parts)
        page = SimpleNamespace(url=(check["reference_url"] or "").split(" |OR| ")[0])
        evaluation, before = Evaluation(chosen | {"eval": check}, None, judge, 0), len(asked)
        assert evaluation.passed(page, reply), (chosen["task_id"], reply)
        assert len(asked) - before <= 1
        assert not evaluation.passed(SimpleNamespace(url="http://elsewhere"), ""), chosen["task_id"]
    assert len(checked) > 100


def test_logins_that_end_each_other_are_refused(arena, site):
    chosen = arena(task("Stay", login=True, reference_url="__SHOPPING__"))
    with ThreadPoolExecutor(1) as thread:  # this one may have Playwright's event loop
        thread.submit(chosen.check_logins).result()
        site.shares_account = False
        with pytest.raises(esopt.EsoptError, match="second login to shopping ends the first"):
            thread.submit(chosen.check_logins).result()


def test_a_blocked_server_is_named(arena, site, capfd):
    chosen = arena(task("Look", "/map", reference_url="__SHOPPING__"))
    with chosen.environments() as environments:
        session = environments.open(chosen.factory(esopt.Problem("eval", 0)), 0)
        session.advance().result()
        environments.close(session)
    assert f"asked for {site.other.url.removeprefix('http://')}" in capfd.readouterr().err and not site.other.requests


def test_words_and_addresses_match_as_in_the_papers_runtime():
    assert includes('"It costs $65.32. Really."', "65.32") and includes("There are 3.", "65 |OR| 3")
    assert includes("primer/design", "design") and includes("https://bookshop.org/", "bookshop.org")
    assert not includes("10 orders", "0") and not includes("914km", "914")
    assert includes("at de fer coffee & teas", "De Fer Coffee & Tea")
    check = {"reference_url": "http://a/f/x |OR| http://a/f/y/"}
    assert url_matches("http://a/f/y", check) and not url_matches("http://a/f/y/1", check)
    assert url_matches("http://a/f/y/1", check | {"url_note": "GOLD in PRED"})


def solver(goal, number, page):
    def element(text):
        return re.search(rf'id="(\d+)"[^>]*>{re.escape(text)}<', page)[1]

    quoted = re.findall(r'"(.*?)"', goal)
    if goal.startswith("Select"):
        return do("Click", element("Submit")) if number else do("Select Dropdown Option", 0, goal[7:].split(" from")[0])
    if goal.startswith("Enter"):
        return do("Type", number, quoted[number]) if number < 2 else do("Click", element("Login"))
    return do("Click", element(quoted[0]))


def test_a_scripted_agent_wins_miniwob_and_sees_only_the_current_page(play):
    chosen = miniwob("click-button", "click-link", "choose-list", "login-user")
    episodes = play(chosen, solver, 4)
    assert [(e.reward, e.success, len(e.turns)) for e in episodes] == [(1, 1, 1), (1, 1, 1), (1, 1, 2), (1, 1, 3)]
    _, first, reply, second, _, last = (message["content"] for message in episodes[3].turns[2].observation)
    assert re.fullmatch(r"Task: Enter the username .*\nRound 0\n\(page omitted\)", first)
    assert (reply, second) == (episodes[3].turns[0].reply, "Round 1\n(page omitted)")
    assert re.search(r'<input id="0" data-bbox="\d+,\d+,\d+,\d+" type="text" value="\w+">', last)

    [lost] = play(chosen, [do("Click", 1)], 1)
    assert (lost.reward, pages(lost)) == (0, pages(episodes[0]))  # the same problem, and the wrong button


def test_es_trains_on_miniwob(model_folder, history):
    with contextlib.chdir(ROOT):  # for the preset
        config = esopt.configure("preset=miniwob_easy", f"model.name={model_folder()}", "task.args.problems=1")
    es = replace(config.es, population=2, generations=1)
    esopt.train(replace(config, run_dir="run", es=es, eval=esopt.EvalConfig(1)))
    [line] = history()
    assert (line["stats"]["turns"], line["stats"]["failed_episodes"], line["rewards"]) == (4, 0, [0, 0])


def test_the_page_is_shown_as_a_person_sees_it(play, arena):
    replies = [do("Hover", 1), do("Click", 2), do("Click", 3), do("Scroll Down"), do("Scroll Up"), answer()]
    [episode] = play(arena(task("Look", "/widgets", reference_url="/"), prompt="brief"), replies)
    first, hovered, loaded, checked, down, up = pages(episode)
    assert first == (
        '1 &lt; 2 bold <summary id="0">More</summary> <a id="1" title="a &quot;b&quot;">Menu</a><div id="2">Load</div> '
        'Off <input id="3" type="checkbox" checked="false"> <button id="4">Shadow</button> Under'
    )
    assert "Tip" in hovered and 'checked="true"' in checked and up == checked
    assert "Far below" in down and "bold" not in down
    assert "Loaded" in loaded  # after a timer and a request, and though it moved as the tip closed


@pytest.mark.parametrize(
    ("required", "right", "wrong"),
    [
        ({"exact_match": "Blue Mug"}, "'blue mug'", "a blue mug"),
        ({"must_include": ["mug", "2"]}, "2 of each mug.", "12 of each mug."),
        ({"must_include": "mug"}, "A mug", "g u m"),
        ({"fuzzy_match": ["mug", "jug"]}, "A mug, jug and cup", "A mug"),
        ({"fuzzy_match": "N/A"}, "There is no stock", "A mug"),
        ({"fuzzy_match": "N/A"}, "n/a", ""),
    ],
)
def test_answers_are_checked(site, required, right, wrong):
    judge = Judge(Endpoint(f"{site.url}/v1", "judge", "cache"), 30)
    evaluation = Evaluation(task("Ask", reference_answers=required, string_note="no stock"), None, judge, 0)
    assert evaluation.passed(None, right) and not evaluation.passed(None, wrong)
    assert bool(site.rulings) == ("fuzzy_match" in required and right != "n/a")


def test_a_task_passes_only_with_both_its_answer_and_its_address(play, arena):
    check = {"reference_answers": {"fuzzy_match": ["blue"]}, "reference_url": "__SHOPPING__/search?q=mug"}
    search = do("Search", 0, "mug")
    scripts = {"both": [search, answer("Blue")], "address": [search, answer("Red")], "answer": [answer("Blue")]}
    episodes = play(arena(*(task(goal, **check) for goal in scripts)), lambda goal, number, _: scripts[goal][number])
    assert [episode.success for episode in episodes] == [1, 0, 0]


def test_pages_are_checked_after_a_login_a_new_tab_and_a_form(play, arena, site):
    targets = [
        ("last", "document.querySelector('li').outerText", {"exact_match": "Fine: Five stars"}),
        ("func:reddit_get_post_url('__last_url__')", "", {"must_include": ["<h1>/f/shop/12/ </h1>"]}),
        ("func:shopping_get_latest_order_url()", "document.body.outerText", {"fuzzy_match": ["order_id/7/"]}),
        ("__SHOPPING__/", "func:shopping_get_sku_latest_review_author('A1')", {"exact_match": "Fine"}),
        ("last", "func:shopping_get_sku_latest_review_rating('A1')", {"must_include": ["100"]}),
    ]
    checks = [dict(zip(("url", "locator", "required_contents"), target, strict=True)) for target in targets]
    chosen = arena(task("Review", login=True, program_html=checks))
    assert play(chosen, [answer()])[0].success == 0
    replies = [do("Click", 1), do("Select Dropdown Option", 1, "FIVE"), do("Type", 0, "Fine"), do("Press Enter")]
    [episode] = play(chosen, [*replies, answer()])
    assert (episode.success, site.reviews) == (1, [("Fine", "Five stars")])


def test_limits_end_an_episode_and_it_is_scored_where_it_stands(play, arena, site):
    scripts = {"same": [do("Click", 99)] * 9, "noise": list("abcdefghi"), "long": [do("Click", 4), *"abc"] * 9}
    chosen = arena(*(task(goal, reference_url="__SHOPPING__") for goal in scripts), actions=6)
    episodes = play(chosen, lambda goal, number, page: scripts[goal][number])
    assert [(len(episode.turns), episode.success) for episode in episodes] == [(5, 1), (5, 1), (6, 1)]
    assert "Partner" in pages(episodes[2])[-1] and site.other.requests == []  # that link leads to another server


def test_failures_of_the_site_and_the_judge_are_not_rewards(play, arena, site, tmp_path):
    judged = {"reference_answers": {"fuzzy_match": ["mug"]}}
    chosen = arena(task("site", **judged), task("judge", **judged), task("well", reference_url="__SHOPPING__"))
    site.verdict = 500
    episodes = play(chosen, lambda goal, number, page: do("Click", 2) if goal == "site" else answer("mug"))
    counts = {key: value for key, value in scores.summary(episodes).items() if value}
    assert counts == {"success": 1, "turns": 1, "scored": 1, "lost_site": 1, "lost_judge": 1}
    play.rollout.play = lambda *_: [episodes]
    with pytest.raises(esopt.EsoptError, match="2 of 3 episodes were lost"):
        scores.score(play.rollout, "eval", None, 0, tmp_path / "scores")


def test_the_judge_needs_a_verdict(site, monkeypatch):
    judge = Judge(Endpoint(f"{site.url}/v1", "judge", "cache"), 30)
    verdicts = {"Not incorrect, so: **Correct**": True, "Partly correct": False, "It is not correct.": False}
    for site.verdict, expected in verdicts.items():
        assert judge.accepts("Task", "a", site.verdict) is expected
    site.verdict = "Who can say?"
    with pytest.raises(JudgeFailed, match="no verdict"):
        judge.accepts("Task", "a", "b")
    monkeypatch.setattr(Endpoint, "ask", lambda *_: time.sleep(0.5))
    with pytest.raises(JudgeFailed, match="no answer in"):
        replace(judge, seconds=0.01).accepts("Task", "a", "c")


def test_the_browser_is_reused_and_a_crash_leaves_no_mark(play, worker):
    play(miniwob("click-button"), solver, 1)
    before = browser_of(worker)

    def crashing(goal, number, page):
        if number == 1:
            assert browser_of(worker) == before
            before.kill()
        return solver(goal, number, page)

    [episode] = play(miniwob("login-user"), crashing, 1)
    assert (episode.success, episode.ending) == (1, "done") and browser_of(worker) != before


def test_what_is_wrong_is_said_before_a_model_loads(arena, site, monkeypatch):
    plain, judged = task("a", reference_url="/"), task("a", reference_answers={"fuzzy_match": ["b"]})
    code = {"url": "func:print('a')", "locator": "", "required_contents": {"exact_match": ""}}
    site.verdict = 500
    for tasks, args, message in (
        ([plain, plain | {"sites": ["map"], "start_url": "__GITLAB__"}], {}, "in WA_GITLAB, WA_MAP"),
        ([plain, {"sites": ["shopping"]}], {}, "task 2 of 2: it has no 'intent'"),
        ([task("a", program_html=[code])], {}, "no lookup that we know"),
        ([task("a", reference_answers={"one_of": ["b"]})], {}, "must be among exact_match"),
        ([judged], {"judge": None}, "need a judge"),
        ([judged], {}, "judge does not work"),
        ([plain], {"action": 3}, "no task.args.action"),
    ):
        with pytest.raises(esopt.EsoptError, match=message):
            arena(*tasks, **args)
    monkeypatch.setenv("WA_RESET_COMMAND", "exit 3")
    with pytest.raises(esopt.EsoptError, match="status 3"):
        arena(plain).restore()
    monkeypatch.setenv("WA_SHOPPING", f"{site.url}/busy")
    with pytest.raises(esopt.EsoptError, match=r"do not answer:\s+WA_SHOPPING=.*503"):
        arena(plain)


def test_sites_need_a_reset_command_unless_they_are_said_to_need_none(arena, monkeypatch):
    plain = task("a", reference_url="/")
    monkeypatch.delenv("WA_RESET_COMMAND")
    with pytest.raises(esopt.EsoptError, match="WA_RESET_COMMAND=none"):
        arena(plain)
    monkeypatch.setenv("WA_RESET_COMMAND", "none")
    arena(plain).restore()


def test_training_tasks_do_not_stand_in_for_validation(arena):
    with pytest.raises(esopt.EsoptError, match=r"Give task\.validation"):
        arena(task("a", reference_url="/"), splits=("train", "eval")).held_out_problems("validation", None)


def test_the_base_models_skill_grows_and_validation_picks_it(play, arena, site, tmp_path):
    def script(goal, number, page):
        prompt = play.rollout.engine.prompts[-1]
        return answer("yes" if "Rule 2" in prompt and "Rule 3" not in prompt else "no")

    play(arena(task("Say", reference_answers={"exact_match": "yes"})), script)
    study = Study(skilling=Skilling(steps=3, batch=1, rollouts=1, every=2, seeds=1))
    given = play.rollout, esopt.Config(), study, Endpoint(f"{site.url}/v1", "analyst", "cache"), tmp_path / "skills"
    assert cells.best_skill(*given).text.endswith("- Rule 1.\n- Rule 2.")
    site.requests.clear()
    assert "Rule 2" in cells.best_skill(*given).text and site.requests == []  # a rerun plays nothing again


def test_the_time_limit_frees_a_hung_page_and_nothing_outlives_its_worker(arena, worker, site):
    session = worker.open(arena(task("Spin", "/hang", reference_url="/")).factory(esopt.Problem("eval", 0)), 0)
    session.advance().result()
    processes = started_by(worker)
    scratch = Path(re.search(r"--user-data-dir=(\S+)", " ".join(browser_of(worker).cmdline()))[1]).parent
    hung = session.advance(do("Click", 0), retry=False)
    while "/spinning" not in site.requests and not hung.done():
        time.sleep(0.02)
    worker.hosts[0]._process.send_signal(signal.SIGALRM)  # as at task.timeout
    assert "died" in hung.result().detail
    worker.close(session)

    def alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 30
    while any(map(alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(alive, processes)) and not scratch.exists()


@pytest.mark.slow
def test_a_small_grid_gives_four_rows(site, model_folder, monkeypatch):
    desk = SCALES["desk"]["miniwob_easy"]
    brief = {"es.generations": 1, "es.population": 2, "es.batch": 1, "sampling.max_tokens": 4}
    settings = desk.settings | brief | {"task.args.actions": 2, "task.args.pause": 0}
    monkeypatch.setitem(SCALES, "desk", {"webarena": replace(desk, settings=settings, problems=1, seeds=(0,))})
    here = Path.cwd()
    Path("my tasks.json").write_text(json.dumps([task("Stay", reference_url="__SHOPPING__")]), encoding="utf-8-sig")
    monkeypatch.setenv("WA_RESET_COMMAND", f"echo >> '{here}/resets'")
    given = {"tasks": "webarena", "model": model_folder(), "runs": here, "out": here / "webarena"}
    given |= {"train": here / "my tasks.json", "eval": here / "my tasks.json"}
    given |= {"analyst.url": f"{site.url}/v1", "analyst.model": "big"}
    with monkeypatch.context() as patch:
        patch.chdir(ROOT)
        patch.setattr(sys, "argv", ["", *(f"{key}={value}" for key, value in given.items())])
        run_cells_here(patch)
        main()

    rows = tables.table_4(tables.load(here, "desk", "scores")).rows
    ours = [(row["Method"], row["OSS"], row["Map"]) for row in rows if "(n=" in row["All"]]
    names = ["No Skill", "Trace2Skill (by big)", "Agentic ESOpt + No Skill", "Agentic ESOpt + Trace2Skill (by big)"]
    assert ours == [(name, "100.0 (n=1)", "not run") for name in names]
    assert Path("resets").read_text() == "\n" * 6  # before the two evaluations of training, and the four tests
    assert read_rows(Path("webarena/desk/training.csv"))[1]["dropped_problems"] == "0"
    assert all("Rule 1" in path.read_text() for path in Path("webarena/desk/skills").iterdir())


def test_table_4_says_what_has_not_run():
    rows = [row for row in tables.table_4(pd.DataFrame()).rows if row["Method"] == "Agentic ESOpt + No Skill"]
    assert [(row["Source"], row["All"]) for row in rows] == [("paper", "36.16 ± 0.70"), ("ours", "not run")]
