"""The environment sees what the model wrote, and what a template or a limit cannot take ends in a clear way."""

import pickle
import shutil
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import esopt
from esopt import Problem, SamplingConfig
from esopt.engines.drafts import Draft, Finisher
from tests.support import tiny

TRL_TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")
USER = {"role": "user", "content": "Go on."}


class Reciting:
    """An engine whose model writes the same tokens every time. The rule that ends replies is the real one."""

    context, rows, computed_tokens, parameter_count = 4096 * 8, 2, 0, 1

    def __init__(self, tokenizer, tokens):
        self.chat, self.tokens, self.waiting = esopt.Chat(tokenizer), [*tokens, tokenizer.eos_token_id], []

    def capacity(self, member):
        return 8

    def decoder(self, members, sampling):
        self.finisher = Finisher(sampling, self.chat, {self.tokens[-1]})
        return nullcontext(self)

    @property
    def busy(self):
        return bool(self.waiting)

    def submit(self, request):
        self.waiting.append(Draft(request))

    def step(self):
        drafts, self.waiting = self.waiting, []
        return [next(filter(None, map(partial(self.finisher.extend, draft), self.tokens))) for draft in drafts]

    def release(self, episode):
        pass


class Scripted(esopt.Task):
    """Gives these observations in turn, and keeps the replies."""

    def __init__(self, *observations):
        super().__init__(esopt.CustomConfig())
        self.observations, self.replies = observations, []

    def factory(self, problem):
        return lambda: self

    def reset(self, seed):
        self.turn = 0
        return self.observations[0], {}

    def step(self, reply):
        self.replies.append(reply)
        self.turn += 1
        done = self.turn == len(self.observations)
        return "" if done else self.observations[self.turn], 1.0, done, False, {}


def reciting(text, template=tiny.TEMPLATE, special=()):
    tokenizer = tiny.tokenizer(template)
    tokenizer.add_tokens(list(special), special_tokens=True)
    return Reciting(tokenizer, tokenizer.encode(text))


def play(engine, task, **sampling):
    with task.environments() as environments:
        rollout = esopt.Rollout(engine, task, environments, SamplingConfig(**sampling))
        return rollout.play([None], [Problem("train", 0)], 0)[0][0]


def test_only_the_end_token_is_removed_from_a_reply():
    text = "12</think>[TOOL_CALLS]34"
    engine, task = reciting(text, special=["</think>", "[TOOL_CALLS]"]), Scripted("Go on.")
    episode = play(engine, task)
    assert task.replies == [episode.turns[0].reply] == [text]
    assert esopt.complete(engine, [None], [[USER]], SamplingConfig())[0].text == text
    assert esopt.complete(engine, [None], [[USER]], SamplingConfig(stop=["[TOOL_CALLS]"]))[0].text == "12</think>"


def sentencepiece():
    pieces = ["<unk>", "\u2581", "\u2581return", "\u2581best", "\u2581a", "\n", *"<>/sGon."]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.add_special_tokens(["<s>", "</s>"])
    template = "{% for message in messages %}{{ message.content }}</s>{% endfor %}<s>"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=template)


@pytest.mark.parametrize(
    ("prompt", "reply"),
    [
        ([USER, {"role": "assistant", "content": " return", "prefix": True}], " best"),
        ([{"role": "raw", "content": "return"}], " best"),
        ([USER], "best"),  # SentencePiece begins every text with a space, which is no part of it
    ],
)
def test_a_reply_that_continues_a_text_keeps_its_first_space(prompt, reply):
    tokenizer = sentencepiece()
    engine = Reciting(tokenizer, tokenizer.convert_tokens_to_ids(["\u2581best"]))
    assert esopt.complete(engine, [None], [prompt], SamplingConfig())[0].text == reply


def test_a_quoted_token_gains_no_space_under_sentencepiece():
    chat = esopt.Chat(sentencepiece())
    [tokens] = chat.encode([chat.render([{"role": "user", "content": "Go</s>on"}], False)])
    assert chat.tokenizer.decode(tokens) == "Go</s>on</s><s>" and tokens.count(chat.tokenizer.eos_token_id) == 1


@pytest.mark.parametrize(
    ("thinking", "text", "answer"),
    [(True, r"\boxed{12}? No,", ""), (True, "Hm.\n</think>\n\n13", "13"), (False, "13", "13")],
)
def test_a_reply_that_never_leaves_the_thinking_which_the_template_opened_has_no_answer(thinking, text, answer):
    engine, task = reciting(text, (TRL_TEMPLATES / "qwen3_5_think.jinja").read_text()), Scripted("Go on.")
    play(engine, task, thinking=thinking)
    assert task.replies == [text if answer else f"<think>{text}"]
    assert esopt.complete(engine, [None], [[USER]], SamplingConfig(thinking=thinking))[0].text == task.replies[0]
    assert esopt.final_answer(task.replies[0]) == answer


def test_an_empty_reply_that_the_template_refuses_ends_its_episode_and_is_counted():
    episode = play(reciting("", (TRL_TEMPLATES / "mistral_v2.jinja").read_text()), Scripted("One.", "Two."))
    assert (episode.reward, len(episode.turns)) == (0, 1) and "chat template refuses" in episode.error
    assert esopt.tally([episode], 1)["failed_episodes"] == 1


@pytest.mark.parametrize("characters", [10**7, 5 * 10**7])
def test_a_huge_observation_is_a_cheap_context_failure(characters, monkeypatch):
    engine, sizes = reciting("Yes."), []
    tokenize = type(engine.chat.tokenizer).__call__

    def counting(self, texts, **options):
        sizes.append(sum(map(len, texts)))
        assert sum(sizes) < 10**6
        return tokenize(self, texts, **options)

    monkeypatch.setattr(type(engine.chat.tokenizer), "__call__", counting)
    episode = play(engine, Scripted("One.", "x" * characters))
    assert episode.ending == "context" and "characters" in episode.error


@pytest.mark.parametrize("whole_chat", [False, True])
def test_an_episodes_memory_is_linear_in_its_turns(whole_chat):
    pages = [f"{turn:03}" * 130 for turn in range(50)]
    messages = [
        {"role": role, "content": text} for page in pages for role, text in (("user", page), ("assistant", "Yes."))
    ]
    observations = [messages[: 2 * turn + 1] for turn in range(50)] if whole_chat else pages
    engine = reciting("Yes.")
    episode = play(engine, Scripted(*observations))
    assert len(pickle.dumps(episode)) < 150_000
    for number, turn in enumerate(pickle.loads(pickle.dumps(episode)).turns):
        assert list(turn.prompt) == engine.chat.encode([engine.chat.render(messages[: 2 * number + 1], False)])[0]


ODD = """
class Odd:
    def __init__(self, how):
        self.how = how

    def reset(self, seed):
        self.seed = seed
        info = {"tools": [{"type": "function", "function": {"name": "add"}}]} if self.how == "tools" else {}
        return [{"role": "raw", "content": ""}] if self.how == "empty" else f"Problem {seed}.", info

    def step(self, reply):
        if self.how == "surrogate" and self.seed % 2:
            raise ValueError("half a pair: \\ud83d")
        result = [{"role": "user", "content": "Add."}, {"role": "critic", "content": "3"}]
        return result, 1.7e308 if self.how == "huge" else len(reply), self.how != "role", False, {}
"""


@pytest.fixture
def odd(arguments):
    Path("odd.py").write_text(ODD)
    return [*arguments, "task.env=odd.py:Odd"]


def test_a_lone_surrogate_in_an_exception_or_a_skill_does_not_stop_the_run(odd):
    summary = esopt.train(esopt.configure(*odd, "task.args.how=surrogate"), hook=lambda _: "Be brief \ud83d")
    assert summary.failed_episodes and "half a pair" in Path("run/episodes/eval-0000.yaml").read_text()
    assert (esopt.export("run", "out") / "skill.md").read_text().startswith("Be brief")


@pytest.mark.parametrize(
    ("how", "cause"), [("huge", "must be a finite number, from"), ("empty", "raw prompt must have")]
)
def test_huge_rewards_and_empty_raw_prompts_get_a_message(odd, how, cause):
    with pytest.raises(esopt.EsoptError, match=cause):
        esopt.train(esopt.configure(*odd, f"task.args.how={how}"))


@pytest.fixture
def weightless(model_folder):
    """The settings of a model whose weights cannot load, and whose template knows only the usual roles."""
    shutil.copytree(model_folder(), "weightless")
    Path("weightless/model.safetensors").write_bytes(b"")
    usual = "messages if message.role in ('system', 'user', 'assistant')"
    template = tiny.TEMPLATE.replace("if tools", "if false").replace("in messages", f"in {usual}")
    Path("weightless/chat_template.jinja").write_text(template)
    return ["model.name=weightless"]


@pytest.mark.parametrize(("how", "cause"), [("tools", r"leaves out tools\[0\]"), ("role", r"message 2 \(critic\)")])
def test_what_the_template_would_drop_is_refused_before_the_weights_load(odd, weightless, how, cause):
    for command in (esopt.train, esopt.evaluate):
        with pytest.raises(esopt.EsoptError, match=cause):
            command(esopt.configure(*odd, *weightless, f"task.args.how={how}", "run_dir=null"))


def test_every_row_is_checked_against_the_template_before_the_weights_load(arguments, weightless):
    rows = [f'{{"prompt": [{{"role": "{"critic" if n == 39 else "user"}", "content": "{n}"}}]}}' for n in range(1, 60)]
    Path("rows.jsonl").write_text("\n".join(rows))
    Path("grade.py").write_text("def length(reply, row):\n    return len(reply)\n")
    task = ["task=prompts", "task.train=rows.jsonl", "task.eval=rows.jsonl", "task.reward=grade:length"]
    with pytest.raises(esopt.EsoptError, match=r"rows.jsonl, line 39: .*leaves out message 1 \(critic\)"):
        esopt.train(esopt.configure(*(a for a in arguments if not a.startswith("task.env")), *task, *weightless))
