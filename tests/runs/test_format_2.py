"""Low-rank runs as the release of format 2 stored them. Its noise on a mixture's experts was dense."""

import json
import shutil

import pytest

from tests.format_1 import cases
from tests.format_2.make import RUNS, STORED
from tests.support import tiny


@pytest.mark.parametrize("name", RUNS)
def test_a_run_exports_as_it_did_also_after_going_on(name):
    shutil.copytree(STORED / name, "run")
    shutil.copy(cases.STORED / "letters.py", ".")
    tiny.model(name).save_pretrained(name)
    tiny.tokenizer().save_pretrained(name)
    assert cases.extend("run")["format"] == 3
    assert cases.bits(cases.exported("run", "out", 2)) == json.loads((STORED / "weights.json").read_text())[name]
