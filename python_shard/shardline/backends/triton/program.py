"""A trace as calls of `TritonOps`, with neighbouring ops fused."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from shardline.graph.interface import Ops
from shardline.graph.trace import ROOM, TORCH, Node, Trace, Value


@dataclass(frozen=True)
class Instruction:
    method: str
    arguments: tuple[Any, ...]
    # The nodes whose results it gives.
    results: tuple[int, ...]
    # The ops that it stands for.
    ops: tuple[str, ...]

    @property
    def read(self) -> list[int]:
        return [each.producer for each in self.arguments if isinstance(each, Value)]

    def run(self, ops: Ops, tensors: dict[int, Tensor]) -> None:
        given = [tensor_of(each, tensors) if isinstance(each, Value) else each for each in self.arguments]
        found = getattr(ops, self.method)(*given)
        tensors.update(zip(self.results, found if isinstance(found, tuple) else [found], strict=True))


def tensor_of(value: Value, tensors: dict[int, Tensor]) -> Tensor:
    whole = tensors[value.producer]
    return whole if whole.shape[1] == value.width else whole.narrow(1, value.start, value.width)


def plain(index: int, node: Node) -> Instruction:
    """A node lists its arguments in the native kernels' order, which differs here and there."""
    orders: dict[str, Callable[..., tuple[Any, ...]]] = {
        "scale": lambda x, factors, number: (x, number, factors),
        "route": lambda logits, bias, routing, _: (logits, routing, bias),
        "attend": lambda *given: given[:6],
        "experts": lambda *given: given[:3],
        "all_gather": lambda x, local: (x, local, node.shape.width),
    }
    arguments = orders[node.op](*node.arguments) if node.op in orders else node.arguments
    return Instruction(node.op, arguments, (index,), (node.op,))


class Program:
    """Ops that are `replaced` by the reference's are not fused."""

    def __init__(self, trace: Trace, replaced: Collection[str]) -> None:
        self._nodes, self.logits = trace.nodes, trace.logits
        self.unfused = {
            at: plain(at, node) for at, node in enumerate(trace.nodes) if node.op not in (ROOM, TORCH)
        }
        self._readers = Counter(read for each in self.unfused.values() for read in each.read)
        self._fused = dict(self.unfused)
        for index, instruction in self.unfused.items():
            fused = self._add_and_norm(index) or self._rotate_and_attend(index) or self._sum_in_place(index)
            if fused and not any(op in replaced for op in fused.ops):
                for merged in self.merged_into(fused, instruction):
                    del self._fused[merged]
                self._fused[index] = fused
        self.body = [each for index, each in self._fused.items() if index < trace.head_start]
        self.head = [each for index, each in self._fused.items() if index >= trace.head_start]
        made = {result for each in self.body for result in each.results}
        # What the head needs of the body is kept, so that it can be run again for other rows.
        self._kept = {trace.logits.producer} | {at for each in self.head for at in each.read if at in made}
        last_readers = {
            at: each.results for each in (*self.body, *self.head) for at in (*each.results, *each.read)
        }
        self._released: dict[tuple[int, ...], list[int]] = {}
        for at, reader in last_readers.items():
            if at not in self._kept:
                self._released.setdefault(reader, []).append(at)

    def run(self, instructions: Sequence[Instruction], ops: Ops, tensors: dict[int, Tensor]) -> None:
        for instruction in instructions:
            instruction.run(ops, tensors)
            for at in self._released.get(instruction.results, ()):
                del tensors[at]

    def members(self, instruction: Instruction) -> list[Instruction]:
        """The unfused instructions that do the same."""
        last = self.unfused[instruction.results[-1]]
        return [*(self.unfused[at] for at in self.merged_into(instruction, last)), last]

    @staticmethod
    def merged_into(fused: Instruction, last: Instruction) -> list[int]:
        return last.read[: len(fused.ops) - 1]

    def _add_and_norm(self, index: int) -> Instruction | None:
        norm = self.unfused[index]
        if norm.method not in ("rms_norm", "layer_norm"):
            return None
        x, weight, *rest = norm.arguments
        # Nothing may read the sum before the norm has made it.
        if x.producer != index - 1 or not self._is_whole(x, "add"):
            return None
        bias, epsilon = (None, *rest)[-2:]
        arguments = (*self._nodes[x.producer].arguments, weight, bias, epsilon)
        return Instruction("add_and_norm", arguments, (x.producer, index), ("add", norm.method))

    def _rotate_and_attend(self, index: int) -> Instruction | None:
        attend = self.unfused[index]
        if attend.method != "attend":
            return None
        q, k, v, cache, *rest = attend.arguments
        if (
            cache.latent
            or k is None
            or not all(self._is_whole(x, "rotate") and self._readers[x.producer] == 1 for x in (q, k))
        ):
            return None
        (plain_q, *turn), (plain_k, *other_turn) = (self._nodes[x.producer].arguments for x in (q, k))
        if turn != other_turn or turn[1:] != [cache.key_dim, 0]:
            return None
        arguments = (plain_q, plain_k, v, cache, *rest, turn[0])
        return Instruction("rotate_and_attend", arguments, (index,), ("rotate", "rotate", "attend"))

    def _sum_in_place(self, index: int) -> Instruction | None:
        total = self.unfused[index]
        if total.method != "all_reduce":
            return None
        (x,) = total.arguments
        is_spare = self._is_whole(x, self._nodes[x.producer].op) and self._readers[x.producer] == 1
        return Instruction("all_reduce_in_place", (x,), (index,), total.ops) if is_spare else None

    def _is_whole(self, value: Value, op: str) -> bool:
        node = self._nodes[value.producer]
        return node.op == op and node.shape.width == value.width
