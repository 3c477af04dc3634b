"""Embeddings and the output head, whose rows tensor parallelism splits across the ranks."""

from loguru import logger

from shardline.graph.inputs import StepInput
from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.weights.checkpoint import Checkpoint, OutputShard, Role
from shardline.weights.sources.stored import shifted


class VocabParallelEmbedding:
    def __init__(
        self,
        checkpoint: Checkpoint,
        module: str,
        rows: int,
        width: int,
        role: Role = Role.VOCABULARY,
        skipped: int = 0,
    ) -> None:
        """The stored table has `skipped` more rows, before the first."""
        self.rows = rows
        self.local = checkpoint.plan.share(rows, f"rows of `{module}`")
        shard = OutputShard(module, rows + skipped, shifted(self.local, skipped))
        self.matrix = checkpoint.matrix([shard], width, range(width), role=role)

    def look_up(self, ops: Ops, indexes: StepInput = StepInput.TOKEN_IDS) -> Value:
        """Gives this rank's partial sum, `[tokens, width]`, which needs an all-reduce."""
        return ops.embed(self.matrix, self.local.start, indexes)

    def score(self, ops: Ops, x: Value) -> Value:
        """Gives the whole vocabulary's logits, `[rows, vocabulary]`, on every rank."""
        return ops.all_gather(ops.linear(x, self.matrix, None), self.local, self.rows)


def embedding_and_head(
    checkpoint: Checkpoint, embedding: str, head: str, vocabulary: int, width: int, tied: bool
) -> tuple[VocabParallelEmbedding, VocabParallelEmbedding]:
    """A tied pair is held once, and may be stored under either name."""
    stored = [module for module in (embedding, head) if checkpoint.formats.is_stored(module)]
    shape = checkpoint.tensor_index.shape(f"{stored[0]}.weight") if stored else ()
    rows = shape[0] if shape[1:] == (width,) and shape[0] else vocabulary
    if rows != vocabulary and checkpoint.plan.rank == 0:
        logger.warning(f"`{stored[0]}.weight` has {rows} rows, which overrules `vocab_size` ({vocabulary})")
    if not checkpoint.needs_head and embedding in stored:
        checkpoint.excuse_under(f"{head}.")
        tied, stored = True, [embedding]
    # Where both are stored they may differ, and transformers then keeps both too.
    if tied and (len(stored) < 2 or checkpoint.tensor_index.are_one(f"{embedding}.weight", f"{head}.weight")):
        table = VocabParallelEmbedding(checkpoint, stored[0] if stored else embedding, rows, width)
        checkpoint.tensor_index.excuse([f"{head}.weight"])
        return table, table
    tokens = VocabParallelEmbedding(checkpoint, embedding, rows, width)
    return tokens, VocabParallelEmbedding(checkpoint, head, rows, width)
