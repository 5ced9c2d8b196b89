"""Evolving-RL: each method without skills and with them, and the ablations."""

from pathlib import Path

import pandas as pd

from analysis.data import INTERVALS, PUBLISHED, column, estimate, read, single, where
from analysis.report import Table

METHODS = {
    "base": "Base",
    "grpo": "GRPO",
    "es": "ES",
    "evolving_rl": "Evolving-RL",
    "solver_only": "Solver only",
    "extractor_only": "Extractor only",
    "unguarded": "No filter or entropy penalty",
}
# A row's name, which is the paper's where it has the row, and its method and skills.
ROWS = {
    **{
        f"{name}{suffix}": (method, skills)
        for method, name in METHODS.items()
        for skills, suffix in (("none", ""), ("nearest", " + skills"))
    },
    "Evolving-RL + irrelevant skills": ("evolving_rl", "farthest"),
    "Base + Evolving-RL skills": ("evolving_rl", "to_base"),
}
SUCCESS = {kind.capitalize(): (kind, "success") for kind in ("seen", "unseen", "overall")}
ACTIONS = {
    **{f"Cross-{kind}": (f"cross_{kind}", "paid_steps") for kind in ("task", "website", "domain")},
    "Overall": ("overall", "paid_steps"),
    "Task success": ("overall", "success"),
}
STUDIES = {
    "toy": ("Doors, with the toy model: success (%).", SUCCESS),
    "doors": ("Doors: success (%).", SUCCESS),
    "alfworld": ("ALFWorld: success (%), by task type.", SUCCESS),
    "mind2web": ("Mind2Web: action accuracy and task success (%).", ACTIONS),
}


def load(results: Path, scale: str, name: str) -> pd.DataFrame:
    return read(results / "evolving_rl" / scale / f"{name}.csv")


def desk_table(scores: pd.DataFrame, training: pd.DataFrame, study: str) -> Table | None:
    caption, columns = STUDIES[study]
    scores, rows = where(scores, study=study), []
    for model in dict.fromkeys(column(scores, "model")):
        for name, (method, skills) in ROWS.items():
            if (own := where(scores, model=model, method=method, skills=skills)).empty:
                continue
            runs, overall = where(training, study=study, model=model, method=method), where(own, kind="overall")
            parsed = column(overall, "skills_parsed")
            rows.append(
                {"Model": model.rpartition("/")[2], "Method": name}
                | {head: estimate(column(where(own, kind=kind), key), 0.01) for head, (kind, key) in columns.items()}
                | {
                    "Test episodes": str(overall["episodes"].iloc[0]),
                    "Skills parsed (%)": f"{100 * sum(parsed) / len(parsed):.0f}" if parsed else "-",
                    "Training GFLOPs": "0"
                    if runs.empty
                    else f"{runs['flops'].sum() / runs['seed'].nunique() / 1e9:,.1f}",
                }
            )
    return Table(f"{caption} {INTERVALS}", rows) if rows else None


def paper_table(scores: pd.DataFrame, study: str) -> Table:
    caption, columns = STUDIES[study]
    published, rows = read(PUBLISHED / "evolving_rl.csv"), []
    scores = where(scores, study=study, model=f"Qwen/{published['model'].iloc[0]}")
    for name, (method, skills) in ROWS.items():
        row = {"Method": name}
        for head, (kind, key) in columns.items():
            metric = "success_pct" if key == "success" else "action_accuracy_pct"
            if not (theirs := where(published, setting=f"{study}_{kind}", metric=metric)).empty:
                row[f"{head}, paper"] = single(column(where(theirs, method=name), "value"), missing="-")
            row[f"{head}, ours"] = estimate(column(where(scores, method=method, skills=skills, kind=kind), key), 0.01)
        rows.append(row)
    return Table(f"{caption} Qwen2.5-7B-Instruct. The paper's figures are those in a summary of it. {INTERVALS}", rows)
