"""The stages, the most informative first."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from shardline.selftest.checks import first_contact, one_layer
from shardline.selftest.host import Host
from shardline.selftest.process import Say
from shardline.selftest.random_model import Design
from shardline.selftest.timings import engine_timings


class Stage(NamedTuple):
    name: str
    subject: str
    run: Callable[[Host, Say], None]
    # Its deadline. Most of a first run on a GPU goes to compiling kernels.
    seconds: float

    def on(self, host: Host) -> Callable[[Say], None]:
        return partial(self.run, host)


def _layer(name: str, subject: str, design: Design) -> Stage:
    return Stage(name, f"one layer, {subject}", partial(one_layer, design), 180)


def _timing(name: str, subject: str, design: Design) -> Stage:
    return Stage(name, f"a whole engine, {subject}", partial(engine_timings, design), 300)


_STAGES = [
    Stage("start", "the least that the back end needs", first_contact, 120),
    _layer("dense", "with 16-bit weights", Design()),
    _layer("int4", "with symmetric 4-bit weights, as GPTQ's", Design("int4")),
    _layer("int4-zero-points", "with asymmetric 4-bit weights, as AWQ's", Design("int4-zero-points")),
    _layer("experts", "with a mixture of experts", Design(has_experts=True)),
    _layer(
        "mxfp4",
        "with MXFP4 experts, a sliding window and sinks",
        Design("mxfp4", "windowed", has_experts=True),
    ),
    _layer("fp8", "with FP8 weights and an FP8 KV cache", Design("fp8", cache_dtype=torch.float8_e4m3fn)),
    _layer("deltanet", "with Gated DeltaNet and act-order", Design("int4-act-order", "deltanet")),
    _layer("mla", "with MLA and 8-bit weights", Design("int8", "mla")),
    _layer("nvfp4", "with NVFP4 weights", Design("nvfp4")),
    _layer(
        "cpu-experts", "with 4-bit experts on the CPU", Design("int4", has_experts=True, experts_on_cpu=True)
    ),
    _timing("time-dense", "with 16-bit weights", Design()),
    _timing("time-int4", "with symmetric 4-bit weights", Design("int4")),
    _timing("time-int4-zero-points", "with asymmetric 4-bit weights", Design("int4-zero-points")),
    _timing("time-experts", "with a mixture of experts", Design(has_experts=True)),
]
STAGES = {stage.name: stage for stage in _STAGES}
