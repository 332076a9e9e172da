import types

import pytest

from tests.run.runs import Runner, corpus, rewound


@pytest.fixture(scope="session")
def train(tmp_path_factory):
    return Runner(corpus(tmp_path_factory.mktemp("text") / "cats.txt"))


@pytest.fixture(scope="session")
def unbroken(train, tmp_path_factory):
    """Twenty steps with dropout, saved every five. Tests only read it."""
    workdir = train(tmp_path_factory.mktemp("unbroken"))
    return types.SimpleNamespace(workdir=workdir, rows=train.rows, trainer=train.trainer)


@pytest.fixture
def halfway(unbroken, tmp_path):
    """A copy whose newest checkpoint is step 10."""
    return rewound(unbroken.workdir, tmp_path / "halfway", 10)
