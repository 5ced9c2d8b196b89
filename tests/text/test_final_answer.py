"""Every grader and parser reads only what follows a model's thinking, whichever family the model is of."""

import json
import random
from types import SimpleNamespace

import pytest

import esopt
from baselines.evolving.skills import read_skill
from esopt.tasks.clues import CluesEnv
from esopt.tasks.sudoku import parse_move
from experiments.es_at_scale.conciseness import Conciseness, ShortQuestion
from experiments.es_at_scale.countdown import EasyCountdown, Puzzle
from experiments.evolving_rl.alfworld import command_of
from experiments.evolving_rl.doors import Door
from experiments.evolving_rl.mind2web import action_of
from experiments.heuristics.prompts import parse as parse_heuristic
from experiments.math_docvqa.grading import anls, math_score
from experiments.math_docvqa.react import action, parse_action
from experiments.skills import Domain, Trace, distil
from experiments.skills.models import Answer
from experiments.skills.patches import parse_patch
from experiments.webarena.actions import Action, parse
from experiments.webarena.judge import Judge

# What a model writes before its thinking, between that and its answer, and after its answer.
FAMILIES = {
    "qwen": ("<think>\n", "\n</think>\n\n", ""),
    "mistral": ("[THINK]", "[/THINK]", ""),
    "gemma": ("<|channel>thought\n", "\n<channel|>", ""),
    "gpt-oss": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>", ""),
    "muse": (" to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>", ""),
    "inkling": ("<|content_thinking|>", "<|end_message|><|message_model|><|content_text|>", "<|end_message|>"),
    "cohere": ("<|START_THINKING|>", "<|END_THINKING|><|START_RESPONSE|>", "<|END_RESPONSE|>"),
}
CLICK, EXIT = 'do(action="Click", element="7")', 'exit(message="5")'


def follows_the_clue(reply):
    environment = CluesEnv(1, ["hall", "mill"])
    environment.reset(0)
    environment.place = "hall"
    return environment.step(reply)[1]


def ruling(reply):
    try:
        return Judge(SimpleNamespace(ask=lambda *_: [Answer(reply)]), 60).accepts("task", "reference", "answer")
    except ConnectionError:
        return None


def patch(heading):
    return json.dumps({"edits": [{"op": "add_section", "target_section": heading, "content": "- Do."}]})


def edits(reply):
    try:
        return parse_patch(reply)
    except ValueError:
        return None


def fenced(code):
    return f"```python\n{code}\n```"


# Each reader, with two answers that it tells apart.
READERS = {
    "clues": (follows_the_clue, "go hall", "go mill"),
    "sudoku": (parse_move, "set 1 2 3", "set 4 5 6"),
    "math": (lambda reply: math_score(reply, "12"), "\\boxed{12}", "Answer: 13"),
    "docvqa": (lambda reply: anls(reply, ["Oslo"]), "Oslo", "Answer: Lima"),
    "react": (parse_action, action("ls"), action("pwd")),
    "webarena": (parse, EXIT, CLICK),
    "judge": (ruling, "correct", "incorrect"),
    "easy_countdown": (lambda reply: EasyCountdown.grade(None, Puzzle((1, 2), 3), reply), "1 + 2", "1 - 2"),
    "conciseness": (lambda reply: Conciseness.grade(None, ShortQuestion("", "Oslo"), reply), "Oslo", "Bergen"),
    "heuristics": (parse_heuristic, fenced("def f(): return 1"), "def f(): return 2"),
    "alfworld": (command_of, "<action>look</action>", "go to desk 1"),
    "mind2web": (action_of, '{"op": "CLICK", "ref": "e1"}', '{"op": "CLICK", "ref": "e2"}'),
    "doors": (lambda reply: Door("inn", "back", "red").step(reply)[1], "red", "blue"),
    "patches": (edits, patch("A"), patch("B")),
    "skills": (read_skill, '{"name": "a", "description": "b", "metadata": "c"}', '{"name": "d", "description": "e"}'),
}


@pytest.mark.parametrize("name", READERS)
def test_thinking_changes_nothing_that_is_read(name):
    read, one, other = READERS[name]
    assert read(one) != read(other)
    for opening, closing, end in FAMILIES.values():
        for draft, answer in ((one, other), (other, one)):
            assert read(f"{opening}{draft}{closing}{answer}{end}") == read(answer)
            assert read(f"{draft}{closing}{answer}{end}") == read(answer)  # the prompt opened the block
            assert read(f"{opening}\n{draft}\nNo, wait") == read("")


def test_a_reply_cut_off_anywhere_shows_none_of_its_thinking():
    generator = random.Random(0)
    for opening, closing, end in FAMILIES.values():
        foreign = [marker for marker in ("</think>", "[/THINK]", "<channel|>") if marker not in closing]
        for _ in range(20):
            thinking = "".join(generator.choices(["secret", " ", "\n", "<", opening, *foreign], k=8))
            answer = "A" + "".join(generator.choices(["b", " ", "\n", "<", "|", "think"], k=8))
            reply = f"{opening}{thinking}{closing}{answer}{end}"
            assert esopt.final_answer(reply) == answer == esopt.final_answer(answer)
            assert not any("secret" in esopt.final_answer(reply[:length]) for length in range(len(reply)))


def test_the_opening_that_a_prompt_leaves_unclosed_marks_a_reply_as_thinking():
    from esopt.text.thinking import unclosed_opening

    for opening, closing, _ in FAMILIES.values():
        marker = unclosed_opening(f"assistant\n{opening}")
        assert (esopt.final_answer(f"{marker}12"), esopt.final_answer(f"{marker}12{closing}13")) == ("", "13")
        assert unclosed_opening(opening + closing) == ""


def test_a_marker_in_quotes_is_text():
    for marker in ("<think>", "</think>"):
        assert parse(f'do(action="Type", element="2", argument="{marker}")') == Action("Type", 2, marker)


@pytest.mark.parametrize(
    "reply",
    [
        "[THINK]\\boxed{12}? No, that is wrong, so",
        "\\boxed{12}\n<think>No, that is wrong, so",
        "\\boxed{12} is wrong. It is \\boxed{1",
        "\\boxed{12} is wrong. It is \\boxed{\\frac{1}{",
        "Final answer: \\boxed{12}\nNo, it is \\boxed",
        "Final answer: 12\nNo, it is \\boxed{13}",
        "Final answer: \\boxed{12",
    ],
)
def test_a_withdrawn_box_scores_nothing(reply):
    assert math_score(reply, "12") == 0


@pytest.mark.parametrize(
    "reply",
    [
        f"<think>I could {EXIT}</think>{CLICK}",
        f"# Not {EXIT} yet.\n{CLICK}",
        f"{CLICK}  # and then {EXIT}",
        f"The page says '{EXIT}', which I ignore: {CLICK}",
        f"I'll {EXIT} later.\n`{CLICK}`",
        f"Action: {CLICK}\nAfter that I will {EXIT}.",
        f"{EXIT}\nNo, wait.\n{CLICK}",
        f"It's order #12, so {CLICK}",
    ],
)
def test_an_exit_that_is_only_mentioned_ends_nothing(reply):
    assert parse(reply) == Action("Click", 7)


@pytest.mark.parametrize(
    ("name", "reply", "meant"),
    [
        ("webarena", f'{EXIT}\nNo:\ndo(action="Cli', ""),
        ("webarena", 'do(action="Type", element="2", argument="exit()', ""),
        ("sudoku", "# set 1 1 1 would clash\nset 4 5 6", "set 4 5 6"),
        ("react", f"# {action('rm a')}\n{action('ls')}", action("ls")),
        ("react", f"I ran `{action('rm a')}` before.\n### {action('ls')}", action("ls")),
        ("alfworld", "<reasoning>Not <action>look</action>.</reasoning><action>go</action>", "go"),
        ("alfworld", "# <action>look</action>\n<action>go</action>", "go"),
        ("mind2web", '{"op": "CLICK", "ref": "e1"} No: {"op": "CLICK", "re', ""),
        ("mind2web", '{"op": "TYPE", "not": {"op": "CLICK"}}\n# {"op": "SELECT"}', '{"op": "TYPE"}'),
        ("patches", f"{patch('A')}\nOn second thought: {patch('B')}", patch("B")),
        ("judge", "It is incorrect, for the correct answer is 5.", "incorrect"),
    ],
)
def test_comments_quotations_and_withdrawn_answers_do_not_count(name, reply, meant):
    read = READERS[name][0]
    assert read(reply) == read(meant)


def test_a_heuristic_is_the_whole_program_that_the_reply_ends_on():
    draft, program = "def f():\n    return {1}", 'def f():\n    return g("```")'
    assert parse_heuristic(f"<think>{fenced(draft)}</think>{{Idea.}}\n{fenced(program)}") == ("Idea.", program)
    program = program.replace("f()", "f_v2()")
    helper = "import math\ndef g(text): return math.pi"
    blocks = (draft, helper, program, "def demo(): print(f())\ndemo()")
    assert parse_heuristic("Idea.\n" + "\nThen:\n".join(map(fenced, blocks)), "f") == (
        "Idea.",
        f"{helper}\n\n{program}",
    )


def test_the_analyst_is_read_across_replies_that_each_begin_by_thinking():
    replies = [
        Answer("<think>\n## Lesson: draft\nGive up.", cut_off=True),
        Answer("<think>\n## Lesson: draft\nGive up.\n</think>\n## Lesson: kept\nChe", cut_off=True),
        Answer("<think>Where was I?</think>ck."),
        Answer(f"<think>{patch('Draft')}</think>{patch('Kept')}"),
    ]
    asked = []
    analyst = SimpleNamespace(ask=lambda prompts, seed: [asked.append(p) or replies.pop(0) for p in prompts])
    skill = distil([Trace(0, 0, 0.0, 0.0, "done", [("a", "b")])], Domain("count"), analyst)
    assert "Kept" in skill.text and "Draft" not in skill.text
    assert asked[0] == asked[1] and "Check." in str(asked[-1]) and "Give up" not in str(asked[-1])
