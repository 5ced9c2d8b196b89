"""The fixture for ALFWorld's real games."""

from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.needs import missing


@pytest.fixture
def games(real_data, monkeypatch):
    if not find_spec("alfworld"):
        missing("needs ALFWorld: pip install '.[alfworld]'")
    monkeypatch.setenv("ALFWORLD_DATA", str(Path.cwd()))  # importing the package creates that folder
    return real_data / "alfworld"
