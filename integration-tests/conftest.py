import shutil

import pytest

import tiny_models


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny Llama that no test changes."""
    return tiny_models.llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def own_llama(llama, tmp_path):
    """A copy to damage."""
    return shutil.copytree(llama, tmp_path / "model")
