"""python -m experiments.es_at_scale [key=value ...]: experiments/es_at_scale/README.md describes the keys."""

from experiments.command import experiment, run


def main() -> None:
    given = experiment("es_at_scale", "tables", "methods", "models", "seeds")
    from experiments.es_at_scale.tables import fill
    from experiments.planning import carry_out

    carry_out(fill, given)


if __name__ == "__main__":
    run(main)
