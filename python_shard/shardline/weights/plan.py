"""The shard plan: which part of each dimension is this rank's."""

from dataclasses import dataclass

from shardline.problems import Problem


@dataclass(frozen=True)
class HeadShare:
    """Whole query heads, and the KV heads that they use. Two ranks may both hold one KV head."""

    queries: range
    key_values: range
    group: int

    @property
    def skipped(self) -> int:
        """How many of our first KV head's query heads belong to an earlier rank."""
        return self.queries.start % self.group


@dataclass(frozen=True)
class ShardPlan:
    rank: int
    ranks: int

    def share(self, size: int, what: str) -> range:
        """Shares differ by at most one."""
        if size < self.ranks:
            message = f"{self.ranks} shards are more than the model's {size} {what}"
            raise Problem("shards", "--num-shard", message, f"Every `--num-shard` from 1 to {size} works")
        return range(size * self.rank // self.ranks, size * (self.rank + 1) // self.ranks)

    def heads(self, queries: int, key_values: int) -> HeadShare:
        ours, group = self.share(queries, "query heads"), queries // key_values
        return HeadShare(ours, range(ours.start // group, (ours.stop - 1) // group + 1), group)


def columns_of(heads: range, head_dim: int, offset: int = 0) -> range:
    return range(offset + heads.start * head_dim, offset + heads.stop * head_dim)
