import pytest
from loguru import logger


@pytest.fixture
def warnings():
    seen = []
    sink = logger.add(lambda message: seen.append(message.record["message"]), level="WARNING")
    yield seen
    logger.remove(sink)
