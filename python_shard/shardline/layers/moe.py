"""A mixture of experts (MoE), in place of a layer's MLP.

Many small experts are dealt out whole (expert parallelism), and a few large ones are each split (tensor
parallelism); `ShardPlan.experts` chooses. Either way every rank sees every token, so one all-reduce does.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from shardline.graph.attributes import Activation, Experts, Routing
from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.layers import Layer
from shardline.layers.linear import ColumnParallelLinear, StoredAs
from shardline.weights.checkpoint import DOWN_BITS, Checkpoint, OutputShard, Role
from shardline.weights.stacked import Stacked

USUAL_NAMES = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class MoeShape:
    hidden: int
    experts: int
    inner: int
    activation: Activation
    # All have biases, and stacked experts are `[inputs, outputs]` with gate and up interleaved.
    as_gpt_oss: bool = False


def read_experts(
    checkpoint: Checkpoint,
    at: str,
    shape: MoeShape,
    names: Sequence[str] = USUAL_NAMES,
    stacks: Sequence[str] = (),
) -> Experts:
    """Expert `e` is the gate, up and down modules under `{at}.{e}`, unless all are stacked in two tensors.

    With two `names`, there is no gate. `stacks` names those two tensors, if they lie elsewhere than usual.
    """
    hidden, inner = shape.hidden, shape.inner
    stored_as = unstack(checkpoint, at, shape, names, stacks)
    local, columns = checkpoint.plan.experts(shape.experts, inner)
    ups, downs = [], []
    for expert in local:
        *firsts, down = (f"{at}.{expert}.{name}" for name in names)
        ups.append(
            ColumnParallelLinear(
                checkpoint,
                [OutputShard(module, inner, columns) for module in firsts],
                hidden,
                stored_as,
            )
        )
        # Of the ranks that share an expert, one adds its bias.
        own = replace(stored_as, bias=stored_as.bias and columns.start == 0)
        whole = OutputShard(down, hidden, range(hidden), int4_bits=DOWN_BITS)
        downs.append(ColumnParallelLinear(checkpoint, [whole], inner, own, columns))
    biases = {each.matrix: each.bias for each in (*ups, *downs) if each.bias}
    gates_and_ups = [each.matrix for each in ups]
    elsewhere = shape.experts - len(local)
    return Experts(
        local.start, gates_and_ups, [each.matrix for each in downs], shape.activation, biases, elsewhere
    )


def unstack(
    checkpoint: Checkpoint, at: str, shape: MoeShape, names: Sequence[str], stacks: Sequence[str] = ()
) -> StoredAs:
    """Lets stacked experts be asked for one by one, and says how their modules are then stored."""
    tensor_index, count = checkpoint.tensor_index, shape.experts
    checkpoint.interleaves_experts = shape.as_gpt_oss
    *firsts, down = names
    first_stack, down_stack = stacks or (
        f"{at}.{'gate_up_proj' if len(firsts) == 2 else 'up_proj'}",
        f"{at}.down_proj",
    )
    both = [
        Stacked(tensor_index, at, first_stack, firsts, count, shape.inner, shape.hidden, shape.as_gpt_oss),
        Stacked(tensor_index, at, down_stack, [down], count, shape.hidden, shape.inner),
    ]

    def has(*suffixes: str) -> bool:
        return any(checkpoint.has(f"{each.stack}{suffix}") for each in both for suffix in suffixes)

    # Qwen3-VL's and Llama 4's are `[inputs, outputs]` too. One of the two stacks may be square.
    swapped = any(each.is_transposed for each in both)
    whole, packed = has(""), has("_blocks", "_scales")
    scaled = whole and any(each.has_scales for each in both)
    stored_as = StoredAs(
        bias=shape.as_gpt_oss, transposed=whole and not scaled and (shape.as_gpt_oss or swapped)
    )
    for stack in both:
        if scaled:
            stack.split_scaled(shape.as_gpt_oss or swapped, checkpoint.quantization.group_sizes)
        elif whole:
            stack.split_dense(stored_as.transposed)
        elif packed:
            stack.split_mxfp4()
        if stored_as.bias and (whole or packed):
            stack.split_biases()
    return stored_as


class Router:
    """Every rank routes every token alike."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        module: str,
        shape: MoeShape,
        routing: Routing,
        correction_bias: str | None = None,
    ) -> None:
        """`correction_bias` names the tensor that changes the choice and not the weights."""
        whole = [OutputShard(module, shape.experts, range(shape.experts))]
        self.matrix = checkpoint.matrix(whole, shape.hidden, range(shape.hidden), role=Role.GATE)
        self.bias = checkpoint.vector(whole, "bias") if shape.as_gpt_oss else None
        self.routing = routing
        self.correction_bias = (
            checkpoint.whole(correction_bias, (shape.experts,)) if correction_bias else None
        )

    def __call__(self, ops: Ops, x: Value) -> Value:
        """Takes `[rows, hidden]`, and gives `[rows, 2 * chosen]`: the top-k experts, then their weights."""
        return ops.route(ops.linear(x, self.matrix, self.bias), self.routing, self.correction_bias)


class MixtureOfExperts:
    """Gives this rank's partial sum, which needs an all-reduce."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        at: str,
        shape: MoeShape,
        routing: Routing,
        names: Sequence[str] = USUAL_NAMES,
        bias: str | None = None,
        shared: Layer | None = None,
    ) -> None:
        """`bias` is the name of the router's correction bias, under `at`."""
        self.router = Router(
            checkpoint,
            f"{at}.{'router' if shape.as_gpt_oss else 'gate'}",
            shape,
            routing,
            bias and f"{at}.{bias}",
        )
        self.experts = read_experts(checkpoint, f"{at}.experts", shape, names)
        self.shared = shared

    def __call__(self, ops: Ops, x: Value) -> Value:
        """Takes `[rows, hidden]`, and gives the same shape."""
        routed = ops.experts(x, self.router(ops, x), self.experts)
        return ops.add(routed, self.shared(ops, x)) if self.shared else routed
