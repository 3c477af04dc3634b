"""How much memory one rank's weights, cache and workspace take."""

from collections.abc import Sequence

import torch

from shardline.backends.reference.attention import ATTENTION_SCORES
from shardline.graph.interface import BLOCK_TOKENS, Capacity
from shardline.graph.positions import table_floats
from shardline.graph.trace import Trace
from shardline.weights.handles import Weight
from shardline.weights.torch_matrix import MAX_DEQUANTIZED_WEIGHTS

FLOAT_BYTES = 4
# Left free on a GPU, for library handles made at first use and the allocator's rounding.
CUDA_SLACK_BYTES = 512 << 20


def weight_bytes(weights: Sequence[Weight], dtype: torch.dtype) -> int:
    return sum(weight.bytes(dtype) for weight in weights)


def workspace_bytes(trace: Trace, capacity: Capacity, kernels: str, offloaded: bool = False) -> int:
    floats = sum(shape.rows(capacity) * shape.width for shape in trace.buffers)
    floats += sum(table_floats(table, capacity) for table in trace.position_tables)
    # Block tables hold int32, which is as wide.
    floats += len(trace.groups) * capacity.sequences * capacity.positions // BLOCK_TOKENS
    # The sampler keeps each row's raw log-probabilities while it draws. A slot whose mask is late does not
    # draw, and keeps its logits instead.
    floats += capacity.sequences * trace.logits.width
    if kernels == "native":
        # A step that is not replayed allocates as it goes, and holds temporaries beside its results.
        floats *= 1 if trace.replayable and not offloaded else 2
        # The widest product's packed activations.
        floats += capacity.tokens * max(
            node.arguments[0].width for node in trace.nodes if node.op == "linear"
        )
    elif kernels == "triton":
        # Activations take half as much as is counted, which leaves room for the graphs' own. A shard on a GPU
        # measures all this. The sampler counts each slot's tokens, and takes the logits of some rows apart.
        floats += 2 * capacity.sequences * trace.logits.width
        # Each token's results from each of its experts, and what leads to them.
        floats += capacity.tokens * max(
            (node.arguments[1].width // 2 * node.shape.width for node in trace.nodes if node.op == "experts"),
            default=0,
        )
    else:
        # Eager ops hold temporaries beside their results, and attention copies a sequence's cache.
        widest = max(node.shape.width for node in trace.nodes if node.op in ("attend", "recur"))
        floats = (
            2 * floats + 4 * MAX_DEQUANTIZED_WEIGHTS + 2 * ATTENTION_SCORES + 4 * capacity.positions * widest
        )
    return floats * FLOAT_BYTES
