"""What an adapter makes of an embedding or a head: a saved table, trainable tokens, or a low-rank pair."""

from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor

from shardline.adapters.files import Module
from shardline.adapters.pairs import OTHER_BASE, Finder, Pair, read
from shardline.adapters.targets import Kind, Target
from shardline.weights.sources.source import StoredTensor

# This is the logit of a token that a row's adapter lacks. It has no chance, and is finite in float16.
HIDDEN_LOGIT = -30_000.0
ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class Table:
    base_size: int
    width: int
    saved: StoredTensor | None
    # These are the trainable tokens' rows, which replace the base's, and their ids.
    trained: StoredTensor | None
    trained_ids: list[int]
    pair: Pair | None
    magnitude: StoredTensor | None
    is_embedding: bool

    @staticmethod
    def of(finder: Finder, target: Target) -> "Table":
        adapter, (shard,), width = finder.adapter, target.origin.shards, target.origin.inputs
        module, tied = adapter.modules.get(shard.module), adapter.modules.get(target.tied_to)
        saved, trained = finder.take(module, "weight", None), finder.take(module, "tokens", None)
        # PEFT unties what it copies for `modules_to_save`. Any other change of the embedding is the head's
        # too.
        if tied and not saved and (not _is_copied(finder, tied) or adapter.config.get("ensure_weight_tying")):
            saved = finder.take(tied, "weight", None)
        owner = module
        if tied and not trained and not (module and _is_copied(finder, module)):
            trained, owner = finder.take(tied, "tokens", None), tied
        for tensor in filter(None, (saved, trained)):
            if tensor.shape[1:] != (width,):
                complaint = (
                    f"has `{tensor.name}` with the shape {list(tensor.shape)}, and this model is {width} wide"
                )
                raise adapter.problem(tensor.name, complaint, OTHER_BASE)
        ids = _trained_ids(finder, owner, trained) if owner and trained else []
        is_embedding, rows = target.kind is Kind.EMBEDDING, saved.shape[0] if saved else shard.size
        pair = finder.pair(module, rows, width, is_embedding)
        magnitude = finder.magnitude(module, width if is_embedding else rows) if module and pair else None
        if pair and not saved and (magnitude or trained):
            complaint = (
                f"changes `{shard.module}` in two ways, which needs that module's weights saved with it"
            )
            raise adapter.problem(shard.module, complaint, "Save it with `save_embedding_layers=True`")
        return Table(shard.size, width, saved, trained, ids, pair, magnitude, is_embedding)

    @property
    def is_changed(self) -> bool:
        return bool(self.saved or self.trained or self.pair)

    @property
    def size(self) -> int:
        return max(
            self.saved.shape[0] if self.saved else self.base_size, max(self.trained_ids, default=0) + 1
        )

    @cached_property
    def replaced(self) -> list[range]:
        """Gives the runs of tokens that have rows of their own, in order."""
        saved = self.saved.shape[0] if self.saved else 0
        ids = sorted(token for token in set(self.trained_ids) if token >= saved)
        runs = (
            [token for _, token in run] for _, run in groupby(enumerate(ids), lambda each: each[1] - each[0])
        )
        return [run for run in (range(saved), *(range(run[0], run[-1] + 1) for run in runs)) if run]

    def rows(self, tokens: range) -> Tensor:
        """Gives `[tokens, width]` for a part of one of the `replaced` runs."""
        rows = self._before_dora(tokens)
        if not self.magnitude:
            return rows
        if self.is_embedding:
            return rows * (read(self.magnitude) / self._column_norms)
        norms: Tensor = rows.norm(dim=1, keepdim=True)
        return rows * (read(self.magnitude, columns=tokens).T / norms)

    @cached_property
    def _column_norms(self) -> Tensor:
        pieces = (
            range(self.size)[first : first + ROWS_AT_ONCE] for first in range(0, self.size, ROWS_AT_ONCE)
        )
        return torch.stack([self._before_dora(some).square().sum(0) for some in pieces]).sum(0).sqrt()

    def _before_dora(self, tokens: range) -> Tensor:
        is_saved = self.saved and tokens.stop <= self.saved.shape[0]
        rows = read(self.saved, tokens) if self.saved and is_saved else torch.zeros(len(tokens), self.width)
        for index, token in enumerate(self.trained_ids):
            if self.trained and token in tokens:
                rows[token - tokens.start] = read(self.trained, range(index, index + 1))
        if self.pair and is_saved:
            rows += self.pair.up([tokens]).T @ self.pair.down(range(self.width))
        return rows


def _is_copied(finder: Finder, module: Module) -> bool:
    listed = finder.adapter.config.get("modules_to_save")
    return isinstance(listed, list) and module.name.endswith(tuple(map(str, listed)))


def _trained_ids(finder: Finder, module: Module, trained: StoredTensor) -> list[int]:
    key = "trainable_token_indices"
    ids = finder.adapter.config.get(key)
    if isinstance(ids, dict):
        ids = next(
            (own for name, own in ids.items() if module.name.endswith(name)), next(iter(ids.values()), None)
        )
    is_valid = isinstance(ids, list) and all(type(token) is int and 0 <= token < 1 << 24 for token in ids)
    if not is_valid or len(ids or ()) != trained.shape[0]:
        complaint = f"has {trained.shape[0]} rows in `{trained.name}`, and no token for each in `{key}`"
        raise finder.adapter.problem(key, complaint, "")
    return list(ids or ())
