"""Under `--models`, every model is planned against the same budget, whichever others are loaded just then."""

from shardline.memory import host
from shardline.memory.request_share import MAX_DEFAULT_BYTES
from shardline.probe.planning import Machine
from shardline.proto import control_pb2 as control

# The requests' share is for all models, so it cannot grow into what one of them leaves.
REQUEST_SHARE_OF_RAM = 1 / 16
MIN_REQUEST_BYTES = 64 << 20


def settle(settings: control.Settings, machine: Machine) -> Machine:
    """Measures what `settings.shared_budget` still lacks, and makes the other settings agree with it."""
    shared = settings.shared_budget
    if not shared.ram_bytes:
        shared.resting_bytes = machine.resting_bytes
        shared.ram_bytes = settings.max_cpu_memory or host.free_bytes() + machine.resting_bytes
        usual = min(max(int(shared.ram_bytes * REQUEST_SHARE_OF_RAM), MIN_REQUEST_BYTES), MAX_DEFAULT_BYTES)
        shared.request_bytes = settings.max_request_memory or usual
    settings.max_cpu_memory, settings.max_request_memory = shared.ram_bytes, shared.request_bytes
    if machine.devices.kind == "cpu":
        return Machine(machine.devices, shared.resting_bytes, lambda: shared.ram_bytes)
    shared.gpu_bytes = shared.gpu_bytes or machine.budget()
    return Machine(machine.devices, shared.resting_bytes, lambda: shared.gpu_bytes)
