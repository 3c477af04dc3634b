"""LoRA adapters in plain torch. `graph/adapter_parts.py` gives the layout and the formula."""

from torch import Tensor

from shardline.graph.adapter_parts import ABSENT, WHOLE, PartRecord, parts_at


def adapt(y: Tensor, x: Tensor, slots: Tensor, directory: Tensor, pool: Tensor, site: int) -> Tensor:
    """`x` is the matmul's `[rows, inputs]`, or else the `[rows]` token ids that were looked up."""
    out = y.float().clone()
    for slot in filter(None, slots.long().unique().tolist()):
        rows = (slots[:, 0] == slot).nonzero()[:, 0]
        for part in parts_at(directory[slot].tolist(), site):
            if x.dim() == 1:
                own = rows[(x[rows] >= part.first) & (x[rows] < part.first + part.count)]
                out[own] = _embedded(out[own], x[own] - part.first, part, pool[slot - 1])
            else:
                columns = slice(part.first, part.first + part.count)
                out[rows, columns] = _multiplied(out[rows, columns], x[rows].float(), part, pool[slot - 1])
    return out.to(y.dtype)


def _multiplied(y: Tensor, x: Tensor, part: PartRecord, weights: Tensor) -> Tensor:
    if part.rank == WHOLE:
        return _offset(x @ _array(weights, part.a, part.count, x.shape[1]).T, part, weights)
    return _with_low_rank(y, x @ _array(weights, part.a, part.rank, x.shape[1]).T, part, weights)


def _embedded(y: Tensor, rows: Tensor, part: PartRecord, weights: Tensor) -> Tensor:
    width = y.shape[1] if part.rank == WHOLE else part.rank
    looked_up = weights[part.a :][: part.count * width].view(part.count, width)[rows].float()
    return looked_up if part.rank == WHOLE else _with_low_rank(y, looked_up, part, weights)


def _with_low_rank(y: Tensor, shrunk: Tensor, part: PartRecord, weights: Tensor) -> Tensor:
    if part.gain != ABSENT:
        y = y + y * _array(weights, part.gain, 1, y.shape[1])
    return _offset(y + shrunk @ _array(weights, part.b, part.rank, y.shape[1]), part, weights)


def _offset(y: Tensor, part: PartRecord, weights: Tensor) -> Tensor:
    return y if part.offset == ABSENT else y + _array(weights, part.offset, 1, y.shape[1])


def _array(weights: Tensor, start: int, rows: int, width: int) -> Tensor:
    return weights[start : start + rows * width].view(rows, width).float()
