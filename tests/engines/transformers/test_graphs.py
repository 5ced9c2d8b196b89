"""The engine's use of CUDA graphs, checked without a GPU on a tape that has a graph's limits."""

from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from esopt import ES, ESConfig, SamplingConfig
from esopt.engines import Request
from tests.support.reference import model_of


class Tape(TorchDispatchMode):
    """Replays the recorded operations on the very tensors and numbers that they were recorded with."""

    recording, replays = None, 0

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in operation.tags, "a graph cannot wait for the device"
        result = operation(*args, **(kwargs or {}))

        def again():
            for old, new in zip(tree_leaves(result), tree_leaves(operation(*args, **(kwargs or {}))), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self.steps.append(again)
        return result

    def replay(self):
        Tape.replays += 1
        for step in self.steps:
            step()

    def pool(self):
        return None


@pytest.fixture
def taped(kernel_device, monkeypatch):
    if kernel_device == "cuda":
        pytest.skip("the tests marked gpu check real graphs")
    from triton.runtime.interpreter import InterpretedFunction

    launch = InterpretedFunction.run

    def launch_or_record(*args, **kwargs):
        with _disable_current_modes():
            if Tape.recording:  # as in a graph, a recorded kernel does not run yet
                return Tape.recording.steps.append(lambda: launch(*args, **kwargs))
            return launch(*args, **kwargs)

    @contextmanager
    def record(tape, *_, **__):
        Tape.recording = tape
        try:
            with tape:
                yield
        finally:
            Tape.recording = None

    monkeypatch.setattr(InterpretedFunction, "run", launch_or_record)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Tape)
    monkeypatch.setattr(torch.cuda, "graph", record)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # which chooses the memory layout
    monkeypatch.setattr("esopt.engines.transformers.engine.runs_kernels", lambda device: True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, about the unset rows that fill a batch up
@pytest.mark.parametrize(("architecture", "noise"), [("qwen3_5", "shared"), ("llama", "low_rank")])
@pytest.mark.slow
def test_graphs_follow_new_members_new_weights_and_a_growing_cache(load, seen, taped, architecture, noise):
    engine = load(architecture)
    engine.network.records_graphs = engine._limits.run_ahead = True
    es = ES(ESConfig(population=2, generations=2, sigma=0.05, alpha=0.05, noise=noise), engine.parameter_count)
    es.table_size = 4096
    # The second generation reuses the first one's graph, at another sigma. In the last, the cache outgrows its tensors.
    for perturbed, prompt, length in ((True, 12, 3), (True, 8, 3), (False, 13, 7)):
        members = es.ask() if perturbed else [None, None]
        seen.clear()
        before = Tape.replays
        with engine.decoder(members, SamplingConfig(temperature=0)) as decoder:
            for index in range(2):
                # The members swap places between steps, as the first reply ends sooner.
                decoder.submit(Request(index, index, list(range(index, prompt)), length + 2 * index, 0))
            while decoder.busy:
                decoder.step()
        assert Tape.replays > before
        for member, tokens, logits in seen:
            expected = model_of(engine, members[member])(torch.tensor([tokens])).logits[0, -1]
            assert (expected - logits).abs().max() < 3e-4
        if perturbed:
            engine.apply(es.tell([0.0, 1.0]))
