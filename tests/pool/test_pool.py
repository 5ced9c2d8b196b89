"""Workers on a real Ray, and the parts of the pool that need none."""

import os
import random
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch

import esopt
from esopt import EsoptError
from esopt.es.weights import checksum
from esopt.pool.shares import shares
from esopt.runs.history import History
from tests.support import ENVS
from tests.support.runs import VARIANTS

FATAL = f"task.env={ENVS}:Fatal"


def test_shares_cover_every_episode_once_within_the_limits():
    generator = random.Random(0)
    for _ in range(2000):
        members, problems, workers, capacity, most = (generator.randint(1, high) for high in (40, 20, 12, 8, 60))
        owners = [member for member in range(members) for _ in range(problems)]
        jobs = shares(owners, workers, capacity, most)
        assert [place for job in jobs for place in job] == list(range(len(owners)))
        assert all(0 < len(job) <= most and len({owners[place] for place in job}) <= capacity for job in jobs)
        assert len(jobs) > min(workers, len(owners)) / 2


@pytest.mark.parametrize(
    ("members", "workers", "capacity", "sizes"),
    [(32, 4, 64, [256] * 4), (32, 4, 1, [32] * 32), (32, 256, 1, [4] * 256), (1, 4, 64, [8] * 4), (0, 4, 1, [])],
)
def test_shares_of_the_papers_generation(members, workers, capacity, sizes):
    assert list(map(len, shares(sorted(list(range(members)) * 32), workers, capacity, 1024))) == sizes


def test_a_checksum_notices_one_bit_and_a_swap():
    tensor = torch.randn(600_000, generator=torch.Generator().manual_seed(0)).bfloat16()
    found = {checksum([tensor]), checksum([tensor.clone()]), checksum([tensor.flip(0)]), checksum([-tensor])}
    for place in (0, 2**18, 599_999):
        for bit in (1, -(2**15)):
            changed = tensor.clone()
            changed.view(torch.int16)[place] ^= bit
            found.add(checksum([changed]))
    assert len(found) == 9


@pytest.mark.parametrize("spilled", [False, True], ids=["in memory", "on disk"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_follower_has_the_writers_weights_and_no_master_of_its_own(load, monkeypatch, spilled, device):
    writer, follower, alone = (load(dtype="bfloat16", device=device) for _ in range(3))
    es = esopt.ES(esopt.ESConfig(population=2, sigma=0.05, alpha=1e-4, noise="independent"), 1)
    if spilled:
        monkeypatch.setattr("esopt.es.memory.host_memory", lambda: (0, 0))
    for _ in range(3):
        update = es.tell([0, 1])
        writer.apply(update), alone.apply(update)
        address = writer.publish()
        with monkeypatch.context() as patch:
            patch.setattr("esopt.es.weights.host_zeros", None)
            follower.follow(address)
            esopt.complete(follower, es.ask()[:1], [[{"role": "user", "content": "x"}]], esopt.SamplingConfig(2))
        assert writer.fingerprint() == follower.fingerprint() == alone.fingerprint() != load().fingerprint()
    assert address.in_memory != spilled and not list(Path().iterdir())


@pytest.mark.parametrize("setting", ["workers=2", "engine=vllm"])
def test_the_baselines_refuse_what_they_would_ignore(train, setting):
    with pytest.raises(EsoptError, match="needs engine=transformers and workers=1"):
        train("method=grpo", setting)


def test_a_local_ray_is_told_to_keep_to_itself(train, monkeypatch, tmp_path, request):
    """Ray is not started: this looks at what it would find."""
    from ray._private import ray_constants
    from ray._private.authentication_test_utils import reset_auth_token_state

    def init(address, **options):
        assert (address, options["include_dashboard"], ray_constants.ENABLE_RAY_CLUSTER) == ("local", False, False)
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
        assert (Path.home() / "ray_bootstrap_config.yaml").exists()
        assert (Path.home() / ".ray/auth_token").read_text() == (tmp_path / ".ray/auth_token").read_text()
        raise ConnectionError("seen")

    monkeypatch.setattr("ray.init", init)
    monkeypatch.setenv("HOME", str(tmp_path))
    reset_auth_token_state()
    request.addfinalizer(reset_auth_token_state)
    with pytest.raises(EsoptError, match="Cannot reach Ray at local: seen"):
        train("workers=2")
    assert Path.home() == tmp_path


@pytest.fixture
def fatal(tmp_path):
    (tmp_path / "victims").mkdir()
    return [FATAL, f"task.args.folder={tmp_path}", "workers=2", "model.dtype=bfloat16"]


def on_workers(pool, function):
    import ray

    return ray.get([handle.actor.__ray_call__.remote(function) for handle in pool.workers._handles])


def ids(pool):
    return on_workers(pool, lambda _: os.getpid())


def replayed(run_dir="run"):
    config = esopt.configure(f"run_dir={run_dir}")
    engine = esopt.load_engine(replace(config, engine="transformers", workers=1))
    base = engine.fingerprint()
    for record in History(Path(run_dir, "history.jsonl")).records:
        engine.apply(record.update)
    assert engine.fingerprint() != base
    return engine.fingerprint()


@pytest.mark.ray
@pytest.mark.parametrize("noise", ["shared", "independent", "low_rank"])
def test_killed_workers_lose_nothing(train, arguments, fatal, history, noise, caplog):
    settings = [*fatal, f"es.noise={noise}", "es.generations=5", *(VARIANTS if noise == "shared" else ())]
    settings += ["es.focus=3"] if noise == "low_rank" else []
    train(*settings, "run_dir=unbroken")
    config, killed = esopt.configure(*arguments, *settings), []

    def doom(generation):
        """In generation 2 the follower dies, in 3 the writer, and the next writer between play and update."""
        workers = ids(generation.engine)
        if generation.number <= 3:
            killed.append(workers[generation.number == 1])
            Path("victims", str(killed[-1])).touch()
        if generation.number == 3:
            os.kill(killed[-1], signal.SIGKILL)

    with closing(esopt.load_engine(config)) as pool:
        esopt.train(config, doom, pool)
        assert len(set(killed)) == 3 == caplog.text.count("is lost") and not set(killed) & set(ids(pool))
        assert on_workers(pool, lambda worker: worker.engine.fingerprint()) == [replayed()] * 2
        assert on_workers(pool, lambda worker: not worker.engine.weights._residuals) == [False, True]
    played, unbroken = history(), history("unbroken")
    assert played[1:] == unbroken[1:] and played[0]["rewards"] == unbroken[0]["rewards"]
    assert Path("run/eval.csv").read_text() == Path("unbroken/eval.csv").read_text()


@pytest.mark.ray
def test_a_pool_plays_as_one_engine_does_and_a_slow_worker_gets_less(train, arguments, fatal, history):
    settings = [*fatal, "es.noise=independent", "es.population=8", "model.dtype=float32", "task.args.pause=0.5"]
    train(*settings, "workers=1", "run_dir=alone")
    config = esopt.configure(*arguments, *settings)
    with closing(esopt.load_engine(config)) as pool:
        alone, es = esopt.load_engine(config.model), esopt.ES(replace(config.es, noise="shared"), 1)
        prompts = [[{"role": "user", "content": str(number)}] for number in range(8)]
        for members in (es.ask(), [None] * 8):
            ours, theirs = (esopt.complete(engine, members, prompts, config.sampling) for engine in (pool, alone))
            assert ours == theirs

        slow, quick = ids(pool)
        Path(f"slow-{slow}").touch()
        Path("players").unlink()
        esopt.train(config, engine=pool)
        steps = Counter(map(int, Path("players").read_text().split()))
        assert 0 < 2 * steps[slow] < steps[quick]
        worker_memory = psutil.Process(quick).memory_info().rss
    assert [line["rewards"] for line in history()] == [line["rewards"] for line in history("alone")]
    measured = History(Path("run/history.jsonl")).records[-1].stats["peak_memory_bytes"]
    assert measured == pytest.approx(worker_memory, rel=0.1)


@pytest.mark.ray
def test_a_mismatch_stops_the_run_before_its_rewards_count(train, fatal, history):
    def corrupt(generation):
        def at_next_job(worker):
            play, weights = worker.engine.decoder, worker.engine.weights.tensors
            worker.engine.decoder = lambda *given: (weights["model.norm.weight"][0].add_(1), play(*given))[1]

        import ray

        ray.get(generation.engine.workers._handles[1].actor.__ray_call__.remote(at_next_job))

    with pytest.raises(EsoptError, match=r"the weights of worker \d differ"):
        train(*fatal, hook=corrupt)
    assert len(history()) == 1


@pytest.mark.ray
def test_a_job_that_kills_every_worker_stops_the_run(train, fatal, monkeypatch):
    monkeypatch.setattr("esopt.pool.workers.ATTEMPTS", 2)
    with pytest.raises(EsoptError, match=r"workers died on the same job|keep dying"):
        train(*fatal, hook=lambda _: Path("victims/all").touch())


@pytest.mark.ray
@pytest.mark.parametrize(
    ("setting", "message"),
    [("workers=4000", "needs 4000 CPUs"), ("model.name=./nowhere", "there is no folder ./nowhere")],
)
def test_mistakes_are_named(train, setting, message):
    with pytest.raises(EsoptError, match=re.escape(message)):
        train("workers=2", setting)


@pytest.mark.ray
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_the_command_listens_on_loopback_and_leaves_no_process(arguments, how):
    settings = [f"task.env={ENVS}:Stalling", "es.generations=3", "workers=2"]
    Path("stall").touch()
    with subprocess.Popen([sys.executable, "-m", "esopt", "train", *arguments, *settings]) as process:
        try:
            while len(list(Path().glob("stalled-*"))) < 2 and process.poll() is None:
                time.sleep(0.1)
            family = psutil.Process(process.pid).children(recursive=True)
            agents = {member for member in family if "Agent" in member.cmdline()[0]}  # Ray's own leave minutes later
            sockets = [s for member in family for s in member.net_connections() if s.status == "LISTEN"]
        finally:
            process.send_signal(how)
    assert process.returncode == (130 if how == signal.SIGTERM else -how)
    assert sockets and {s.laddr.ip.removeprefix("::ffff:") for s in sockets} == {"127.0.0.1"}
    for member in psutil.wait_procs(set(family) - agents, timeout=20)[1]:
        with suppress(psutil.NoSuchProcess):
            assert member.status() == psutil.STATUS_ZOMBIE, member.cmdline()
    assert Path("closed").exists()


ON_A_CLUSTER = """
import shutil, sys, ray, esopt
from ray.cluster_utils import Cluster

cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
nodes = [cluster.add_node(num_cpus=1) for _ in range(2)]

def lose_a_machine(generation):
    if generation.number == 1:
        shutil.rmtree("own")  # the next machine has never had the user's files
        cluster.remove_node(nodes[0])
        cluster.add_node(num_cpus=1)
    print("fingerprint", generation.engine.fingerprint())

esopt.train(esopt.configure(*sys.argv[1:], f"cluster={cluster.address}"), lose_a_machine)
cluster.shutdown()
"""


@pytest.mark.ray
def test_a_cluster_gets_the_users_code_and_survives_the_loss_of_a_machine(arguments, history):
    Path("own/helpers").mkdir(parents=True)
    Path("own/helpers/__init__.py").touch()
    Path("own/helpers/base.py").write_text(ENVS.read_text())
    Path("own/game.py").write_text("from helpers.base import Letters\nclass Game(Letters): pass\n")
    settings = ["task.env=own/game.py:Game", "workers=2", "es.generations=3"]
    done = subprocess.run([sys.executable, "-c", ON_A_CLUSTER, *arguments, *settings], capture_output=True, text=True)
    assert done.returncode == 0 and "is lost" in done.stderr, done.stderr
    assert [line["stats"]["failed_episodes"] for line in history()] == [0, 0, 0]
    lines = Path("run/history.jsonl").read_text().splitlines(keepends=True)
    Path("run/history.jsonl").write_text("".join(lines[:2]))  # as the last hook saw it
    assert re.findall(r"fingerprint (\w+)", done.stdout)[-1] == replayed()
