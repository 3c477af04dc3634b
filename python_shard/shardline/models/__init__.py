"""Building a model reads no weights: it yields layers over handles, and a list of problems."""

from shardline.models.registry import FAMILIES

__all__ = ["FAMILIES"]
