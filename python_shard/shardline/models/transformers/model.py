"""A transformers model, as the engine and the memory plan see any model."""

import torch

from shardline.graph.inputs import Rows, StepInput, StepInputs
from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.graph.torch_model import TorchModel
from shardline.graph.trace import Tracer
from shardline.models.transformers.forward import Forward, Method, Span
from shardline.models.transformers.names import Names
from shardline.models.transformers.proxies import Proxies
from shardline.models.transformers.rehearsal import MAX_RECOMPUTED_CONTEXT, Verdict
from shardline.models.transformers.skeleton import Skeletons
from shardline.models.transformers.weights import Weights
from shardline.problems import Problem
from shardline.weights.checkpoint import Checkpoint

DEFAULT_CONTEXT = 2048
CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "context_length")
# A tracer's step is one token of a sequence that no slot holds.
TRACED = Span(-1, 0, 1)


class TransformersModel(TorchModel):
    def __init__(self, skeletons: Skeletons, verdict: Verdict, checkpoint: Checkpoint) -> None:
        if verdict.own_cache and checkpoint.cache_dtype:
            message = f"`--kv-cache-dtype` cannot apply to this model, which runs {verdict.method.value}"
            raise Problem("arguments", "--kv-cache-dtype", message, "Leave the flag out")
        skeleton = skeletons.make(verdict.method.attention)
        names = Names(skeleton, checkpoint.tensor_index)
        proxies = Proxies(skeleton, verdict.plain, verdict.idle)
        checkpoint.excuse_under(*(f"{name}." for name in verdict.idle))
        self._weights = Weights(proxies, names, checkpoint)
        self._forward = Forward(proxies, verdict.body, verdict.method)
        self._inputs: StepInputs | None = None
        self.method = verdict.method.value
        self.own_cache = verdict.own_cache
        self.rotary_limit = self._forward.rotaries.limit

        config = skeletons.text_config
        stated = next((size for key in CONTEXT_KEYS if (size := getattr(config, key, None) or 0) > 0), None)
        self.context: int = stated or DEFAULT_CONTEXT
        self.context_is_fixed = bool(stated) and not getattr(config, "rope_parameters", None)
        if verdict.method is Method.RECOMPUTED:
            self.context, self.context_is_fixed = min(self.context, MAX_RECOMPUTED_CONTEXT), True
        tracer = Tracer(checkpoint.plan.ranks)
        self.vocabulary: int = self.logits(tracer, self.hidden(tracer)).width

    def attach(self, inputs: StepInputs) -> None:
        self._inputs = inputs

    def forget(self, slot: int) -> None:
        self._forward.sequences.pop(slot, None)

    def hidden(self, ops: Ops) -> Value:
        self._weights.use(ops)
        self._weights.rows_kind = Rows.TOKENS
        ids = ops.read_input(StepInput.TOKEN_IDS)
        if isinstance(ops, Tracer):
            hidden = self._forward.hidden(ids, [TRACED], torch.ones(1, dtype=torch.int64))
            self.forget(TRACED.slot)
            return ops.from_torch(hidden)
        assert self._inputs
        spans: list[Span] = []
        rows = 0
        while rows < len(ids):
            spans.append(span := Span(*self._inputs.spans[len(spans)].tolist()))
            rows += span.tokens
        return ops.from_torch(self._forward.hidden(ids, spans, self._inputs.rotary_lengths[:rows].long()))

    def logits(self, ops: Ops, hidden: Value) -> Value:
        self._weights.rows_kind = Rows.LOGITS
        return ops.from_torch(self._forward.logits(ops.to_torch(ops.select_rows(hidden))), Rows.LOGITS)
