"""Data and tools that a checkout may lack."""

import os
from pathlib import Path

import pytest

SHARED = Path(__file__).parents[3] / "shared"


def require(path, remedy):
    """Skips the test if the path is missing; in CI, fails it."""
    if not path.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{path} is missing; {remedy}")
    return path
