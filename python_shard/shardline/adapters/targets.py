"""Lists the matmuls and look-ups of one rank's graph that an adapter could change."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from shardline.adapters.files import canonical
from shardline.graph.graph import Graph
from shardline.graph.inputs import StepInput
from shardline.graph.nodes import Embed, Linear, MixExperts, Node
from shardline.weights.checkpoint import Checkpoint, Origin, Role
from shardline.weights.handles import Matrix, Vector

HEAD = "lm_head"


class Kind(Enum):
    MATMUL = auto()
    EMBEDDING = auto()
    HEAD = auto()
    # These two give the logits of the tokens that an adapter adds, and hide them from all other rows.
    ADDED_LOGITS = auto()
    ADDED_MASK = auto()


@dataclass(frozen=True)
class Expert:
    # The canonical name of the module that holds all experts.
    stack: str
    number: int
    count: int
    is_down: bool
    is_interleaved: bool


@dataclass(frozen=True, eq=False)
class Target:
    kind: Kind
    node: Node
    matrix: Matrix
    bias: Vector | None
    # Its modules have their canonical names.
    origin: Origin
    expert: Expert | None = None
    # For a head, this is the embedding that shares its weights.
    tied_to: str = ""
    # These are the names by which an adapter's pool lists it.
    names: set[str] = field(default_factory=set)


def targets_of(graph: Graph, checkpoint: Checkpoint) -> list[Target]:
    """They come in the order of the graph, and each expert's two matmuls follow each other."""
    return [target for node in graph.nodes for target in _of_node(node, checkpoint)]


def _of_node(node: Node, checkpoint: Checkpoint) -> Iterator[Target]:
    match node:
        case Embed(indexes=StepInput.TOKEN_IDS) if origin := _origin(node.table, checkpoint):
            # A tied pair may be stored under the head's name alone.
            origin = _renamed(origin, "embed_tokens") if origin.shards[0].module == HEAD else origin
            yield Target(Kind.EMBEDDING, node, node.table, None, origin, names={origin.shards[0].module})
        case Linear() if (origin := _origin(node.matrix, checkpoint)) and origin.role is Role.VOCABULARY:
            stored = origin.shards[0].module
            tied_to = "" if stored.endswith(("head", "embed_out")) else stored
            for kind in (Kind.HEAD, Kind.ADDED_LOGITS, Kind.ADDED_MASK):
                head = _renamed(origin, HEAD)
                yield Target(kind, node, node.matrix, None, head, tied_to=tied_to, names={HEAD})
        case Linear() if (origin := _origin(node.matrix, checkpoint)) and origin.role is not Role.GROUPED:
            names = {shard.module for shard in origin.shards}
            yield Target(Kind.MATMUL, node, node.matrix, node.bias, origin, names=names)
        case MixExperts(experts=experts):
            pairs = zip(experts.gates_and_ups, experts.downs, strict=True)
            for number, pair in enumerate(pairs, experts.first):
                for is_down, matrix in zip((False, True), pair, strict=True):
                    origin = _origin(matrix, checkpoint)
                    assert origin
                    stack = origin.shards[0].module.rpartition(f".{number}.")[0]
                    expert = Expert(stack, number, experts.count, is_down, checkpoint.interleaves_experts)
                    bias = experts.biases.get(matrix)
                    yield Target(Kind.MATMUL, node, matrix, bias, origin, expert, names={stack})


def _origin(matrix: Matrix, checkpoint: Checkpoint) -> Origin | None:
    origin = checkpoint.origins.get(matrix)
    shards = [replace(shard, module=canonical(shard.module)) for shard in origin.shards] if origin else []
    return origin and replace(origin, shards=shards)


def _renamed(origin: Origin, name: str) -> Origin:
    return replace(origin, shards=[replace(origin.shards[0], module=name)])
