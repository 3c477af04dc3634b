"""The shard plan of tensor parallelism: which range of each dimension is this rank's."""

from dataclasses import dataclass

from shardline.problems import Problem

MANY_EXPERTS_A_RANK = 8


@dataclass(frozen=True)
class HeadShare:
    """Whole query heads, and the KV heads that they use. Two ranks may both hold one KV head."""

    queries: range
    key_values: range
    group: int

    @property
    def skipped(self) -> int:
        """Gives how many of the first local KV head's query heads belong to an earlier rank."""
        return self.queries.start % self.group


@dataclass(frozen=True)
class ShardPlan:
    rank: int
    ranks: int

    def share(self, size: int, what: str) -> range:
        """Gives this rank's share of a dimension. Shares differ by at most one."""
        if size < self.ranks:
            message = f"{self.ranks} shards are more than the model's {size} {what}"
            raise Problem("shards", "--num-shard", message, f"Every `--num-shard` from 1 to {size} works")
        return range(size * self.rank // self.ranks, size * (self.rank + 1) // self.ranks)

    def heads(self, queries: int, key_values: int, what: str = "query heads") -> HeadShare:
        local, group = self.share(queries, what), queries // key_values
        return HeadShare(local, range(local.start // group, (local.stop - 1) // group + 1), group)

    def cuts_groups(self, size: int, group: int) -> bool:
        """Says whether the ranks' shares of a dimension divide any group of so many neighbours."""
        return any(size * rank // self.ranks % group for rank in range(self.ranks))

    def experts(self, count: int, inner: int) -> tuple[range, range]:
        """Gives the local experts, and the local columns of each.

        Cutting each expert keeps the ranks equally busy. Where there are many, they are small, and whole
        ones (expert parallelism) make better matmuls and share out evenly enough.
        """
        if count >= MANY_EXPERTS_A_RANK * self.ranks:
            return self.share(count, "experts"), range(inner)
        return range(count), self.share(inner, "columns of an expert")


def columns_of(heads: range, head_dim: int, offset: int = 0) -> range:
    return range(offset + heads.start * head_dim, offset + heads.stop * head_dim)
