"""A transformers model whose weights are our handles.

Each matmul is split by output and gathered again, so the model's own code sees whole tensors and needs
no plan of its own. That takes more collectives than our families do.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.integrations.moe import _default_apply_gate

from shardline.graph.attributes import Experts, Scoring
from shardline.graph.inputs import Rows, StepInput
from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.graph.trace import Tracer
from shardline.layers.embedding import VocabParallelEmbedding, embedding_and_head
from shardline.layers.moe import USUAL_NAMES, MoeShape, read_experts
from shardline.models.config import ACTIVATIONS
from shardline.models.transformers.attention import PagedAttention
from shardline.weights.checkpoint import Checkpoint, OutputShard, Role
from shardline.weights.handles import Matrix, Vector

# Any other parameter is held whole by every rank, in float32.
MAX_PLAIN_ELEMENTS = 1 << 26
DEFAULT_CONTEXT = 2048


class WeightProxy:
    """Stands where a module's weight was, and works only in the one call that such a module makes."""

    def __init__(
        self, name: str, like: Tensor, call: Callable[..., Tensor], replacement: Callable[[Tensor], Tensor]
    ) -> None:
        self.name, self.call, self.replacement = name, call, replacement
        self.shape = like.shape
        self.dtype = like.dtype
        self.device = like.device

    @classmethod
    def __torch_function__(
        cls, call: Any, _: object, arguments: tuple[Any, ...], named: Any = None
    ) -> Tensor:
        proxy = next(each for each in (*arguments, *(named or {}).values()) if isinstance(each, WeightProxy))
        if call is not proxy.call:
            raise NotImplementedError(f"it uses `{proxy.name}` in `{call.__name__}`")
        result = proxy.replacement(arguments[0])
        bias = (*arguments, (named or {}).get("bias"))[2] if call is nn.functional.linear else None
        return result if bias is None else result + bias


class TransformersModel:
    def __init__(self, model: Any, checkpoint: Checkpoint) -> None:
        self._model, self._checkpoint = model, checkpoint
        self._attention = PagedAttention(checkpoint)
        self._rows_kind = Rows.TOKENS
        self._ops: Ops = Tracer(1)
        self._proxies: list[WeightProxy] = []
        self._plain: list[tuple[nn.Module, str, Tensor, Vector | None]] = []
        self._unit = checkpoint.constant(1, 1.0)
        self._rename_tensors()
        self._take_tables()
        for name, module in model.named_modules():
            module.shardline_attend = self._attend
            self._take_module(name, module)
        self.context: int = getattr(model.config, "max_position_embeddings", None) or DEFAULT_CONTEXT
        self.context_is_fixed = not getattr(model.config, "rope_parameters", None)
        self._dry_run()

    @torch.no_grad()
    def hidden(self, ops: Ops) -> Value:
        self._use(ops)
        self._attention.calls = 0
        self._rows_kind = Rows.TOKENS
        tokens = ops.read_input(StepInput.TOKEN_IDS)[None]
        positions = ops.read_input(StepInput.POSITIONS)[None]
        self._output = self._model.base_model(input_ids=tokens, position_ids=positions, use_cache=False)
        return ops.from_torch(self._output.last_hidden_state[0])

    @torch.no_grad()
    def logits(self, ops: Ops, hidden: Value) -> Value:
        """Runs the whole model with its body's result in place, since families differ in what follows."""
        self._rows_kind = Rows.LOGITS
        output = copy.copy(self._output)
        body = self._model.base_model
        output["last_hidden_state"] = selected = ops.to_torch(ops.select_rows(hidden))[None]
        body.forward = lambda *_, **__: output
        try:
            tokens = torch.zeros(selected.shape[:2], dtype=torch.int64, device=selected.device)
            return ops.from_torch(self._model(input_ids=tokens, use_cache=False).logits[0], Rows.LOGITS)
        finally:
            del body.forward

    def _dry_run(self) -> None:
        """Runs one step on zeros, which shows what the model does with its weights before any are read."""
        tracer = Tracer(self._checkpoint.plan.ranks)
        hidden = self.hidden(tracer)
        calls = self._attention.calls
        self.vocabulary: int = self.logits(tracer, hidden).width
        if calls < self._model.config.num_hidden_layers or self._attention.calls != calls:
            raise NotImplementedError("its layers do not all use transformers' attention interface")

    def _use(self, ops: Ops) -> None:
        """Puts a back end's tensors in place, and proves that no parameter is left without one."""
        if ops is self._ops:
            return
        self._ops, like = ops, ops.read_vector(self._unit)
        for proxy in self._proxies:
            proxy.dtype, proxy.device = like.dtype, like.device
        for module, name, original, vector in self._plain:
            place: dict[str, Any] = module._parameters if name in module._parameters else module._buffers
            place[name] = ops.read_vector(vector).view(original.shape) if vector else original.to(like.device)
        for name, tensor in (*self._model.named_parameters(), *self._model.named_buffers()):
            if tensor.is_meta:
                raise NotImplementedError(f"`{name}` does not come from the checkpoint")

    def _rename_tensors(self) -> None:
        """Gives the tensors the names that the model has in memory."""
        renamings = [
            each for each in get_model_conversion_mapping(self._model) if isinstance(each, WeightRenaming)
        ]
        tensor_index = self._checkpoint.tensor_index
        root = f"{self._model.base_model_prefix}."
        missing_root = "" if self._checkpoint.prefix(root) else root
        renamed = {
            rename_source_key(name, renamings, [])[0]: tensor for name, tensor in tensor_index.tensors.items()
        }
        outside = tuple(f"{name}." for name, _ in self._model.named_children())
        tensor_index.tensors = {
            name if name.startswith(outside) else missing_root + name: renamed[name] for name in renamed
        }

    def _take_tables(self) -> None:
        names = {module: name for name, module in self._model.named_modules()}
        embedding = self._model.get_input_embeddings()
        head = self._model.get_output_embeddings()
        tied = getattr(self._model.config, "tie_word_embeddings", False)
        rows, width = embedding.weight.shape
        tables = embedding_and_head(self._checkpoint, names[embedding], names[head], rows, width, tied)
        self._hold(names[embedding], embedding, nn.functional.embedding, partial(self._embed, tables[0]))
        self._hold(
            names[head],
            head,
            nn.functional.linear,
            partial(self._multiply, tables[1].matrix, tables[1].local, tables[1].rows),
        )

    def _take_module(self, name: str, module: Any) -> None:
        checkpoint = self._checkpoint
        # Routers are often linear modules too, which may have fewer outputs than there are shards.
        if (
            isinstance(module, nn.Linear)
            and "weight" in module._parameters
            and module.out_features >= checkpoint.plan.ranks
        ):
            outputs, inputs = module.weight.shape
            local = checkpoint.plan.share(outputs, f"outputs of `{name}`")
            role = Role.GATE if name.endswith((".gate", ".router")) else Role.LINEAR
            matrix = checkpoint.matrix([OutputShard(name, outputs, local)], inputs, range(inputs), role=role)
            self._hold(name, module, nn.functional.linear, partial(self._multiply, matrix, local, outputs))
        elif hasattr(module, "_apply_gate"):
            self._take_experts(name, module)
        for role, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            whole = f"{name}.{role}".removeprefix(".")
            computed = role in module._non_persistent_buffers_set
            if not computed and tensor.numel() > MAX_PLAIN_ELEMENTS:
                raise NotImplementedError(f"`{whole}` is large, and no linear module's weight")
            vector = None if computed else checkpoint.whole(whole, tuple(tensor.shape))
            self._plain.append((module, role, tensor, vector))

    def _take_experts(self, name: str, module: Any) -> None:
        usual = type(module)._apply_gate is _default_apply_gate and module.has_gate and module.is_concatenated
        activation = ACTIVATIONS.get(getattr(self._model.config, "hidden_act", ""))
        if not (usual and activation) or module.is_transposed or len(list(module.parameters())) != 2:
            raise NotImplementedError(f"the experts of `{name}` are not plain gated MLPs")
        count, hidden, inner = module.down_proj.shape
        names = ("w1", "w3", "w2") if self._checkpoint.formats.is_stored(f"{name}.0.w1") else USUAL_NAMES
        experts = read_experts(self._checkpoint, name, MoeShape(hidden, count, inner, activation), names)
        del module.gate_up_proj, module.down_proj
        module.forward = partial(self._mix, experts)

    def _hold(
        self, name: str, module: Any, call: Callable[..., Tensor], replacement: Callable[[Tensor], Tensor]
    ) -> None:
        self._proxies.append(
            WeightProxy(f"{name}.weight", module._parameters.pop("weight"), call, replacement)
        )
        module.weight = self._proxies[-1]

    def _rows(self, x: Tensor) -> Value:
        return self._ops.from_torch(x.reshape(-1, x.shape[-1]), self._rows_kind)

    def _embed(self, table: VocabParallelEmbedding, tokens: Tensor) -> Tensor:
        ops = self._ops
        return ops.to_torch(ops.all_reduce(table.look_up(ops))).reshape(*tokens.shape, -1)

    def _multiply(self, matrix: Matrix, local: range, outputs: int, x: Tensor) -> Tensor:
        whole = self._ops.all_gather(self._ops.linear(self._rows(x), matrix, None), local, outputs)
        return self._ops.to_torch(whole).to(x.dtype).reshape(*x.shape[:-1], outputs)

    def _mix(self, experts: Experts, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        routes = self._rows(torch.cat([chosen.float(), weights.float()], dim=-1))
        return self._ops.to_torch(
            self._ops.all_reduce(self._ops.experts(self._rows(x), routes, experts))
        ).view_as(x)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, window: int | None, scoring: Scoring) -> Tensor:
        return self._attention(self._ops, q, k, v, window, scoring)
