import os
from unittest import mock

import pytest
from loguru import logger

# Triton reads this as it is imported.
if os.environ.get("SHARDLINE_TEST_DEVICE", "cpu") == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True)
def restored_variables():
    """A shard's code sets variables for its libraries, which the servers of later tests would inherit."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def warnings():
    seen = []
    sink = logger.add(lambda message: seen.append(message.record["message"]), level="WARNING")
    yield seen
    logger.remove(sink)
