"""Computes a transformers model's matmuls with our kernels, on the checkpoint's weights.

Each matmul is split by output and gathered again, so the model's own code sees whole tensors and needs
no plan of its own. That takes more collectives than our families do.
"""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from transformers.activations import ACT2FN
from transformers.integrations.moe import _default_apply_gate

from shardline.graph.attributes import Activation, Experts, Scoring
from shardline.graph.inputs import Rows
from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.graph.trace import Tracer
from shardline.layers.embedding import VocabParallelEmbedding, embedding_and_head
from shardline.layers.moe import USUAL_NAMES, MoeShape, read_experts, unstack
from shardline.models.config import ACTIVATIONS
from shardline.models.transformers.attention import PagedAttention
from shardline.models.transformers.names import Names
from shardline.models.transformers.proxies import Projection, Proxies, StackedExperts, mix_one_by_one
from shardline.weights.checkpoint import Checkpoint, OutputShard, Role
from shardline.weights.handles import Matrix, Vector
from shardline.weights.sources.source import StoredTensor
from shardline.weights.sources.stored import read_matrix

INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)


@dataclass(frozen=True)
class _Share:
    matrix: Matrix
    local: range
    outputs: int


class Weights:
    def __init__(self, proxies: Proxies, names: Names, checkpoint: Checkpoint) -> None:
        self._proxies, self._names, self._checkpoint = proxies, names, checkpoint
        proxies.compute = self
        self._ops: Ops = Tracer(1)
        self.rows_kind = Rows.TOKENS
        self._attention = PagedAttention(checkpoint)
        self._unit = checkpoint.constant(1, 1.0)
        # These three are by stored name, so tied modules share a matrix.
        self._shares: dict[str, _Share] = {}
        self._tables: dict[str, VocabParallelEmbedding] = {}
        self._stored: dict[str, str] = {}
        self._fused: dict[str, Experts] = {}
        self._expert_names: dict[str, tuple[str, ...]] = {}
        self._read_tables()
        for name, projection in proxies.projections.items():
            if name not in self._stored:
                self._stored[name] = names.stored_as(f"{name}.weight").removesuffix(".weight")
                self._read_share(self._stored[name], projection)
        for name, experts in proxies.experts.items():
            self._read_experts(name, experts)
        self._plain = [
            (place, key, place[key], None if computed else self._read_plain(name, place[key]))
            for name, place, key, computed in proxies.others()
        ]

    def use(self, ops: Ops) -> None:
        """Puts a back end's tensors in place."""
        if ops is self._ops:
            return
        self._ops, like = ops, ops.read_vector(self._unit)
        self._proxies.move_to(like)
        for place, key, original, stored in self._plain:
            if isinstance(stored, Vector):
                place[key] = ops.read_vector(stored).view(original.shape)
            elif stored and not isinstance(ops, Tracer):
                place[key] = read_matrix(stored).view(original.shape).to(like.device, original.dtype)
            else:
                place[key] = (
                    torch.zeros_like(original, device=like.device)
                    if original.is_meta
                    else original.to(like.device)
                )
        self._names.release()

    def multiply(self, name: str, x: Tensor) -> Tensor:
        return self._multiply(self._stored[name], x)

    def embed(self, name: str) -> Tensor:
        return self._ops.to_torch(self._ops.all_reduce(self._tables[name].look_up(self._ops)))

    def mix(self, name: str, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        ops = self._ops
        if fused := self._fused.get(name):
            routes = torch.cat([chosen.float(), weights.float()], dim=1)
            # The op takes an expert once for each row. LongCat names one again, as a filler.
            passes = chosen.shape[1] if (chosen.sort().values.diff() == 0).any() else 1
            parts = (
                ops.experts(ops.from_torch(x), ops.from_torch(routes[:, at::passes].contiguous()), fused)
                for at in range(passes)
            )
            return self._whole(ops.all_reduce(reduce(ops.add, parts)), x)
        *ups, down = self._expert_names[name]
        return mix_one_by_one(
            self._proxies.experts[name].module,
            x,
            chosen,
            weights,
            lambda expert, rows: torch.cat([self._multiply(f"{name}.{expert}.{up}", rows) for up in ups], 1),
            lambda expert, rows: self._multiply(f"{name}.{expert}.{down}", rows),
        )

    def attend(
        self, call: int, q: Tensor, k: Tensor, v: Tensor, window: int | None, scoring: Scoring
    ) -> Tensor:
        return self._attention(self._ops, call, q, k, v, window, scoring)

    def _multiply(self, stored: str, x: Tensor) -> Tensor:
        ops, share = self._ops, self._shares[stored]
        product = ops.linear(ops.from_torch(x, self.rows_kind), share.matrix, None)
        if len(share.local) < share.outputs:
            product = ops.all_gather(product, share.local, share.outputs)
        return self._whole(product, x)

    def _whole(self, value: Value, like: Tensor) -> Tensor:
        """A tracer gives one row, however many the model has made of a token."""
        return self._ops.to_torch(value).expand(len(like), -1).contiguous().to(like.dtype)

    def _read_tables(self) -> None:
        model, proxies = self._proxies.model, self._proxies
        names = {module: name for name, module in model.named_modules()}
        embedding, head = names.get(model.get_input_embeddings()), names.get(model.get_output_embeddings())
        if embedding in proxies.tables and head in proxies.projections:
            table = proxies.tables[embedding]
            if table == proxies.projections[head]:
                tied = self._names.are_tied(f"{embedding}.weight", f"{head}.weight")
                pair = embedding_and_head(
                    self._checkpoint, embedding, head, table.outputs, table.inputs, tied
                )
                self._tables[embedding], self._stored[head] = pair[0], head
                self._shares[head] = _Share(pair[1].matrix, pair[1].local, pair[1].rows)
        for name, table in proxies.tables.items():
            if name not in self._tables:
                stored = self._names.stored_as(f"{name}.weight").removesuffix(".weight")
                self._tables[name] = VocabParallelEmbedding(
                    self._checkpoint, stored, table.outputs, table.inputs
                )

    def _read_share(self, stored: str, projection: Projection) -> None:
        if stored in self._shares:
            return
        plan, outputs, inputs = self._checkpoint.plan, projection.outputs, projection.inputs
        # Routers are often linear modules too, which may have fewer outputs than there are shards.
        local = plan.share(outputs, f"outputs of `{stored}`") if outputs >= plan.ranks else range(outputs)
        role = Role.GATE if stored.endswith((".gate", ".router")) or "router." in stored else Role.LINEAR
        shard = OutputShard(stored, outputs, local)
        matrix = self._checkpoint.matrix([shard], inputs, range(inputs), projection.transposed, role)
        self._shares[stored] = _Share(matrix, local, outputs)

    def _read_experts(self, name: str, experts: StackedExperts) -> None:
        module, checkpoint = experts.module, self._checkpoint
        gated = ("w1", "w3", "w2") if checkpoint.formats.is_stored(f"{name}.0.w1") else USUAL_NAMES
        self._expert_names[name] = names = gated if module.has_gate else gated[1:]
        activation = _fused_activation(module)
        shape = MoeShape(experts.hidden, experts.count, experts.inner, activation or "identity")
        if activation:
            self._fused[name] = read_experts(checkpoint, name, shape, names)
            return
        transposed = unstack(checkpoint, name, shape, names).transposed
        for expert in range(experts.count):
            for each in names:
                sides = (shape.hidden, shape.inner) if each == names[-1] else (shape.inner, shape.hidden)
                self._read_share(f"{name}.{expert}.{each}", Projection(*sides, transposed))

    def _read_plain(self, name: str, like: Tensor) -> Vector | StoredTensor | None:
        stored, shape = self._names.stored_as(name), tuple(like.shape)
        if like.is_floating_point():
            return self._checkpoint.whole(stored, shape)
        return self._checkpoint.tensor_index.find(stored, shape, INTEGERS)


def _fused_activation(module: Any) -> Activation | None:
    """Gives our name for the experts' activation, if they are plain MLPs that one op computes."""
    is_plain = type(module)._apply_gate is _default_apply_gate and module.is_concatenated
    if not is_plain or module.has_bias or getattr(module, "has_post_expert_norm", False):
        return None
    if module.is_transposed or list(module.parameters()):
        return None
    x = torch.linspace(-4, 4, 17)
    alike = (ours for name, ours in ACTIVATIONS.items() if torch.equal(ACT2FN[name](x), module.act_fn(x)))
    return next(alike, None)
