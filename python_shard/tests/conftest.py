import os

import pytest
from loguru import logger

# Triton reads this as it is imported.
if os.environ.get("SHARDLINE_TEST_DEVICE", "cpu") == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def warnings():
    seen = []
    sink = logger.add(lambda message: seen.append(message.record["message"]), level="WARNING")
    yield seen
    logger.remove(sink)
