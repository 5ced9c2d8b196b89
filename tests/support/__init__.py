"""What the tests share."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
ENVS = Path(__file__).with_name("envs.py")
FORMAT_1 = ROOT / "tests" / "format_1"
