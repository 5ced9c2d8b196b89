import json
import pickle
import random
import re
import sys
import threading
import traceback
from collections import Counter
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import esopt
from esopt import EsoptError
from esopt.tasks.episode import Episode, Turn
from experiments.command import ROOT
from experiments.skills import (
    CoEvolution,
    Domain,
    Endpoint,
    LocalModel,
    Skill,
    Trace,
    distil,
    read_traces,
    select,
    traces_of,
)
from experiments.skills.__main__ import main
from experiments.skills.patches import apply, parse_patch, shorten
from experiments.skills.traces import render

KEY = "sk-test-0123456789"
DOMAIN = Domain("sort letters", "# Skill\n\n## Rules\n- Be brief.")
STAGES = {"This attempt": "analyse", "Propose": "propose", "Merge": "merge", "This edit": "anchor", "This skill": "cap"}


def trace(problem, reward=0.0, generation=0, ending="done", reply="no"):
    return Trace(problem, generation, reward, None, ending, [(f"question {problem}", reply)])


def ask(model, *texts):
    return [answer.text for answer in model.ask([[{"role": "user", "content": text}] for text in texts])]


def analyst(stage, messages):
    """A competent analyst, with the usual habit of single backslashes in JSON."""
    material = messages[1]["content"]
    if stage == "analyse":
        name = (re.findall(r"question (\d+)", material) or ["x"])[0]
        return f"## Cause\nHaste.\n\n## Lesson: care\nRule {name}."
    if stage == "cap":
        return "# Short\n- One rule."
    rules = dict.fromkeys(re.findall(r"Rule (\w+)", material.partition("</skill>")[2]))
    edit = (
        r'{"op": "append_to_section", "target_section": "## Rules", "content": "- Rule %s: \boxed{\frac12 \times \pi}"}'
    )
    return f'Here it is.\n```json\n{{"reasoning": "r", "edits": [{", ".join(edit % rule for rule in rules)}]}}\n```'


@pytest.fixture
def server():
    """`behave(stage, messages)` gives text, (text, finish reason), or (status, raw body)."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            first = request["messages"][0]["content"]
            stage = next((name for start, name in STAGES.items() if f"\n\n{start}" in first), "other")
            made.calls.append((stage, request, self.headers))
            result = made.behave(stage, request["messages"])
            text, reason = result if isinstance(result, tuple) else (result, "stop")
            completion = {"choices": [{"message": {"role": "assistant", "content": text}, "finish_reason": reason}]}
            status, body = (text, reason) if isinstance(text, int) else (200, json.dumps(completion))
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as made:
        made.calls, made.behave, made.url = [], analyst, f"http://127.0.0.1:{made.server_port}/v1"
        made.endpoint = Endpoint(made.url, "analyst", "cache")
        made.stages = lambda: Counter(stage for stage, *_ in made.calls)
        threading.Thread(target=made.serve_forever, args=[0.01], daemon=True).start()
        yield made
        made.shutdown()


def rule(name):
    return rf"- Rule {name}: \boxed{{\frac12 \times \pi}}"


def test_every_lesson_arrives_through_the_tree_and_a_rerun_is_free(server):
    traces = [trace(problem, reward) for problem in range(27) for reward in (0, 1)]
    skill = distil(traces, DOMAIN, server.endpoint)
    assert skill.text == "\n".join([DOMAIN.start, *map(rule, range(27))])
    assert server.stages() == {"analyse": 54, "propose": 27, "merge": 6 + 1 + 1}
    assert not any("prefix" in message for _, request, _ in server.calls for message in request["messages"])

    server.calls.clear()
    assert distil(traces, DOMAIN, pickle.loads(pickle.dumps(server.endpoint))) == skill and not server.calls
    distil(traces[:1], DOMAIN, server.endpoint, seed=9)
    assert server.stages() == {"analyse": 1, "propose": 1}


def test_rate_limits_and_malformed_replies_change_nothing(server):
    troubles = [(429, "{}"), (503, "{}"), (200, "<html>"), (200, '{"choices": []}')]
    tries = Counter()

    def troubled(stage, messages):
        tries[str(messages)] += 1
        whole = analyst(stage, messages)
        if tries[str(messages)] <= len(troubles):
            return troubles[tries[str(messages)] - 1]
        if len(messages) == 2:
            return None if stage == "analyse" else '{"edits": "soon"}'
        return whole[40:] if "cut off" in messages[-1]["content"] else (whole[:40], "length")

    server.behave = troubled
    skill = distil([trace(0), trace(1)], DOMAIN, server.endpoint)
    assert skill.text == "\n".join([DOMAIN.start, rule(0), rule(1)])


def test_what_never_parses_is_counted_and_a_failed_merge_loses_nothing(server):
    def poor(stage, messages):
        if "question 0" in messages[1]["content"]:
            return 400, '{"error": {"message": "This exceeds the maximum context length."}}'
        return "Sorry." if stage == "merge" or "Rule 1" in messages[1]["content"] else analyst(stage, messages)

    server.behave = poor
    skill = distil([trace(problem) for problem in range(9)], DOMAIN, server.endpoint, retries=1)
    assert skill.text == "\n".join([DOMAIN.start, *map(rule, range(2, 9))])
    assert [skill.counts[name] for name in ("prompts_too_long", "reports_lost", "patches_lost")] == [1, 1, 1]


def test_anchors_are_repaired_and_the_cap_holds_whatever_the_analyst_does(server):
    traces, domain = [trace(problem) for problem in range(8)], replace(DOMAIN, max_lines=6)
    server.behave = lambda stage, messages: analyst(stage, messages).replace(
        "## Rules", "## Rulez", 2 * (stage == "merge")
    )
    skill = distil(traces, domain, server.endpoint)
    assert skill.text == "# Short\n- One rule." and server.stages()["anchor"] == 2
    assert all(rule(problem) in skill.uncapped for problem in range(8))

    server.behave = lambda stage, messages: "# Long" + "\n- x" * 9 if stage == "cap" else analyst(stage, messages)
    skill = distil(traces, domain, replace(server.endpoint, cache="other"))
    assert skill.text.splitlines() == ["# Skill", "## Rules", "- Be brief.", *map(rule, range(3))]
    assert "it has 10 lines" in server.calls[-1][1]["messages"][-1]["content"]


def test_calls_overlap_and_an_outage_keeps_what_was_paid_for(server):
    together = threading.Barrier(3)

    def down_for_one(stage, messages):
        together.wait(30)
        return (500, "{}") if messages[0]["content"] == "b" else "yes"

    server.behave = down_for_one
    with pytest.raises(ConnectionError):
        ask(replace(server.endpoint, retries=0), "a", "b", "c", "a")
    server.behave = lambda *_: "again"
    assert ask(server.endpoint, "a", "b", "c", "a") == ["yes", "again", "yes", "yes"] and len(server.calls) == 4
    assert ask(replace(server.endpoint, options={"temperature": 0}), "a") == ["again"]
    assert server.calls[-1][1]["temperature"] == 0


def test_a_key_goes_to_the_server_when_named_and_nowhere_else(server, monkeypatch):
    for variable in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(variable, KEY)
    server.behave = lambda *_: "hello"
    ask(server.endpoint, "a")
    assert KEY not in str(server.calls[-1][2]) and "Authorization" not in server.calls[-1][2]

    keyed = replace(server.endpoint, key_variable="OPENAI_API_KEY")
    server.behave = lambda *_: f"your key is {KEY}"
    ask(keyed, "b")
    assert server.calls[-1][2]["Authorization"] == f"Bearer {KEY}"
    server.behave = lambda *_: (401, json.dumps({"error": {"message": f"Incorrect key {KEY}"}}))
    shown = [repr(keyed), str(pickle.dumps(keyed)), *(file.read_text() for file in Path("cache").iterdir())]
    for mistake in (
        lambda: ask(keyed, "c"),
        lambda: replace(keyed, key_variable=KEY),
        lambda: replace(keyed, url=f"{server.url}?key={KEY}"),
        lambda: replace(keyed, url=""),
    ):
        with pytest.raises(EsoptError) as caught:
            mistake()
        shown += traceback.format_exception(caught.value)
    assert "Incorrect key [key]" in str(shown) and KEY not in str(shown)


def test_stored_files_have_a_version(server):
    Path("old.json").write_text('{"format": 1, "text": "# A", "uncapped": "# A\\n- b", "counts": {"edits": 1}}')
    (skill := Skill.load("old.json")).save("new.json")
    assert Skill.load("new.json") == skill == Skill("# A", "# A\n- b", {"edits": 1})
    server.behave = lambda *_: "hello"
    ask(server.endpoint, "a")
    [entry] = Path("cache").iterdir()
    for content, message in (('{"format": 2}', "format 2"), ("{", "damaged")):
        entry.write_text(content)
        with pytest.raises(EsoptError, match=message):
            ask(server.endpoint, "a")


@pytest.mark.parametrize(
    "text",
    [r"\boxed{\frac{a}{b}} \times \theta \neq \rho \right) \sqrt{2} \( \underline{x} \text{y}", 'a\nb\tc\ne.g. "é" d'],
)
def test_latex_survives_whether_or_not_it_was_escaped(text):
    edit = {"op": "add_section", "target_section": "A", "content": text}
    proper = json.dumps({"edits": [edit]})
    careless = proper.replace("\\\\", "\\")
    for reply in (proper, careless, f"Use {{x}}:\n{careless} Done {{y}}", careless.replace("}]}", "},]}")):
        assert parse_patch(reply) == [edit]


SKILL = "# T\n\n## A\n- one\n```\n# code\n```\n\n### Sub\n- two\n\n## B\n- one"


@pytest.mark.parametrize(
    ("edit", "old", "new"),
    [
        ({"op": "append_to_section", "target_section": "## A"}, "- two", "- two\nX"),
        ({"op": "append_to_section", "target_section": "b"}, "B\n- one", "B\n- one\nX"),
        ({"op": "insert_after", "target_text": "on"}, "A\n- one", "A\n- one\nX"),
        ({"op": "insert_before", "target_text": "one", "target_section": "## B"}, "B\n", "B\nX\n"),
        ({"op": "replace_in_section", "old_text": "one", "target_section": "## B"}, "B\n- one", "B\n- X"),
        ({"op": "add_section", "target_section": "C", "after_section": "## A"}, "- two", "- two\n\n## C\nX"),
        ({"op": "add_section", "target_section": "### C"}, "B\n- one", "B\n- one\n\n### C\nX"),
        ({"op": "add_section", "target_section": "## B"}, "B\n- one", "B\n- one\nX"),
        ({"op": "delete_section", "target_section": "### Sub"}, "### Sub\n- two\n\n", ""),
        ({"op": "delete_section", "target_section": "# code"}, None, None),
        ({"op": "insert_after", "target_text": "two", "target_section": "## B"}, None, None),
    ],
)
def test_edits(edit, old, new):
    assert apply(SKILL, edit | {"content": "X"}) == (old and SKILL.replace(old, new))


def test_shortening_fits_keeps_order_and_never_splits_a_listing():
    generator = random.Random(0)
    for _ in range(200):
        blocks = generator.choices(["## H", "- rule", "- rule", "", "```\n# a\nb\n```"], k=generator.randrange(30))
        skill, limit = "\n".join(["# T", *blocks]), generator.randint(2, 20)
        short, lines = shorten(skill, limit).splitlines(), iter(skill.splitlines())
        assert short[0] == "# T" and len(short) <= limit and short.count("```") % 2 == 0
        assert all(line in lines for line in short)


def test_selection():
    early = [trace(0, 1, 1), trace(1, 0, 1), trace(2, 1, 1)]
    late = [trace(0, 0, 2, "machinery"), trace(0, 0.5, 2), trace(0, 0, 2), trace(3, 1, 2), trace(3, 0, 2)]
    assert select(early + late, DOMAIN) == [late[1], early[1], early[2], late[4], late[3]]
    assert select(early + late, DOMAIN, problems=2) == [late[1], late[4], late[3]]
    assert select(early + late, replace(DOMAIN, successes=False)) == [late[1], early[1], late[4]]


def test_a_trace_shows_the_last_turn_and_only_training_episodes_make_one():
    first = [{"role": "system", "content": "rules"}, {"role": "user", "content": "task"}]
    episode = Episode(0, esopt.Problem("train", 7), 0, [Turn(first, [], reply="act"), Turn("x" * 99, [], reply="end")])
    domain = replace(DOMAIN, max_observation=5, notes=lambda trace: {"Gold": trace.problem})
    text = render(traces_of([[episode]])[0], domain)
    assert re.search(r"(?s)failure.*Gold: 7.*rules.*task.*act.*Seen: xxxxx \[cut\]\nAgent: end$", text)
    with pytest.raises(EsoptError, match="training problems only"):
        traces_of([[replace(episode, problem=esopt.Problem("eval", 7))]])


def test_the_local_model_as_analyst(load, monkeypatch):
    engine = load()
    model = LocalModel(engine, "cache", esopt.SamplingConfig(max_tokens=6))
    traces = [trace(0), trace(1, reply="long" * 2000)]
    skill = distil(traces, DOMAIN, model, retries=1)
    assert skill.text == DOMAIN.start and skill.counts["prompts_too_long"] == 1  # random weights teach nothing
    replies = [json.loads(file.read_text())["text"] for file in Path("cache").iterdir()]
    assert len(replies) >= 2 and any(reply.startswith("## Cause\n") for reply in replies)

    before = model.identity()
    with monkeypatch.context() as patched:
        patched.setattr(engine, "decoder", None)
        assert distil(traces, DOMAIN, model, retries=1) == skill
    es = esopt.ES(esopt.ESConfig(population=2), engine.parameter_count)
    es.ask()
    engine.apply(es.tell([0, 1]))
    assert model.identity() != before


def test_both_compositions(server, train, history, monkeypatch, capsys):
    shown = []

    def hook(generation):
        shown.append((generation.skill, traces_of(generation.episodes, generation.number)))
        return CoEvolution(DOMAIN, "skills", server.endpoint)(generation)

    train("log.episodes=-1", hook=hook)
    skill = Skill.load("skills/0001.json")
    assert rule("x") in skill.text and [line.get("skill") for line in history()] == [skill.prompt, None]
    assert [seen for seen, _ in shown] == ["", skill.prompt]
    assert (
        rule("x") in [request for stage, request, _ in server.calls if stage == "propose"][-1]["messages"][1]["content"]
    )

    assert list(read_traces("run")) == [trace for _, traces in shown for trace in traces]
    command = ["skills", "run_dir=run", "job=sort letters", f"analyst.url={server.url}", "analyst.model=analyst"]
    monkeypatch.setattr(sys, "argv", command)
    capsys.readouterr()
    main()
    assert capsys.readouterr().out == f"{Skill.load('run/skills/skill.json').prompt}\n"
    cached = len(list(Path("run/skills/cache").iterdir()))
    monkeypatch.setattr(sys, "argv", [*command[:3], "problems=1", "max_tokens=2"])  # its own analyst, and a poor one
    with pytest.raises(esopt.EsoptError, match="no usable edit"):
        main()
    assert (
        len(list(Path("run/skills/cache").iterdir())) > cached and Skill.load("run/skills/skill.json").counts["edits"]
    )
    with pytest.raises(EsoptError, match=r"log\.episodes=-1"):
        list(read_traces("elsewhere"))


def test_the_manual(server, model_folder, history, monkeypatch):
    monkeypatch.setattr("esopt.engines.model_files.locate", lambda *_: (Path(model_folder()), None))
    [example] = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/skills.md").read_text())
    exec(example.replace("http://localhost:8000/v1", server.url), names := {})
    assert rule("x") in names["skill"].text and history("runs/both")[0]["skill"] == names["skill"].prompt
    with esopt.playing(esopt.configure("run_dir=runs/plain", f"skill={names['skill'].prompt}"), "last") as (rollout, _):
        assert rollout.skill == names["skill"].prompt
