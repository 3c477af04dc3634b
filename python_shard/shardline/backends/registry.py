"""The table of back ends, and which one serves where `--kernels` is left to us."""

import torch

from shardline.backends.native import self_test
from shardline.backends.native.expert_host import NativeExpertHost
from shardline.backends.native.spec import NativeSpec
from shardline.backends.reference.spec import ReferenceSpec
from shardline.backends.triton.spec import TritonSpec
from shardline.graph.backend import BackendSpec, ExpertHost, Target

BACKENDS: dict[str, BackendSpec] = {spec.name: spec for spec in (NativeSpec(), ReferenceSpec(), TritonSpec())}
# This one is plain torch, and the others are checked against it.
REFERENCE = BACKENDS[ReferenceSpec.name]


def choose_backend(name: str, target: Target) -> BackendSpec:
    """An empty name takes the fastest that runs on the target."""
    if name:
        return BACKENDS[name]
    if target.kind == "cpu":
        return BACKENDS[NativeSpec.name]
    return BACKENDS[TritonSpec.name if target.has_bfloat16 else ReferenceSpec.name]


def start_expert_host(threads: int, dtype: torch.dtype) -> ExpertHost:
    return NativeExpertHost(self_test.start_machine(threads, dtype), dtype)
