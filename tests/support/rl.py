"""What the tests of the baselines share. Importing this skips a module if TRL is absent."""

import os
from importlib.util import find_spec

import pytest

if not find_spec("trl"):
    if os.environ.get("CI"):
        pytest.fail("needs TRL: pip install '.[baselines]'")
    pytest.skip("needs TRL: pip install '.[baselines]'", allow_module_level=True)

METHODS = pytest.mark.parametrize("method", ["grpo", "ppo"])
