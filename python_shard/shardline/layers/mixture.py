"""A mixture of experts, in place of a block's MLP."""

from dataclasses import dataclass

from shardline.layers import Layer
from shardline.ops.interface import Activation, Experts, Ops, Routing, Rows
from shardline.weights.checkpoint import Checkpoint, Part, Role

USUAL_NAMES = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class MixtureShape:
    hidden: int
    experts: int
    inner: int
    activation: Activation


def read_experts(
    checkpoint: Checkpoint, at: str, shape: MixtureShape, names: tuple[str, str, str] = USUAL_NAMES
) -> Experts:
    """Expert `e` is the gate, up and down modules under `{at}.{e}`, unless all are stacked in two tensors."""
    hidden, count, inner = shape.hidden, shape.experts, shape.inner
    if checkpoint.has(f"{at}.gate_up_proj") or checkpoint.has(f"{at}.down_proj"):
        for stacked, sides, roles in (
            ("gate_up_proj", (2 * inner, hidden), names[:2]),
            ("down_proj", (hidden, inner), names[2:]),
        ):
            modules = [f"{at}.{expert}.{role}" for expert in range(count) for role in roles]
            checkpoint.unstack(f"{at}.{stacked}", (count, *sides), modules)
    ours, columns = checkpoint.plan.experts(count, inner)
    ups, downs = [], []
    for expert in ours:
        gate, up, down = (f"{at}.{expert}.{name}" for name in names)
        ups.append(
            checkpoint.matrix([Part(gate, inner, columns), Part(up, inner, columns)], hidden, range(hidden))
        )
        downs.append(checkpoint.matrix([Part(down, hidden, range(hidden))], inner, columns))
    return Experts(ours.start, ups, downs, shape.activation)


class Mixture:
    """Every rank routes every token alike. The ranks' results must be summed."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        at: str,
        shape: MixtureShape,
        routing: Routing,
        names: tuple[str, str, str] = USUAL_NAMES,
        bias: str | None = None,
        shared: Layer | None = None,
    ) -> None:
        router = [Part(f"{at}.gate", shape.experts, range(shape.experts))]
        self.router = checkpoint.matrix(router, shape.hidden, range(shape.hidden), role=Role.ROUTER)
        self.bias = checkpoint.vector(router, bias) if bias else None
        self.experts = read_experts(checkpoint, f"{at}.experts", shape, names)
        self.routing, self.shared = routing, shared

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        routes = ops.route(ops.linear(x, self.router, None), self.routing, self.bias)
        routed = ops.experts(x, routes, self.experts)
        return ops.add(routed, self.shared(ops, x)) if self.shared else routed
