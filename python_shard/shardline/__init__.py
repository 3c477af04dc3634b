"""Shardline's Python side: `LLM`, the shards, and everything that knows about models and weights."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardline.llm import LLM, Completion, Embedding, LLMError

__all__ = ["LLM", "Completion", "Embedding", "LLMError"]


def __getattr__(name: str) -> object:
    """Every shard imports this package, and none of them needs these."""
    if name in __all__:
        return getattr(import_module("shardline.llm"), name)
    raise AttributeError(f"module `shardline` has no attribute `{name}`")
