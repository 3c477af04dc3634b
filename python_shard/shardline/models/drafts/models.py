"""Drafts that are whole decoders: a smaller model, or the model itself in 4 bits."""

from shardline.graph.graph import Graph
from shardline.graph.trace import trace
from shardline.models.decoder import Decoder
from shardline.models.drafts.draft import Draft, Proposer
from shardline.models.loader import ModelLoader
from shardline.problems import Problem, Problems
from shardline.weights.checkpoint import Checkpoint
from shardline.weights.sharding import ShardPlan

SELF_QUANTIZE = "int4"


def build_draft_model(loader: ModelLoader, plan: ShardPlan) -> Draft:
    try:
        model, checkpoint = _build(loader, plan)
    except Problem as problem:
        if problem.kind != "shards":
            raise
        # It has fewer heads than there are ranks, so each runs all of it.
        model, checkpoint = _build(loader, ShardPlan(0, 1))
    graph = trace(model, checkpoint.plan.ranks)
    if model.context_is_fixed:
        return Draft(Proposer.DRAFT_MODEL, graph, checkpoint.weights, model.context)
    return Draft(Proposer.DRAFT_MODEL, graph, checkpoint.weights)


def build_self(loader: ModelLoader, of_model: Graph, plan: ShardPlan) -> Draft:
    """It works in the model's own KV cache, where the exact weights then overwrite what it has written."""
    model, checkpoint = _build(loader.with_quantize(SELF_QUANTIZE), plan)
    graph = trace(model, plan.ranks)
    return Draft(
        Proposer.SELF,
        graph,
        checkpoint.weights,
        borrowed=dict(zip(graph.caches, of_model.caches, strict=True)),
    )


def _build(loader: ModelLoader, plan: ShardPlan) -> tuple[Decoder, Checkpoint]:
    if not loader.is_built_in:
        family = str(loader.text_config.get("model_type"))[:80]
        raise Problem(
            "config", "--draft-model", f"a `{family}` cannot draft, since it is none of our own families"
        )
    problems = Problems()
    model, checkpoint = loader.build(plan, problems)
    problems.raise_first()
    assert isinstance(model, Decoder)
    return model, checkpoint
