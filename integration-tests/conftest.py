import shutil

import pytest

import tiny_models
from harness import Server


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny Llama that no test changes."""
    return tiny_models.llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def tiny_server(llama):
    """For tests that leave a server as they found it."""
    limits = ["--max-input-tokens", 1500, "--max-total-tokens", 2000, "--payload-limit", 100_000]
    with Server(llama, *limits, "--enable-prefill-logprobs", "--grpc-port", 0) as server:
        yield server
        assert server.status()["restarts"] == 0


@pytest.fixture
def own_llama(llama, tmp_path):
    """A copy to damage."""
    return shutil.copytree(llama, tmp_path / "model")
