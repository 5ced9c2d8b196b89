"""Reading what a run has written."""

import csv
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

import esopt

VARIANTS = ["es.shaping=rank", "es.mirrored=true", "es.anchor=0.1", "es.parameters=[*.mlp.*,model.norm.weight]"]


def table(path):
    with Path(path).open() as file:
        return list(csv.DictReader(file))


def exported(run_dir, out, generation="last"):
    return load_file(esopt.export(run_dir, out, generation) / "model.safetensors")


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
