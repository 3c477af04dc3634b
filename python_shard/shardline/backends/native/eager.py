"""Runs each op as it is called, for models that do the rest of their work in torch."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from shardline.backends.native.library import Program
from shardline.backends.native.lowering import Lowering
from shardline.distributed.collectives import Collective
from shardline.graph.interface import Model
from shardline.graph.trace import Recorder, Shape, Value
from shardline.weights.handles import Vector


@dataclass(frozen=True)
class Computed(Value):
    whole: Tensor

    def tensor(self) -> Tensor:
        return self.whole.narrow(1, self.start, self.width)


class EagerRunner(Recorder):
    def __init__(self, model: Model, lowering: Lowering, collective: Collective) -> None:
        super().__init__(collective.plan.ranks)
        self._model = model
        self._lowering = lowering
        self._collective = collective

    def step(self, tokens: int, outputs: int) -> Tensor:
        self._tokens = tokens
        self._lowering.tables.refill(tokens)
        self._hidden = self._model.hidden(self)
        return self.more_logits(outputs)

    def more_logits(self, outputs: int) -> Tensor:
        self._outputs = outputs
        return self.to_torch(self._model.logits(self, self._hidden)) if outputs else torch.empty(0, 0)

    def copy_state(self, source: int, target: int) -> None:
        self._lowering.copy_state(source, target)

    def from_torch(self, x: Tensor, picked: bool) -> Value:
        return Computed(0, 0, x.shape[1], picked, x.float().contiguous())

    def to_torch(self, x: Value | Vector | Literal["token", "position"]) -> Tensor:
        if isinstance(x, Computed):
            return x.tensor()
        if isinstance(x, Vector):
            return self._lowering.store.vectors[x][0]
        inputs = self._lowering.inputs
        return (inputs.token_ids if x == "token" else inputs.positions)[: self._tokens, 0].long()

    def _record(self, op: str, shape: Shape, *arguments: object) -> Value:
        given: list[Any] = [each.tensor() if isinstance(each, Computed) else each for each in arguments]
        if op == "all_reduce":
            out = self._collective.sum(given[0])
        elif op == "all_gather":
            out = self._collective.gather(given[0], given[1], shape.width)
        else:
            # An offloaded expert is given only some of the step's rows.
            own = [len(each) for each in given[:1] if isinstance(each, Tensor) and op != "pick"]
            out = torch.empty(*own or [self._outputs if shape.picked else self._tokens], shape.width)
            program = Program(self._lowering.machine)
            self._lowering.push(program, op, out, given, picked=False)
            program.run(len(out), 0)
        return self.from_torch(out, shape.picked)
