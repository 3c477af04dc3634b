"""Drafts that start from the model's last hidden state: a head for multi-token prediction, and Gemma 4's
assistant. Each is given that state as its rows, and its `hidden` begins with the state for its next token.
"""

from dataclasses import dataclass

import torch

from shardline.graph.attributes import GivenRows
from shardline.graph.cache import LayerCache
from shardline.graph.graph import Graph
from shardline.graph.nodes import Attend, Value
from shardline.graph.ops import Ops
from shardline.graph.trace import trace
from shardline.layers import Layer
from shardline.layers.linear import ColumnParallelLinear, StoredAs
from shardline.models.config import Config
from shardline.models.decoder import Decoder, MtpLayers, in_turn, run_sublayers
from shardline.models.drafts.draft import Clusters, Draft, Proposer
from shardline.models.families import gemma4
from shardline.models.loader import CACHE_DTYPES, ModelLoader
from shardline.problems import Problem, Problems
from shardline.weights.checkpoint import Checkpoint
from shardline.weights.handles import Slice, Vector
from shardline.weights.sharding import ShardPlan

ASSISTANTS = ("gemma4_assistant", "gemma4_unified_assistant")


def _embedding_and_state(ops: Ops, model: Decoder, width: int) -> tuple[Value, Value]:
    """Gives `[tokens, hidden]` and `[tokens, width]`."""
    embedded = ops.all_reduce(model.embedded(ops, model.tokens.look_up(ops)))
    return embedded, ops.look_up(GivenRows(width), 0, width)


@dataclass(frozen=True)
class MtpHead:
    model: Decoder
    layers: MtpLayers

    def hidden(self, ops: Ops) -> Value:
        embedded, state = _embedding_and_state(ops, self.model, self.layers.width)
        return self.layers.rest(ops, self.layers.join(ops, embedded, state))

    def logits(self, ops: Ops, hidden: Value) -> Value:
        return self.model.head.score(ops, self.layers.finish(ops, ops.select_rows(hidden)))


def build_mtp(loader: ModelLoader, model: Decoder, plan: ShardPlan, max_draft_tokens: int) -> Draft:
    """It reads through a second `Checkpoint`, so that its weights and its problems stay apart."""
    twin, checkpoint = loader.build(plan, Problems())
    assert isinstance(twin, Decoder) and twin.read_mtp
    first = len(checkpoint.weights)
    head = MtpHead(model, twin.read_mtp())
    checkpoint.tensor_index.report(unused_too=False)
    checkpoint.problems.raise_first()
    # It begins each step with the positions that the model computed in the last one.
    return Draft(Proposer.MTP, trace(head, plan.ranks), checkpoint.weights[first:], lag=max_draft_tokens + 1)


@dataclass(frozen=True)
class Assistant:
    model: Decoder
    own: Decoder
    before: Layer
    # The first gives the next state, and any second the clusters' scores.
    after: list[Layer]

    def hidden(self, ops: Ops) -> Value:
        both = _embedding_and_state(ops, self.model, self.model.tokens.matrix.inputs)
        x = self.before(ops, ops.concatenate(both))
        x = in_turn(*self.own.finish)(ops, run_sublayers(self.own.sublayers, ops, x, x))
        return ops.concatenate([*(layer(ops, x) for layer in self.after), x])

    def logits(self, ops: Ops, hidden: Value) -> Value:
        width = self.own.head.matrix.inputs
        return self.own.head.score(
            ops, ops.select_rows(ops.columns(hidden, [hidden.width - width, width])[1])
        )


def build_assistant(loader: ModelLoader, model: Decoder, graph: Graph, plan: ShardPlan) -> Draft:
    """`loader` is the assistant's, and `graph` the model's."""
    problems, width = Problems(), model.tokens.matrix.inputs
    checkpoint = Checkpoint(loader.source, plan, problems, loader.quantization, "", CACHE_DTYPES[""])
    config = Config(loader.config)
    caches = [cache for cache in graph.caches if isinstance(cache, LayerCache)]
    if config.count("backbone_hidden_size", 1536) != width or len({cache.group for cache in caches}) != 2:
        raise _made_for_another(f"its `backbone_hidden_size` or its layers are not this model's ({width})")
    text = Config(loader.text_config, path="text_config.").with_values(vocab_size_per_layer_input=1)
    own = gemma4.build(text.with_values(hidden_size_per_layer_input=0), checkpoint, caches)
    own_width = own.head.matrix.inputs

    def linear(module: str, outputs: int, inputs: int) -> Layer:
        return ColumnParallelLinear.whole(checkpoint, module, outputs, inputs, StoredAs())

    before, after = (
        linear("pre_projection", own_width, 2 * width),
        [linear("post_projection", width, own_width)],
    )
    clusters = None
    if config.flag("use_ordered_embeddings", False):
        count = config.count("num_centroids", 2048)
        config.require_divisor("num_centroids", count, "vocab_size", own.vocabulary)
        after.append(linear("masked_embedding.centroids", count, own_width))
        shape, integers = (own.vocabulary,), (torch.int64, torch.int32)
        if stored := checkpoint.tensor_index.find("masked_embedding.token_ordering", shape, integers):
            ordering = Vector((Slice(stored, range(1), range(own.vocabulary)),), own.vocabulary)
            clusters = Clusters(ordering, count, config.count("centroid_intermediate_top_k", 32, count))
    config.finish()
    checkpoint.tensor_index.report(unused_too=plan.ranks == 1)
    problems.raise_first()
    own_graph = trace(Assistant(model, own, before, after), plan.ranks)
    _check_heads(own_graph, graph)
    borrowed = {cache: cache for cache in own_graph.caches}
    return Draft(
        Proposer.ASSISTANT, own_graph, checkpoint.weights, borrowed=borrowed, clusters=clusters, lag=1
    )


def _check_heads(own: Graph, of_model: Graph) -> None:
    held = {node.cache: node.heads.key_values for node in of_model.nodes if isinstance(node, Attend)}
    for node in (node for node in own.nodes if isinstance(node, Attend)):
        if node.q.width != len(node.heads.queries) * node.cache.key_dim:
            raise _made_for_another("its heads have another size than this model's")
        if node.heads.key_values != held[node.cache]:
            message = "the assistant's heads do not read the keys that each shard holds"
            raise Problem("shards", "--num-shard", message, "Use fewer shards, or this model's own assistant")


def _made_for_another(how: str) -> Problem:
    return Problem("config", "--draft-model", f"the assistant was made for another model: {how}")
