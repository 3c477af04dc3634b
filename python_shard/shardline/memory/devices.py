"""The devices that a plan is made for. `probe/devices.py` chooses them."""

from dataclasses import dataclass

from shardline.graph.backend import BackendSpec


@dataclass(frozen=True)
class Devices:
    # This is `cpu` or `cuda`.
    kind: str
    # This is the tensor parallel size, on all hosts together.
    shards: int
    backend: BackendSpec
    collective: str
    # This has the total memory of each visible GPU.
    gpu_bytes: tuple[int, ...] = ()
    # Cards below sm_80 have no bfloat16.
    has_bfloat16: bool = True
