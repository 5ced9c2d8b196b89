"""Makes ./stored with the release of format 2. In a checkout of 65888c6: PYTHONPATH=. python THIS_FILE"""

import json
import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import esopt
from tests.format_1 import cases
from tests.support import tiny

STORED = Path(__file__).resolve().with_name("stored")
RUNS = {
    "mixtral": ["es.rank=2"],
    "llama": ["es.focus=2", "es.anchor=0.1", "es.mirrored=true", "es.parameters=matrices", "model.dtype=bfloat16"],
}

if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        os.chdir(scratch)
        shutil.copy(cases.STORED / "letters.py", ".")
        weights = {}
        for name, settings in RUNS.items():
            tiny.model(name).save_pretrained(name)
            tiny.tokenizer().save_pretrained(name)
            config = esopt.configure(*cases.ES, *cases.GYM, "model.dtype=float32", *settings, f"run_dir=runs/{name}")
            config.model.name, config.task.env = name, "letters.py:Letters"  # not their full paths
            esopt.train(config)
            weights[name] = cases.bits(cases.exported(f"runs/{name}", f"out/{name}"))
        shutil.copytree("runs", STORED, ignore=shutil.ignore_patterns(".*", "*.png", "episodes"))
        (STORED / "weights.json").write_text(json.dumps(weights, indent=1) + "\n")
