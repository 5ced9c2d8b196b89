"""What a test does when this machine lacks something: skip with the reason, or in CI fail."""

import os

import pytest


def missing(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
