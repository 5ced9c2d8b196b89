"""The engine on a real vLLM, against the engine on transformers."""

import random
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import esopt
from esopt import ES, EsoptError, SamplingConfig, Update
from esopt.config import QUICKSTART_MODEL
from esopt.engines import Request
from esopt.es.weights import Weights
from esopt.rollout import answer
from esopt.training.drift import Drift
from tests.support import tiny
from tests.support.adapters import save_adapter
from tests.support.reference import model_of
from tests.support.runs import VARIANTS

pytestmark = pytest.mark.vllm

GREEDY = SamplingConfig(temperature=0, max_tokens=4)
VLLM = ["engine=vllm", "vllm.max_model_len=1024", "batch.cache_gb=0.25", "batch.rows=8"]
if not torch.cuda.is_available():
    VLLM.append("vllm.enforce_eager=true")  # compiling for a CPU takes minutes
# Heads of a size that vLLM has kernels for. The vocabulary of 258 gets padded.
WIDE = tiny.SIZES | {"hidden_size": 256, "intermediate_size": 96}


@pytest.fixture(autouse=True)
def many_compilations():
    """vLLM compiles its log-probabilities anew for each dtype and size, and these tests have more than any one run."""
    with torch._dynamo.config.patch(recompile_limit=64):
        yield


@pytest.fixture(scope="module")
def wide_folder(tmp_path_factory):
    def folder(architecture, **settings):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(architecture, **WIDE | settings, initializer_range=0.1)
        path = tmp_path_factory.mktemp(architecture)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(path)
        tiny.tokenizer().save_pretrained(path)
        return path

    return folder


def engines(name, *more):
    config = esopt.configure(f"model.name={name}", "model.dtype=float32", *VLLM, *more)
    return esopt.load_engine(config), esopt.load_engine(config.model)


def members(engine, noise, sigma):
    return ES(esopt.ESConfig(population=2, sigma=sigma, noise=noise), engine.parameter_count).ask()


def held(engine):
    """A hash of every byte of the tensors that vLLM computes with."""
    return Weights(dict(engine.llm.model_executor.driver_worker.get_model().named_parameters()), Path()).fingerprint()


@pytest.fixture
def disagreement(monkeypatch, seen):
    """The largest difference between the engines in the log-probabilities of each token's five likeliest."""
    from vllm import SamplingParams

    monkeypatch.setattr("esopt.engines.vllm.decoder.SamplingParams", partial(SamplingParams, logprobs=5))

    def compare(vllm, plain, member, prompt, other=...):
        vllm.capacity(member)  # which may try out adapters first
        outputs, step = [], vllm.llm.step
        with monkeypatch.context() as patch:
            patch.setattr(vllm.llm, "step", lambda: [outputs.append(output) or output for output in step()])
            answer(vllm, [member], [Request(0, 0, prompt, 4, 0)], GREEDY)
        seen.clear()
        answer(plain, [member if other is ... else other], [Request(0, 0, prompt, 4, 0)], GREEDY)
        tops = [top for output in outputs for top in output.outputs[0].logprobs]
        assert tops
        return max(
            abs(logits.log_softmax(-1)[token] - found.logprob)
            for top, (_, _, logits) in zip(tops, seen, strict=other is ...)
            for token, found in top.items()
        )

    return compare


@pytest.fixture
def batch_error(monkeypatch):
    """Members play two turns in one batch. Returns the worst log-probability's distance from each one's own model's."""
    from vllm import SamplingParams

    monkeypatch.setattr("esopt.engines.vllm.decoder.SamplingParams", partial(SamplingParams, logprobs=3))

    def compare(vllm, plain, members, prompt):
        outputs, widths, step = [], [], vllm.llm.step

        def recording():
            outputs.extend(found := step())
            widths.append(len({output.lora_request.lora_int_id for output in found}))
            return found

        with monkeypatch.context() as patch, vllm.decoder(members, GREEDY) as decoder:
            patch.setattr(vllm.llm, "step", recording)
            prompts, texts = [prompt] * len(members), []
            for _ in range(2):
                for index, tokens in enumerate(prompts):
                    decoder.submit(Request(index, index, tokens, 3, 0))
                replies = {}
                while decoder.busy:
                    replies |= {reply.episode: reply.tokens for reply in decoder.step()}
                texts += [(index, tokens, replies[index]) for index, tokens in enumerate(prompts)]
                prompts = [tokens + replies[index] + [5, 6] for index, tokens in enumerate(prompts)]
        assert max(widths) == len(members) and not vllm.llm.list_loras()
        assert decoder.computed_tokens < 1.5 * len(prompt) * len(members)  # the second turn found the first cached
        models, errors = [model_of(plain, member) for member in members], []
        for number, (index, tokens, reply) in enumerate(texts):
            tops = [top for o in outputs if o.request_id.endswith(f"/{number}") for top in o.outputs[0].logprobs]
            expected = models[index](torch.tensor([tokens + reply[:-1]])).logits[0, -len(reply) :].log_softmax(-1)
            errors += [abs(row[t] - x.logprob) for row, top in zip(expected, tops, strict=True) for t, x in top.items()]
        return max(errors)

    return compare


def check_adapters(vllm, plain, batch_error, prompt, sigma, rank=1):
    assert vllm.batchable() == "matrices" and len(prompt) > 2 * vllm.llm.vllm_config.cache_config.block_size
    es = ES(esopt.ESConfig(population=4, sigma=sigma, alpha=sigma, parameters="matrices", mirrored=True, rank=rank), 1)
    population = es.ask()
    assert batch_error(vllm, plain, population, prompt) < 2e-3
    vllm.apply(update := es.tell([0.0, 3.0, 2.0, 1.0]))
    assert batch_error(vllm, plain, population, prompt) > 0.05  # the same members, and nothing cached from before
    plain.apply(update)
    assert batch_error(vllm, plain, es.ask(), prompt) < 2e-3
    assert vllm.fingerprint() == plain.fingerprint()


class TestPretrained:
    @pytest.fixture(scope="class")
    @classmethod
    def pair(cls):
        vllm, plain = engines(QUICKSTART_MODEL)
        with closing(vllm):
            yield vllm, plain

    @pytest.fixture
    def prompt(self, pair):
        story = " ".join(f"On day {day} the key was moved to room {day * 7 % 11}." for day in range(24))
        chat = pair[0].chat
        [tokens] = chat.encode([chat.render([{"role": "user", "content": f"{story} Describe its journey."}], False)])
        assert len(tokens) > 2 * pair[0].llm.vllm_config.cache_config.block_size
        return tokens

    @pytest.mark.parametrize("noise", ["independent", "shared"])
    def test_members_match_the_other_engine_and_leave_no_trace(self, pair, prompt, disagreement, noise):
        before = held(pair[0])
        first, second = members(pair[0], noise, 3e-3)
        for member in (None, first, second):  # one prompt, so a cache that ignored the member would be hit
            assert disagreement(*pair, member, prompt) < 1e-3
        assert held(pair[0]) != before
        assert disagreement(*pair, first, prompt, other=second) > 0.1  # the comparison tells members apart
        assert disagreement(*pair, None, prompt) < 1e-3
        assert held(pair[0]) == before

    def test_the_cache_serves_a_members_own_prefix_and_nothing_older(self, pair, prompt, disagreement):
        vllm, plain = pair
        with vllm.decoder([None], GREEDY) as decoder:
            for _ in range(2):
                decoder.submit(Request(0, 0, prompt, 1, 0))
                while decoder.busy:
                    decoder.step()
        assert len(prompt) < decoder.computed_tokens < 1.5 * len(prompt)
        update = Update.mean(members(vllm, "shared", 1e-3), [-1.0, 1.0], 5e-3)
        vllm.apply(update)
        assert disagreement(vllm, plain, None, prompt, other=None) > 0.1
        plain.apply(update)
        assert disagreement(vllm, plain, None, prompt) < 1e-3
        assert vllm.fingerprint() == plain.fingerprint()

    def test_low_rank_members_share_a_batch_before_and_after_an_update(self, pair, prompt, batch_error):
        check_adapters(*pair, batch_error, prompt, 5e-3)

    def test_drift_is_close_to_that_of_the_other_engine(self, pair):
        drifts, update = list(map(Drift, pair)), Update.mean(members(pair[0], "low_rank", 1e-3), [-1.0, 1.0], 5e-3)
        for engine in pair:
            engine.apply(update)
        approximate, exact = (drift.measure() for drift in drifts)
        assert exact > 0.02 and approximate == pytest.approx(exact, rel=0.25)

    def test_replies_end_as_on_the_other_engine(self, pair):
        prompts = [[{"role": "user", "content": text}] for text in ("Say hi.", "Count to twenty.", "Tell a story.")]
        sampling = SamplingConfig(temperature=0, max_tokens=16, stop=[", 3", "3."], repetition_penalty=1.1)
        ours, theirs = (esopt.complete(engine, [None] * 3, prompts, sampling) for engine in pair)
        assert ours == theirs and {reply.cut_off for reply in ours} == {False, True}

    def test_sampling_follows_the_seed_and_the_filters(self, pair):
        prompts = [[{"role": "user", "content": "Name an animal."}]] * 4

        def texts(seed, **settings):
            sampling = SamplingConfig(max_tokens=5, **{"temperature": 1.5, "top_p": 1, "top_k": 0} | settings)
            return [reply.text for reply in esopt.complete(pair[0], [None] * 4, prompts, sampling, seed)]

        assert texts(1) == texts(1) != texts(2) and len(set(texts(1))) > 1
        assert texts(1, top_k=1) == texts(1, top_p=1e-6) == texts(1, min_p=1) == texts(1, temperature=0)
        with pytest.raises(EsoptError, match="temperature must be 0, or from"):
            texts(1, temperature=0.001)  # vLLM would raise it to 0.01

    def test_an_interrupted_decoder_leaves_nothing_running(self, pair, prompt):
        with pytest.raises(KeyboardInterrupt), pair[0].decoder([None], GREEDY) as decoder:
            decoder.submit(Request(0, 0, prompt[:9], 100, 0))
            decoder.step()
            raise KeyboardInterrupt
        assert not pair[0].llm.has_unfinished_requests()

    def test_weights_that_cannot_be_changed_are_noticed(self, pair, monkeypatch):
        from esopt.engines.vllm.extension import obstacle_to_training

        worker = pair[0].llm.model_executor.driver_worker
        model, tensors = worker.get_model(), worker.esopt_weights.tensors
        pair[0].checksum()  # restores the weights
        assert obstacle_to_training(model, tensors) is None
        assert "cannot load" in obstacle_to_training(model, {"model.extra.weight": torch.ones(1)})
        layer = model.model.layers[0].mlp.down_proj.base_layer  # inside its adapters
        layer.weight.data.copy_(layer.weight.flip(0))
        assert "repacks them" in obstacle_to_training(model, tensors)
        layer.weight.data.copy_(layer.weight.bfloat16()).mul_(1 + 1e-6)  # float32 in vLLM, and rounded in the master
        assert obstacle_to_training(model, {name: tensor.bfloat16() for name, tensor in tensors.items()}) is None
        monkeypatch.setattr(layer, "weight", torch.nn.Parameter(torch.empty(0)))  # what a stock CPU build leaves
        assert "prepacks model.layers.0.mlp.down_proj.base_layer.weight" in obstacle_to_training(model, tensors)


@pytest.mark.parametrize(("architecture", "rank"), [("qwen3", 3), ("gemma2", 1), ("granite", 1)])
def test_members_are_adapters_on_other_architectures(wide_folder, batch_error, architecture, rank):
    settings = {"head_dim": 64, "attn_logit_softcapping": None} if architecture == "gemma2" else {}
    vllm, plain = engines(wide_folder(architecture, **settings), f"es.rank={rank}", "es.population=4")
    with closing(vllm):
        check_adapters(vllm, plain, batch_error, random.Random(0).choices(range(256), k=300), 0.01, rank)
        population = ES(esopt.ESConfig(population=9, sigma=0.02, parameters="matrices"), 1).ask()
        prompts = [[{"role": "user", "content": "Hi"}]] * 9
        assert vllm.capacity(population[0]) == 4  # so these go in groups
        assert esopt.complete(vllm, population, prompts, GREEDY) == esopt.complete(plain, population, prompts, GREEDY)


def test_tensors_that_no_adapter_reaches_are_left_out_or_run_one_at_a_time(wide_folder, disagreement):
    folder, prompt = wide_folder("llama"), list(range(30))
    vllm, plain = engines(folder, "vllm.lora_target_modules=[o_proj,down_proj]")
    with closing(vllm):
        assert vllm.batchable() == ("model.layers.*.self_attn.o_proj.weight", "model.layers.*.mlp.down_proj.weight")
        member = members(vllm, "low_rank", 0.01)[0]
        for parameters in ("all", vllm.batchable(), "matrices"):
            member = replace(member, parameters=parameters)
            assert (vllm.capacity(member) > 1) == (parameters == vllm.batchable())
            assert disagreement(vllm, plain, member, prompt) < 1e-3
        assert "q_proj" in vllm.obstacle_to_batching(member)


def test_a_peft_adapter_is_merged(wide_folder, disagreement):
    save_adapter(wide_folder("llama"), "adapter")
    vllm, plain = engines("adapter")
    with closing(vllm):
        assert disagreement(vllm, plain, None, list(range(30))) < 1e-3


def test_padded_untied_and_sharded_tensors(wide_folder, disagreement, batch_error):
    if torch.cuda.device_count() == 1:
        pytest.skip("needs two GPUs, or none")
    vllm, plain = engines(wide_folder("qwen2"), "vllm.tensor_parallel_size=2")
    with closing(vllm):
        prompt = random.Random(0).choices(range(256), k=300)
        for noise in ("shared", "independent", "low_rank"):
            population = members(vllm, noise, 0.01)
            for member in (population[0], replace(population[1].mirrored(), parameters="matrices")):
                assert disagreement(vllm, plain, member, prompt) < 1e-3
            for engine in (vllm, plain):
                engine.apply(Update.mean(population, [-1.0, 1.0], 0.01, anchor=0.1))
        assert disagreement(vllm, plain, None, prompt) < 1e-3
        check_adapters(vllm, plain, batch_error, prompt, 0.01)


@pytest.mark.parametrize(
    ("noise", "dtype"), [("shared", "float32"), ("low_rank", "float32"), ("independent", "bfloat16")]
)
def test_a_run_exports_the_weights_that_vllm_trained(wide_folder, arguments, history, noise, dtype):
    config = esopt.configure(
        *arguments, f"model.name={wide_folder('qwen3')}", f"es.noise={noise}", f"model.dtype={dtype}", *VLLM
    )
    config.model.device = "auto"
    if more := {"shared": "es.noise=shared", "low_rank": "es.focus=3"}.get(noise):
        config.es = esopt.configure(*arguments, *VARIANTS, more).es
    with closing(esopt.load_engine(config)) as engine:
        base = engine.checksum()
        esopt.train(config, engine=engine)
        trained, fingerprint = engine.checksum(), engine.fingerprint()
    assert trained != base and all(len(set(line["rewards"])) > 1 for line in history())
    out = esopt.export("run", "out")  # replays the history on transformers
    loaded = {name: tensor.to(getattr(torch, dtype)) for name, tensor in load_file(out / "model.safetensors").items()}
    assert Weights(loaded, Path()).fingerprint() == fingerprint
    with closing(esopt.load_engine(replace(config, model=replace(config.model, name=str(out))))) as engine:
        assert engine.checksum() == trained


def test_a_run_moves_between_the_engines(wide_folder, train, history):
    train(f"model.name={wide_folder('llama')}", "model.device=auto", "es.sigma_end=0.05")
    train("model.name=" + history()[0]["origin"]["model"]["name"], "model.device=auto", "es.generations=3", *VLLM)
    assert len(history()) == 3
    greedy = ["run_dir=run", "sampling.temperature=0", "model.dtype=auto"]
    assert esopt.evaluate(esopt.configure(*greedy)) == esopt.evaluate(esopt.configure(*greedy, "engine=transformers"))


@pytest.mark.ray
def test_workers_on_vllm_share_a_master_and_batch_by_default(wide_folder, arguments, history):
    settings = [f"model.name={wide_folder('llama')}", "model.device=auto", "model.dtype=float32", *VLLM]
    esopt.train(esopt.configure(*arguments, *settings, "run_dir=alone"))
    esopt.train(esopt.configure(*arguments, *settings, "workers=2"))
    exports = [(esopt.export(run, f"{run}-out") / "model.safetensors").read_bytes() for run in ("alone", "run")]
    assert exports[0] == exports[1]
    assert history()[0]["update"]["sums"][0]["parameters"] == "matrices"


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("vllm.quantization=fp8", "vllm.quantization cannot be set"),
        ("vllm.enforce_egaer=true", "vllm.enforce_egaer is not an argument"),
        ("vllm.max_model_len=99999", "vLLM did not start"),
    ],
)
def test_bad_arguments_are_refused(wide_folder, argument, message):
    with pytest.raises(EsoptError, match=message):
        engines(wide_folder("llama"), argument)
