"""The digest by which hosts, caches and `generate` tell a checkpoint from its fine-tune."""

import pytest
import torch
from safetensors.torch import save_file

from shardline.problems import Problems
from shardline.weights.sources import sample
from shardline.weights.sources.files import Folder
from shardline.weights.sources.headers import open_source

SHAPES = {"embedding": (3000, 64), "experts": (16, 40, 64), "wide": (2, 90_000), "norm": (64,), "scale": ()}


def digest(folder, change=lambda tensors: None, save=save_file, name="model.safetensors"):
    generator = torch.Generator().manual_seed(0)
    tensors = {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}
    change(tensors)
    folder.mkdir()
    save(tensors, folder / name)
    return sample.sampled_digest(open_source(Folder(folder), Problems()))


def test_a_small_checkpoint_is_read_whole_in_any_container(tmp_path):
    original = digest(tmp_path / "original")
    assert digest(tmp_path / "pickle", save=torch.save, name="pytorch_model.bin") == original
    assert digest(tmp_path / "edited", lambda all: all["embedding"][1234, 56].add_(1)) != original


@pytest.mark.parametrize(
    ("name", "part"),
    [("embedding", slice(-3, None)), ("experts", 5), ("wide", (..., slice(50_000, 60_000))), ("norm", 9)],
    ids=["added tokens", "one expert", "some columns", "one value of a vector"],
)
def test_a_large_checkpoints_sample_meets_a_local_change(tmp_path, monkeypatch, name, part):
    monkeypatch.setattr(sample, "TOTAL_BYTES", 0)
    monkeypatch.setattr(sample, "TOTAL_READS", 20 * len(SHAPES))
    assert digest(tmp_path / "tuned", lambda all: all[name][part].add_(1)) != digest(tmp_path / "base")


def test_a_tensor_that_no_model_could_read_is_passed_over(tmp_path):
    def add_scattered(tensors):
        tensors["unused"] = torch.zeros(4, 6, 8)[:, ::2, ::2]

    assert digest(tmp_path / "odd", add_scattered, torch.save, "pytorch_model.bin") != digest(
        tmp_path / "plain"
    )
