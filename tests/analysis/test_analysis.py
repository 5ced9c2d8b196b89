import json
import subprocess
import sys
from itertools import product
from pathlib import Path

import pandas as pd
import pytest

from analysis import efficiency, sudoku_tables, sweep_figures, sweeps
from analysis.data import by_run, estimate
from analysis.report import Table
from esopt import EsoptError, read_rows, read_run
from experiments.command import ROOT


def test_an_estimate_has_students_interval_and_its_count():
    assert estimate([10, 20, 60]) == "30.0 ± 65.7 (n=3)"  # 4.303 * 26.46 / sqrt(3)
    assert estimate([0.1, 0.2, 0.6], 0.01) == "30.0 (10.0 to 60.0, n=3)"  # no percentage is below 0
    assert estimate([0.41, 0.42, 0.46], 0.01) == "43.0 ± 6.6 (n=3)"
    assert estimate([0.5], 0.01) == "50.0 (n=1)"
    assert estimate([]) == "not run"


def test_a_run_is_its_last_generation_and_the_sum_of_its_costs():
    rows = pd.DataFrame(
        {
            "seed": [0, 0, 1, 0],
            "generation": [2, 0, 0, 1],
            "success": [0.4, 0.1, 0.2, 0.9],
            "seconds": [3, None, None, 4],
        }
    )
    assert by_run(rows, ["seed"]).fillna(-1).to_numpy().tolist() == [[0, 2, 0.4, 7], [1, 0, 0.2, -1]]


def test_runs_at_the_papers_scale_stand_beside_its_figures():
    run = {"model": "Qwen3.5-4B", "method": "esopt", "horizon": 15, "seed": 0, "gpus": 1, "seconds": 1800}
    runs = pd.DataFrame(
        run | {"noise": noise, "generation": generation, "success": success * generation}
        for noise, success in (("independent", 0.25), ("shared", 0.2))
        for generation in (1, 2)
    )
    for table, figures in (
        (sudoku_tables.table_1(runs), ["53.13", "50.0 (n=1)", "-", "40.0 (n=1)"]),
        (sudoku_tables.table_2_hours(runs), ["37.60", "1.0 (n=1)", "-", "1.0 (n=1)"]),
    ):
        rows = [row for row in table.rows if "ESOpt" in row["Method"]]
        assert [row[f"H=15, {whose}"] for row in rows for whose in ("paper", "ours")] == figures
        assert rows[0]["H=5, ours"] == "not run"


def test_an_extrapolation_says_so():
    cells = pd.DataFrame({"workload": ["memory_4_layers", "memory_8_layers"], "contender": "grpo", "bytes": [10, 14]})
    assert efficiency.at_full_depth(cells, "grpo", "bytes", 1) == "38.00 (extrapolated)"
    assert efficiency.at_full_depth(cells, "ppo", "bytes", 1) == "not run"


def test_text_stays_text():
    table = Table("50% ± 1", [{"Setting": "skill=<b>a|b</b>\n\\input{x}"}])
    assert table.markdown().splitlines()[-1] == r"| skill=\<b\>a\|b\</b\> \\input{x} |"
    assert r"\textbackslash{}input\{x\}" in table.latex() and r"50\% $\pm$ 1" in table.latex()


@pytest.mark.slow
def test_a_users_sweep_averages_seeds_and_counts_unfinished_runs(train):
    for alpha, seed in ((0.01, 0), (0.01, 1), (0.02, 0), (0.02, 1)):
        train(f"es.alpha={alpha}", f"seed={seed}", f"run_dir=my sweep/{alpha}-{seed}")
    scores = Path("my sweep/0.02-1/eval.csv")
    scores.write_text("".join(scores.read_text().splitlines(keepends=True)[:2]))  # as if killed before its last test
    subprocess.run([sys.executable, "-m", "analysis", Path("my sweep").absolute()], cwd=ROOT, check=True)
    first, second = Path("my sweep/tables/sweep.md").read_text().splitlines()[-2:]
    assert first.startswith("| es.alpha=0.01 |") and "n=2)" in first and first.endswith("| 0 |")
    assert second.startswith("| es.alpha=0.02 |") and "n=2)" not in second and second.endswith("| 1 |")
    drawn = {path.stem for path in Path("my sweep/figures").iterdir()}
    assert drawn == {"learning_curves", "against_es.alpha", "score_against_cost"}
    summary = read_rows(Path("my sweep/summary.csv"))
    assert [(row["es.alpha"], row["runs"], row["unfinished_runs"]) for row in summary] == [
        ("0.01", "2", "0"),
        ("0.02", "1", "1"),
    ]
    ends = [float(read_run(Path(f"my sweep/0.01-{seed}"))[-1]["reward"]) for seed in (0, 1)]
    assert float(summary[0]["reward"]) == pytest.approx(sum(ends) / 2)


@pytest.fixture
def two_keys():
    """Success is always 0, and the reward is the population plus a hundred times the horizon."""
    for population, horizon, seed in product((16, 4, 128), (10, 2), (0, 1)):
        (folder := Path(f"sweep/{population}-{horizon}-{seed}")).mkdir(parents=True)
        es = {"population": population, "generations": 1, "batch": 256 // population}
        (folder / "config.yaml").write_text(json.dumps({"seed": seed, "task": {"horizon": horizon}, "es": es}))
        (folder / "history.jsonl").touch()
        (folder / "eval.csv").write_text(f"generation,reward,success\n0,0,0\n1,{population + 100 * horizon},0\n")
        costs = f"1,1,1,{population},{horizon + seed},1e9"
        (folder / "train.csv").write_text(f"generation,turns,episodes,flops,seconds,peak_memory_bytes\n{costs}\n")
    return sweeps.load(Path("sweep"))


def test_a_sweep_sorts_numbers_as_numbers_and_draws_reward_where_success_is_constant(two_keys):
    assert sweep_figures.swept_keys(two_keys) == ["task.horizon", "es.population"]  # es.batch only follows
    assert [row["reward"] for row in sweeps.summary(two_keys)] == [204, 216, 328, 1004, 1016, 1128]
    rewards = sweep_figures.against(two_keys, "es.population").axes[0]
    assert rewards.get_ylabel() == "Reward" and rewards.lines[0].get_xydata().tolist() == [
        [4, 204],
        [16, 216],
        [128, 328],
    ]
    assert sweep_figures.heat_map(two_keys).axes[0].images[0].get_array().tolist() == [
        [204, 216, 328],
        [1004, 1016, 1128],
    ]
    assert sorted(["H15", "H5", "H10"], key=sweeps.in_order) == ["H5", "H10", "H15"]


def test_a_figure_has_the_interval_of_the_table(two_keys):
    long, short = (sweeps.summary(two_keys)[row]["seconds_interval"] for row in (3, 0))
    assert long == pytest.approx(6.353, abs=1e-3) and short is None  # 2.5 - 6.353 seconds is impossible
    bars = sweep_figures.against(two_keys, "task.horizon").axes[2].collections[0].get_segments()
    assert [bar[1, 1] - bar[0, 1] for bar in bars if len(bar)] == [pytest.approx(2 * long)]


def test_a_table_that_a_spreadsheet_has_changed_is_named():
    Path("config.yaml").write_text("seed: 0")
    Path("eval.csv").write_text("\ufeffgeneration, reward, success\r\n0, 0.5, 0.25\r\n")
    assert read_run(Path())[0]["success"] == "0.25"
    Path("eval.csv").write_text("generation;reward;success\n0;0,5;0,25\n")
    with pytest.raises(EsoptError, match=r"eval\.csv, line 2: write 0,5 as a plain number"):
        read_run(Path())
