"""torch's grouped matmul for dense experts, and its scaled matmul for FP8 weights."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from shardline.backends.triton.card import Card
from shardline.backends.triton.matmuls import Members
from shardline.backends.triton.matrices import DeviceSubmatrix
from shardline.backends.triton.outside.base import OutsideKernels
from shardline.backends.triton.store import Store
from shardline.graph.attributes import Experts
from shardline.graph.nodes import Linear, MixExperts, Node
from shardline.weights.handles import Matrix
from shardline.weights.packed import PANEL

# torch's scaled matmul takes a scale for each run of so many inputs.
SCALED_RUN = 128


class GroupedMatmuls(OutsideKernels):
    name = "torch-grouped"
    op = MixExperts.op

    @staticmethod
    def is_available(card: Card) -> bool:
        """On other cards torch reads the group sizes on the host."""
        return not card.interpreted and card.capability // 10 in (9, 10) and hasattr(functional, "grouped_mm")

    @staticmethod
    def serves(node: Node, store: Store) -> bool:
        return isinstance(node, MixExperts) and _stacks_of(node.experts, store) is not None

    def mix_experts(self, x: Tensor, routes: Tensor, experts: Experts) -> Tensor:
        stacks = _stacks_of(experts, self.store) if self.is_large(len(x)) else None
        if stacks is None:
            return super().mix_experts(x, routes, experts)
        queue, (ups, downs) = self.queue, stacks
        members = self.matmuls.sort_by_expert(routes, experts.first, len(downs))
        # A pair is a token with one of its experts. `order` lists them by expert, with other ranks' last.
        order = queue.empty(members.pairs, dtype=torch.int64)
        ends = queue.empty(len(downs), dtype=torch.int32)
        gate_and_up = queue.empty(members.pairs, ups.shape[1], dtype=x.dtype)
        results = queue.empty(members.pairs, downs.shape[1], dtype=x.dtype)
        queue.call(_sort_pairs, order, ends, members)
        queue.call(
            lambda: gate_and_up.copy_(functional.grouped_mm(x[order // members.chosen], ups.mT, offs=ends))
        )
        gate, up = experts.halves(gate_and_up)
        inner = self.rowwise.combine(gate, experts.activation, times=up)
        queue.call(lambda: results.index_copy_(0, order, functional.grouped_mm(inner, downs.mT, offs=ends)))
        return self.matmuls.mix(results, members)


def _sort_pairs(order: Tensor, ends: Tensor, members: Members) -> None:
    local = members.routes[:, : members.chosen].flatten() - members.first_expert
    order.copy_(local.masked_fill(local < 0, len(ends)).argsort(stable=True))
    torch.cumsum(members.counts, 0, dtype=torch.int32, out=ends)


def _stacks_of(experts: Experts, store: Store) -> tuple[Tensor, Tensor] | None:
    if experts.biases or store.dtype != torch.bfloat16:
        return None
    ups, downs = _stack(experts.gates_and_ups, store), _stack(experts.downs, store)
    return None if ups is None or downs is None else (ups, downs)


def _stack(matrices: Sequence[Matrix], store: Store) -> Tensor | None:
    """Views dense matrices as `[experts, outputs, inputs]`, if they lie evenly spaced in one allocation."""
    held = [store.submatrices[matrix] for matrix in matrices]
    if any(len(each) > 1 or each[0].kind.coding for each in held):
        return None
    first, *others = weights = [each[0].weights for each in held]
    gaps = {int(after.storage_offset() - before.storage_offset()) for before, after in pairwise(weights)}
    is_together = all(each.untyped_storage() is first.untyped_storage() for each in others)
    # Rows must be aligned to 16 bytes.
    if len(gaps) != 1 or min(gaps) <= 0 or not is_together or first.shape[1] % 8 or len(first) % 8:
        return None
    return first.as_strided((len(weights), *first.shape), (gaps.pop(), *first.stride()))


class ScaledMatmuls(OutsideKernels):
    """torch wants plain FP8 rows, so each matmul first copies its weights out of their panels."""

    name = "torch-scaled"
    op = Linear.op

    @staticmethod
    def is_available(card: Card) -> bool:
        """cuBLAS has scales for each 128 inputs on sm_90 alone, from CUDA 12.9 on."""
        version = tuple(map(int, (torch.version.cuda or "0").split(".")))
        return not card.interpreted and card.capability == 90 and version >= (12, 9)

    @staticmethod
    def serves(node: Node, store: Store) -> bool:
        is_16_bit = store.dtype.itemsize == 2
        return (
            isinstance(node, Linear) and is_16_bit and any(map(_is_plain_fp8, store.submatrices[node.matrix]))
        )

    def multiply(self, out: Tensor, x: Tensor, submatrix: DeviceSubmatrix, bias: Tensor | None) -> None:
        if not (self.is_large(len(x)) and len(x) % 4 == 0 and x.itemsize == 2 and _is_plain_fp8(submatrix)):
            return super().multiply(out, x, submatrix, bias)
        codes, scales = self.matmuls.quantize_to_fp8(x, SCALED_RUN)
        self.queue.call(_multiply_scaled, out, codes, scales, submatrix)
        if bias is not None:
            self.queue.call(out.add_, bias)


def _is_plain_fp8(submatrix: DeviceSubmatrix) -> bool:
    kind = submatrix.kind
    return kind.is_fp8 and kind.run == SCALED_RUN and not kind.arranged and kind.outputs % PANEL == 0


def _multiply_scaled(out: Tensor, codes: Tensor, scales: Tensor, submatrix: DeviceSubmatrix) -> None:
    """`codes` is the activations' bytes, `[rows, inputs]`, and `scales` is `[rows, runs]`."""
    outputs = submatrix.kind.outputs
    # `[panels, runs, lines, PANEL]`. A run's first line has its scales.
    runs = submatrix.weights[: outputs // PANEL].unflatten(1, (submatrix.runs, -1))
    weights = runs[:, :, 1:].permute(0, 3, 1, 2).reshape(outputs, -1).view(torch.float8_e4m3fn)
    weight_scales = (
        runs[:, :, 0].transpose(0, 1).reshape(submatrix.runs, outputs).contiguous().view(torch.float32)
    )
    # cuBLAS wants both sets of scales run by run.
    activations = codes.view(torch.float8_e4m3fn)
    out.copy_(
        torch._scaled_mm(activations, weights.T, scales.T.contiguous().T, weight_scales, out_dtype=out.dtype)
    )
