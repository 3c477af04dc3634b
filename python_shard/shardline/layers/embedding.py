"""Tables that are split across shards by row: embeddings and the output head."""

from typing import Literal

from loguru import logger

from shardline.ops.interface import Ops, Rows
from shardline.weights.checkpoint import Checkpoint, Part


class Table:
    def __init__(self, checkpoint: Checkpoint, module: str, rows: int, width: int) -> None:
        self.rows, self.ours = rows, checkpoint.plan.share(rows, f"rows of `{module}`")
        self.matrix = checkpoint.matrix([Part(module, rows, self.ours)], width, range(width))

    def look_up(self, ops: Ops, by: Literal["token", "position"]) -> Rows:
        """This rank's part: the ranks' parts must be summed."""
        return ops.embed(self.matrix, self.ours.start, by)

    def score(self, ops: Ops, x: Rows) -> Rows:
        return ops.gather_shards(ops.linear(x, self.matrix, None), self.ours, self.rows)


def embedding_and_head(
    checkpoint: Checkpoint, embedding: str, head: str, vocabulary: int, width: int, tied: bool
) -> tuple[Table, Table]:
    """A tied pair is held once, and may be stored under either name."""
    stored = [module for module in (embedding, head) if checkpoint.has(f"{module}.weight")]
    rows = (checkpoint.rows(f"{stored[0]}.weight") if stored else None) or vocabulary
    if rows != vocabulary and checkpoint.plan.rank == 0:
        logger.warning(f"`{stored[0]}.weight` has {rows} rows, which overrules `vocab_size` ({vocabulary})")
    # Where both are stored they may differ, and transformers then keeps both too.
    if tied and len(stored) < 2:
        table = Table(checkpoint, stored[0] if stored else embedding, rows, width)
        return table, table
    return Table(checkpoint, embedding, rows, width), Table(checkpoint, head, rows, width)
