"""Runs the real probe, start and steps on the device `cuda`, with no GPU, and prints what happened as JSON.

Tensors on the card are torch's fake ones, which have a device, shape and strides but no values. The ranks
meet in torch's fake process group, and memory comes from `allocator_model`. So this shows a tensor on the
wrong device, a copy or a wait inside a capture, and a start that runs out of memory. It shows no wrong value.

It changes torch for good, so it is a program of its own. Each argument is a JSON `Case`.
"""

import contextlib
import json
import os
import sys
import tempfile
import traceback
import weakref
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

os.environ["TRITON_INTERPRET"] = "0"

import torch
from loguru import logger
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

from allocator_model import MIB, Allocator
from shardline.backends.reference.kernels import ReferenceKernels
from shardline.backends.triton import host, matmuls, matrices, selection, step_sizes
from shardline.backends.triton.outside.symmetric_memory import OneShotAllReduce
from shardline.backends.triton.trials import Trials
from shardline.engine.masks import Masks
from shardline.probe import devices, findings, planning
from shardline.proto import control_pb2 as control
from shardline.proto import shard_pb2 as protocol
from shardline.shard import gpu, start
from shardline.weights import upload

# This is what an 80 GB H100 reports.
CARD_BYTES = 81_079 * MIB
# These are held outside torch's allocator. NCCL's is the most that its users report, and a graph's a guess.
CONTEXT_BYTES, NCCL_BYTES, GRAPH_BYTES = 520 * MIB, 1600 * MIB, 8 * MIB
ITEM = torch.ops.aten._local_scalar_dense.default


@dataclass
class Case:
    model: str
    ranks: int = 1
    # These are fields of `control.Settings`.
    settings: dict = field(default_factory=dict)
    # A full-size model reads no weights, tests no kernels, and records only its largest and smallest steps.
    is_full_size: bool = False
    # These names of `PLANTED` bring a fault in.
    planted: list = field(default_factory=list)


class Card(TorchDispatchMode):
    """Tensors on the host stay real, since the engine fills them through numpy."""

    def __init__(self, ranks):
        super().__init__()
        self.fake = FakeTensorMode(allow_non_fake_inputs=True)
        self.outside = CONTEXT_BYTES + (NCCL_BYTES if ranks > 1 else 0)
        self.allocator = Allocator(CARD_BYTES - self.outside)
        self.storages = weakref.WeakSet()
        self.graphs = weakref.WeakSet()
        self.graphs_each = 1
        self.is_capturing = self.is_serving = False
        self.trial = ""
        self.faults = []
        # These are the compiled forms of our kernels: those that an op's self-test ran, and all others.
        self.tested, self.used = set(), set()
        self.eager_launches = self.replays = 0
        # This has the launches and replays so far, for each wait that has left the card with nothing to do.
        self.drained = set()
        self.torch_ops = set()

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        named = {name: value for name, value in (named or {}).items() if name != "pin_memory"}
        if function is torch.ops.prim.device.default:
            return NotImplemented if isinstance(arguments[0], FakeTensor) else function(*arguments)
        tensors = [each for each in tree_leaves((arguments, named)) if isinstance(each, torch.Tensor)]
        target = named["device"].type if named.get("device") else None
        reads_card = any(isinstance(each, FakeTensor) for each in tensors)
        if not reads_card and target != "cuda":
            return function(*arguments, **named)
        goes_up = any(each.dim() and not isinstance(each, FakeTensor) for each in tensors)
        comes_down = reads_card and (target == "cpu" or function is ITEM)
        if self.is_capturing and (goes_up or comes_down):
            raise RuntimeError(f"{function} crosses the bus inside a capture")
        is_blocking = not (named.get("non_blocking") or arguments[-1] is True)
        if self.is_serving and (goes_up or comes_down) and is_blocking:
            raise RuntimeError(f"{function} makes a step wait for the card")
        if comes_down:
            return (
                0
                if function is ITEM
                else torch.zeros(arguments[0].shape, dtype=named.get("dtype") or arguments[0].dtype)
            )
        if named.pop("generator", None):
            function = function.overloadpacket.default
        self.torch_ops.add(function.overloadpacket.__name__)
        with self.fake:
            results = function(*arguments, **named)
        for storage in (
            each.untyped_storage() for each in tree_leaves(results) if isinstance(each, FakeTensor)
        ):
            if storage not in self.storages:
                self.storages.add(storage)
                weakref.finalize(storage, self.allocator.allocate(storage.nbytes()))
        return results

    def mem_get_info(self, gpu=None):
        graphs = len(self.graphs) * self.graphs_each * GRAPH_BYTES
        outside = self.outside if self.allocator.reserved else CONTEXT_BYTES
        return CARD_BYTES - outside - graphs - self.allocator.reserved, CARD_BYTES

    def run_kernel(self, kernel, *arguments, grid, warmup, **named):
        """Stands for Triton's compiler and launcher."""
        given = dict(zip(kernel.arg_names, arguments, strict=False)) | named
        assert set(kernel.arg_names) <= set(given), f"{kernel.__name__} lacks an argument"
        assert all(0 < size <= most for size, most in zip(grid, (2**31 - 1, 65535, 65535), strict=False)), (
            grid
        )
        form = [kernel.__name__]
        for name, value in given.items():
            if isinstance(value, torch.Tensor):
                assert value.is_cuda, f"{kernel.__name__} got `{name}` on {value.device}"
                assert value.shape[-1] == 1 or value.stride(-1) == 1, (
                    f"{kernel.__name__} got `{name}` with gaps"
                )
                form.append(f"{name}:{value.dtype}")
            elif name.isupper() or name.startswith("num_") or value is None:
                form.append(f"{name}={value}")
        is_op_trial = self.trial and not self.trial.startswith(selection.REPLAY)
        (self.tested if is_op_trial else self.used).add(" ".join(form))
        self.eager_launches += not warmup

        def bound(*values):
            assert len(values) == len(kernel.arg_names)

        return {(*grid, 1, 1)[:3]: bound}

    def patches(self, ranks):
        card = self

        class Graph:
            def capture_begin(self, **_):
                card.is_capturing = True
                card.graphs.add(self)

            def capture_end(self):
                card.is_capturing = False

            def replay(self):
                card.replays += 1

        def fault_of(trials, trial, test, real=Trials.fault_of):
            def noted():
                try:
                    test()
                except Exception:
                    card.faults.append(f"{trial}: {traceback.format_exc(limit=-4)}")
                return ""

            return real(trials, trial, noted)

        def sum_over_ranks(trials, numbers, real=Trials.sum_over_ranks):
            real(trials, numbers)
            return list(numbers)

        def check_collective(collective, device):
            ones = torch.ones(1, 1, device=device)
            collective.all_gather(collective.all_reduce(ones), range(1), collective.plan.ranks)

        def join(transport, rank, world_size, real=torch.distributed.init_process_group, **_):
            real("fake", store=FakeStore(), rank=rank, world_size=world_size)

        class Event:
            queued = None

            def record(self):
                self.queued = card.eager_launches + card.replays

            def synchronize(self):
                if self.queued == card.eager_launches + card.replays:
                    card.drained.add(self.queued)

        def nothing(*_, **__):
            return None

        properties = SimpleNamespace(
            major=9, minor=0, multi_processor_count=132, shared_memory_per_block_optin=227 << 10
        )
        cuda = dict.fromkeys(
            ["_lazy_init", "set_device", "synchronize", "Stream", "graph_pool_handle"], nothing
        )
        cuda |= {
            "device_count": lambda: ranks,
            "current_device": lambda: ranks - 1,
            "get_device_name": lambda device: "a fake H100",
            "get_device_properties": lambda device: properties,
            "mem_get_info": self.mem_get_info,
            "memory_reserved": lambda: self.allocator.reserved,
            "empty_cache": self.allocator.empty_cache,
            "Event": Event,
            "stream": lambda stream: contextlib.nullcontext(),
            "CUDAGraph": Graph,
        }
        generator = torch.Generator
        return [
            *((torch.cuda, name, value) for name, value in cuda.items()),
            (torch.backends.cudnn, "version", lambda: 92800),
            (torch.distributed, "init_process_group", join),
            (
                sys.modules["shardline.backends.triton.self_test.ops"],
                "torch",
                Forwarding(torch, Generator=lambda device: generator()),
            ),
            (
                JITFunction,
                "run",
                lambda kernel, *arguments, **named: self.run_kernel(kernel, *arguments, **named),
            ),
            (devices, "_visible_gpus", lambda: ([(CARD_BYTES, 9)] * ranks, "")),
            (host, "triton_problems", lambda compiles: []),
            # All of these need values, or addresses.
            (Trials, "fault_of", fault_of),
            (Trials, "sum_over_ranks", sum_over_ranks),
            (start, "check_collective", check_collective),
            (gpu, "check_collective", check_collective),
            (ReferenceKernels, "_mix_experts", lambda kernels, x, *_: torch.empty_like(x)),
            (matrices, "_distance", lambda *_: 0),
            (upload, "_check_finite", nothing),
            (OneShotAllReduce, "is_available", lambda *_: False),
        ]

    def full_size_patches(self):
        # Each of the six graphs that are left stands for so many.
        self.graphs_each = 16

        def ends(largest, first):
            return [first, largest]

        return [
            (upload.Uploader, "fill", lambda *_: None),
            (selection.Selection, "choose_kernels", lambda *_: None),
            (matrices, "_put_in_lane_order", lambda *_: None),
            (step_sizes, "buckets", ends),
            (planning, "graph_batches", lambda asked, sequences: [1, 2, sequences]),
        ]


class Forwarding:
    """A module with some of its names replaced, for one importer alone."""

    def __init__(self, module, **replaced):
        self._module = module
        vars(self).update(replaced)

    def __getattr__(self, name):
        return getattr(self._module, name)


def _counters_on_the_host(self, *arguments, real=matmuls.Matmuls.__init__):
    real(self, *arguments)
    self.arrivals = torch.zeros(9, dtype=torch.int32)


def _allocation_for_each_matrix(specs, device, *_):
    return [torch.empty(spec.shape, dtype=spec.dtype, device=device) for spec in specs]


def _context_as_planned(settings, resting_bytes, real=findings.examine):
    found = real(settings, resting_bytes)
    found.deployment.min_total_tokens = 0
    return found


PLANTED = {
    "tensor-on-the-host": (matmuls.Matmuls, "__init__", _counters_on_the_host),
    "allocation-for-each-matrix": (
        sys.modules["shardline.backends.reference.store"],
        "upload",
        _allocation_for_each_matrix,
    ),
    "context-as-planned": (findings, "examine", _context_as_planned),
}


def serve(case, card, folder):
    fields = {"cores": 1, "cuda_memory_fraction": 1} | case.settings
    found = findings.examine(control.Settings(model=control.ModelSource(model_id=case.model), **fields), 0)
    assert not found.problems, found.problems
    deployment, last = found.deployment, case.ranks - 1
    job = control.ShardJob(deployment=deployment, rank=last, gpu=last, rendezvous_path=f"{folder}/store")
    reporter = SimpleNamespace(
        begin=lambda phase: None,
        transfer=lambda *_: lambda count: None,
        begin_trial=lambda name: setattr(card, "trial", name),
    )
    with card:
        info, start_engine, *_ = start.load(job, reporter, None)
        engine = start_engine([each.blocks for each in info.caches])
        card.is_serving, card.eager_launches, card.replays, card.drained = True, 0, 0, set()
        longest, depth = (
            min(deployment.max_step_tokens, info.max_total_tokens - 2),
            case.settings.get("draft_tokens"),
        )
        for step in drafting_traffic(info, depth) if depth else traffic(info, longest):
            assert all(outcome.tokens for outcome in engine.run(step, True, TimelyMasks()).outcomes)
        free, _ = card.mem_get_info()
    return {
        "planned_context": deployment.max_total_tokens,
        "context": info.max_total_tokens,
        "step_tokens": deployment.max_step_tokens,
        "sequences": deployment.max_sequences,
        "requests": deployment.max_concurrent_requests,
        "free_bytes": free,
        "warnings": list(info.warnings),
        "untested_kernels": sorted(card.used - card.tested),
        "eager_launches": card.eager_launches,
        "replays": card.replays,
        "waits": len(card.drained),
        "torch_ops": sorted(card.torch_ops),
    }


def traffic(info, longest):
    """A short prompt with every sampling option, a decode step, and the largest step."""
    options = {"repetition_penalty": 1.2, "logit_bias": {3: 1}, "min_p": 0.1, "top_n": 2}
    sampling = protocol.Sampling(temperature=1, logprobs=protocol.Sampling.PROCESSED, **options)
    for count in (3, longest):
        admission = protocol.Admission(tokens=[1] * count, sampling=sampling, score_until=3)
        blocks = [protocol.Blocks(ids=[0] * (count // info.block_tokens + 1)) for _ in info.caches]
        entry = protocol.Entry(
            admission=admission, new_blocks=blocks, count=count, sample=True, allowed=b"\xff"
        )
        yield protocol.Step(entries=[entry])
        yield protocol.Step(entries=[protocol.Entry(start=count, count=1, sample=True)])


class TimelyMasks(Masks):
    def after_drafts(self):
        return {0: [b"\xff"] * 8}


def drafting_traffic(info, depth):
    """Two prompts, each followed by two steps with draft tokens. The second has penalties, bans and masks.

    Every token reads as 0, so all draft tokens are accepted.
    """
    blocks = [protocol.Blocks(ids=[0, 0]) for _ in info.caches]
    for sampling, mask in (({}, b""), ({"frequency_penalty": 1, "no_repeat_ngram_size": 2}, b"\xff")):
        admission = protocol.Admission(tokens=[1] * 3, sampling=sampling)
        entries = [protocol.Entry(admission=admission, new_blocks=blocks, count=3)]
        entries += (protocol.Entry(start=at, count=1, propose=depth, allowed=mask) for at in (3, 4 + depth))
        for entry in entries:
            entry.sample = True
            yield protocol.Step(entries=[entry])


def run(case):
    card = Card(case.ranks)
    patches = card.patches(case.ranks) + [PLANTED[name] for name in case.planted]
    with contextlib.ExitStack() as stack:
        for patch in patches + (card.full_size_patches() if case.is_full_size else []):
            stack.enter_context(mock.patch.object(*patch))
        folder = os.environ["TRITON_CACHE_DIR"] = stack.enter_context(tempfile.TemporaryDirectory())
        try:
            return serve(case, card, folder) | {"faults": card.faults}
        except Exception:
            return {"faults": [*card.faults, traceback.format_exc(limit=-6)]}
        finally:
            if torch.distributed.is_initialized():
                torch.distributed.destroy_process_group()


if __name__ == "__main__":
    logger.remove()
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)
    for argument in sys.argv[1:]:
        print(json.dumps(run(Case(**json.loads(argument)))), flush=True)
