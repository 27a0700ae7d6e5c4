import functools

import pytest

from tests.rollout.stack import running, write_inputs


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("rollout"))


@pytest.fixture
def stack(folder):
    return functools.partial(running, folder)
