"""Puts together all that one rank runs: the model's graph, any vision tower, and any sites for adapters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from shardline.adapters.sites import Sites, with_sites
from shardline.adapters.targets import Target, targets_of
from shardline.graph.cache import RECURRENT
from shardline.graph.graph import Graph
from shardline.graph.ops import Model
from shardline.graph.trace import trace
from shardline.models.config import Config
from shardline.models.decoder import Decoder
from shardline.models.drafts.draft import Draft, Proposer
from shardline.models.drafts.heads import build_assistant, build_mtp
from shardline.models.drafts.models import build_draft_model, build_self
from shardline.models.loader import PROCESSOR_FILES, ModelLoader, ServedModel
from shardline.models.pooling import Pooling, WithoutHead
from shardline.models.vision import TOWERS
from shardline.models.vision.text_side import TextSide, with_features
from shardline.models.vision.tower import Tower, TowerSource
from shardline.problems import Problem, Problems
from shardline.proto import control_pb2 as control
from shardline.weights.checkpoint import Checkpoint
from shardline.weights.handles import Weight
from shardline.weights.sharding import ShardPlan

# These serve two sequences with three draft tokens each. Further sequences of a step go without.
MIN_SPARE_STATES = 8


@dataclass(frozen=True)
class Vision:
    tower: Tower
    graph: Graph
    text_side: TextSide
    max_pixels: int


@dataclass(frozen=True)
class Assembly:
    graph: Graph
    weights: Sequence[Weight]
    checkpoint: Checkpoint
    # How many token ids the model takes, without any that adapters add.
    vocabulary: int
    pooling: Pooling | None = None
    vision: Vision | None = None
    sites: Sites | None = None
    draft: Draft | None = None
    # For one sequence in one step. It is 0 without speculative decoding.
    max_draft_tokens: int = 0

    @property
    def spare_states(self) -> int:
        """A recurrent model keeps its state after each draft token, and after the token before them."""
        is_needed = self.max_draft_tokens and RECURRENT in self.graph.groups
        return max(MIN_SPARE_STATES, self.max_draft_tokens + 1) if is_needed else 0

    @property
    def targets(self) -> list[Target]:
        if self.graph.eager:
            message = "adapters cannot be applied to this model, which is served through transformers"
            hint = "Merge the adapter into it with PEFT's `merge_and_unload()`, and serve the result"
            raise Problem("adapter", "--lora-adapters", message, hint)
        return targets_of(self.graph, self.checkpoint)

    def with_adapters(self, sizes: control.AdapterPool) -> "Assembly":
        graph, sites = with_sites(self.graph, self.targets, sizes)
        return replace(self, graph=graph, weights=[*self.weights, sites.directory, sites.pool], sites=sites)


@dataclass(frozen=True)
class Drafting:
    proposer: Proposer
    max_tokens: int
    # This is a draft model's or an assistant's.
    loader: ModelLoader | None = None


def assemble(
    loader: ModelLoader,
    model: ServedModel,
    checkpoint: Checkpoint,
    images: control.Images | None = None,
    drafting: Drafting | None = None,
) -> Assembly:
    """Without `images`, any tower is left out."""
    if drafting and drafting.proposer in (Proposer.MTP, Proposer.ASSISTANT) and isinstance(model, Decoder):
        model = replace(model, gives_hidden=True)
    assembly = _assemble_model(loader, model, checkpoint, images)
    if not drafting:
        return assembly
    draft = _build_draft(drafting, loader, model, assembly)
    weights = [*assembly.weights, *(draft.weights if draft else ())]
    return replace(assembly, weights=weights, draft=draft, max_draft_tokens=drafting.max_tokens)


def _build_draft(
    drafting: Drafting, loader: ModelLoader, model: ServedModel, assembly: Assembly
) -> Draft | None:
    plan = assembly.checkpoint.plan
    match drafting.proposer:
        case Proposer.NGRAMS:
            return None
        case Proposer.DRAFT_MODEL if drafting.loader:
            return build_draft_model(drafting.loader, plan)
        case Proposer.SELF:
            return build_self(loader, assembly.graph, plan)
        case Proposer.MTP if isinstance(model, Decoder):
            return build_mtp(loader, model, plan, drafting.max_tokens)
        case Proposer.ASSISTANT if drafting.loader and isinstance(model, Decoder):
            return build_assistant(drafting.loader, model, assembly.graph, plan)
    raise Problem("config", "--draft-model", "this draft needs a model of one of our own families")


def _assemble_model(
    loader: ModelLoader, model: ServedModel, checkpoint: Checkpoint, images: control.Images | None
) -> Assembly:
    ranks, pooling = checkpoint.plan.ranks, loader.pooling
    if images is None or not isinstance(model, Decoder):
        traced: Model = model
        if pooling and not pooling.reads_logits and isinstance(model, Decoder):
            traced = WithoutHead(model)
        return Assembly(trace(traced, ranks), checkpoint.weights, checkpoint, model.vocabulary, pooling)
    vision = read_vision(loader, model, checkpoint.plan, images)
    decoder = with_features(model, vision.tower.source.text_width, vision.tower.deep_layers)
    weights = [*checkpoint.weights, *vision.tower.checkpoint.weights]
    graph = vision.text_side.rewrite(trace(decoder, ranks))
    return Assembly(graph, weights, checkpoint, model.vocabulary, vision=vision)


def read_vision(loader: ModelLoader, model: ServedModel, plan: ShardPlan, images: control.Images) -> Vision:
    """Raises the reason why the tower cannot be served, if there is one."""
    kind = str(loader.config.get("model_type"))
    if kind not in TOWERS or not isinstance(model, Decoder) or loader.pooling:
        use = "for embeddings" if loader.pooling else "here"
        raise Problem("config", "model_type", f"the tower of a `{kind[:80]}` cannot be run {use}")
    if not loader.processor:
        raise Problem("file", PROCESSOR_FILES[1], f"there is no readable `{PROCESSOR_FILES[1]}`")
    try:
        tower = _read_tower(loader, model, plan, images)
    except Problem as problem:
        if problem.kind != "shards":
            raise
        # It has fewer heads than there are ranks, so each runs all of it.
        tower = _read_tower(loader, model, ShardPlan(0, 1), images)
    text = Config(loader.text_config)
    text_side = TextSide.of(kind, text)
    text.finish()
    return Vision(tower, trace(tower, tower.checkpoint.plan.ranks), text_side, images.max_pixels)


def _read_tower(loader: ModelLoader, model: Decoder, plan: ShardPlan, images: control.Images) -> Tower:
    """`--quantize` and `--kv-cache-dtype` are the text model's alone."""
    problems = Problems()
    checkpoint = Checkpoint(loader.source, plan, problems, loader.quantization)
    config, processor = Config(loader.config), Config(loader.processor, PROCESSOR_FILES[1])
    source = TowerSource(config, processor, checkpoint, model.tokens.matrix.inputs, images)
    tower = TOWERS[loader.config["model_type"]](source)
    tower.finish_settings()
    checkpoint.tensor_index.report(unused_too=False)
    problems.raise_first()
    return tower
