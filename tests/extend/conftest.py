from pathlib import Path
from unittest import mock

import pytest

import jaxgpt.extend  # noqa: F401  (so that ours outlast the fixture below)
from jaxgpt.config import SETTINGS, extensions
from tests.run.runs import Runner, corpus

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
FILES = [*sorted(EXAMPLES.glob("*.py")), Path(__file__).with_name("own_code.py")]


@pytest.fixture(scope="module", autouse=True)
def _registered():
    with mock.patch.dict(SETTINGS), mock.patch.dict(extensions._REGISTERED):
        for file in FILES:
            extensions.load_extension(str(file))
        yield


@pytest.fixture
def own_registry():
    """For a test that registers more, or that forgets what is registered."""
    with mock.patch.dict(SETTINGS), mock.patch.dict(extensions._REGISTERED):
        yield extensions._REGISTERED


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    return Runner(corpus(tmp_path_factory.mktemp("data") / "text.txt"))
