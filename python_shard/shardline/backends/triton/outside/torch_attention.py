"""torch's attention for prompt chunks: cuDNN's over the paged KV cache, or FlashAttention over a copy."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen

from shardline.arithmetic import ceil_div
from shardline.backends.triton.attention import Operands
from shardline.backends.triton.card import BLOCK_SIZE, Card
from shardline.backends.triton.fusion import RotateAndAttend
from shardline.backends.triton.outside.base import OutsideKernels
from shardline.backends.triton.store import Store
from shardline.graph.nodes import Attend, Node

# The first cuDNN whose causal mask suits a KV cache.
MIN_CUDNN = 92400


class TorchAttention(OutsideKernels):
    """It calls torch once for each prompt chunk. Decode tokens stay with our kernel."""

    op = Attend.op

    def attend_to_prompts(self, node: Attend | RotateAndAttend, operands: Operands, min_count: int) -> None:
        if self.is_large(len(operands.q)) and self.serves(node, self.store):
            self._queue_call(operands, min_count)
        else:
            super().attend_to_prompts(node, operands, min_count)

    def _queue_call(self, operands: Operands, min_count: int) -> None:
        raise NotImplementedError

    def _chunks(self, operands: Operands, min_count: int) -> Iterator[tuple[Tensor, Tensor, Tensor, int]]:
        """Gives each chunk's `out` and `q` as `[tokens, heads, dim]`, its block table, and its key count."""
        heads = len(operands.heads.queries)
        for slot, start, count, first_row in self.step.sent_spans.tolist():
            if count >= min_count:
                rows = slice(first_row, first_row + count)
                out, q = (each[rows].unflatten(1, (heads, -1)) for each in (operands.out, operands.q))
                yield out, q, self.step.block_tables[operands.cache.group][slot], start + count

    def _bounds(self, length: int) -> Tensor:
        """Gives `[0, length]` on the device, without a copy from the host."""
        return torch.arange(0, length + 1, length, dtype=torch.int32, device=self.queue.device)


class PagedAttention(TorchAttention):
    name = "torch-paged"

    @staticmethod
    def is_available(card: Card) -> bool:
        takes_pages = "block_table" in inspect.signature(varlen.varlen_attn).parameters
        has_cudnn = not card.interpreted and (torch.backends.cudnn.version() or 0) >= MIN_CUDNN
        return takes_pages and has_cudnn and card.capability // 10 in (9, 10)

    @staticmethod
    def serves(node: Node, store: Store) -> bool:
        return _is_plain(node, store, max_dim=128, windows=False)

    def _queue_call(self, operands: Operands, min_count: int) -> None:
        self.queue.call(self._attend_to_pages, operands, min_count)

    def _attend_to_pages(self, operands: Operands, min_count: int) -> None:
        k, v = operands.keys.unflatten(0, (-1, BLOCK_SIZE)).chunk(2, dim=3)  # [blocks, tokens, KV heads, dim]
        for out, q, table, end in self._chunks(operands, min_count):
            # cuDNN builds a plan for each pair of bounds, so they are the same in every call.
            bounds = (self.step.capacity.tokens, len(table) * BLOCK_SIZE)
            options: dict[str, Any] = {
                "seqused_k": self._bounds(end)[1:].clone(),
                "block_table": table[None].clone(),
            }
            options |= {"scale": operands.scoring.scale, "window_size": (-1, 0), "enable_gqa": True}
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                result = varlen.varlen_attn(q, k, v, self._bounds(len(q)), None, *bounds, **options)
            assert isinstance(result, Tensor)
            out.copy_(result)


class VariableLengthAttention(TorchAttention):
    name = "torch-flash"

    @staticmethod
    def is_available(card: Card) -> bool:
        return not card.interpreted and torch.backends.cuda.is_flash_attention_available()

    @staticmethod
    def serves(node: Node, store: Store) -> bool:
        return _is_plain(node, store, max_dim=256, windows=True)

    def _queue_call(self, operands: Operands, min_count: int) -> None:
        """The copy has room for a whole context, so that the measured workspace is enough for any step."""
        capacity, window = self.step.capacity, operands.cache.group.window
        longest = min(capacity.positions, window + capacity.tokens) if window else capacity.positions
        shape = (ceil_div(longest, BLOCK_SIZE) + 1, BLOCK_SIZE, *operands.keys.shape[1:])
        self.queue.call(
            self._attend_to_copies, operands, min_count, self.queue.empty(*shape, dtype=operands.q.dtype)
        )

    def _attend_to_copies(self, operands: Operands, min_count: int, copy: Tensor) -> None:
        pages, window = operands.keys.unflatten(0, (-1, BLOCK_SIZE)), operands.cache.group.window
        for out, q, table, end in self._chunks(operands, min_count):
            oldest = max(0, end - len(q) + 1 - window) if window else 0
            blocks = table[oldest // BLOCK_SIZE : ceil_div(end, BLOCK_SIZE)]
            gathered = torch.index_select(pages, 0, blocks, out=copy[: len(blocks)]).flatten(0, 1)
            k, v = gathered[oldest % BLOCK_SIZE :][: end - oldest].chunk(2, dim=2)  # [keys, KV heads, dim]
            out.copy_(
                flash_attention(
                    q, k, v, self._bounds(len(q)), self._bounds(len(k)), operands.scoring.scale, window
                )
            )


def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, q_bounds: Tensor, k_bounds: Tensor, scale: float, window: int
) -> Tensor:
    """This is the op behind `varlen_attn`, whose own signature differs between releases of torch.

    Its causal mask lines the last query up with the last key.
    """
    results = torch.ops.aten._flash_attention_forward(
        *(q, k, v, q_bounds, k_bounds, len(q), len(k), 0.0, True, False),
        scale=scale,
        window_size_left=window - 1,
        window_size_right=0,
    )
    attended: Tensor = results[0]
    return attended


def _is_plain(node: Node, store: Store, max_dim: int, windows: bool) -> bool:
    """torch takes 16-bit keys and values of one size, whole groups of heads, and only plain scores."""
    if not isinstance(node, Attend | RotateAndAttend):
        return False
    cache, scoring, heads = node.cache, node.scoring, node.heads
    has_whole_groups = cache.heads == 1 or len(heads.queries) == cache.heads * heads.group
    fits = cache.key_dim == cache.value_dim <= max_dim and cache.key_dim % 8 == 0
    is_bent = bool(scoring.cap or scoring.alibi or scoring.sinks or scoring.chunked or scoring.ahead)
    is_16_bit = cache.dtype is None and store.dtype.itemsize == 2
    return (
        has_whole_groups
        and fits
        and is_16_bit
        and not (is_bent or cache.latent)
        and (windows or not cache.group.window)
    )
