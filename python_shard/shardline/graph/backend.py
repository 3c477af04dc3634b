"""What a back end must offer: a `BackendSpec` for the plan, a `Backend` in a shard, a `Runner` for steps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch

from shardline.distributed.collectives import Collective, SharedMemoryFile
from shardline.graph.attributes import Experts
from shardline.graph.cache import CacheGroup, CacheSpec
from shardline.graph.graph import Graph
from shardline.graph.inputs import Capacity, StepInputs
from shardline.graph.sampling import Sampler
from shardline.problems import Problem
from shardline.weights.handles import Matrix, Weight
from shardline.weights.storage import ArraySpec, Storage

# An `ExpertHost` works on so many rows at a time.
EXPERT_HOST_ROWS = 256
# For a draft's graph: the caches that are another runner's. Its own then start out as zeros, since a draft
# may read positions that it has skipped.
Borrowed = Mapping[CacheSpec, torch.Tensor] | None


class Runner(Protocol):
    """A compiled graph, with its KV cache and workspace. Logits are float32, and last until the next call."""

    inputs: StepInputs

    def step(self, tokens: int, logits_rows: int) -> torch.Tensor:
        """Runs a forward pass on the first rows of the inputs, and gives `[logits_rows, vocabulary]`."""

    def more_logits(self, logits_rows: int) -> torch.Tensor:
        """Runs only the `logits` entry point again, for other logits indices of the same step."""

    def hidden(self, tokens: int) -> torch.Tensor:
        """Gives `[tokens, width]`, the result of the `hidden` entry point in the latest step."""

    def cache_of(self, cache: CacheSpec) -> torch.Tensor:
        """Gives it in the form that `compile` can borrow."""

    def copy_state(self, source: int, target: int) -> None:
        """Copies one block of the recurrent group to another, in every layer."""

    def make_sampler(self) -> Sampler: ...


class Backend(Protocol):
    """One rank's weights on its device."""

    collective: Collective
    # What the operator should know, such as a kernel that failed its self-test.
    warnings: list[str]

    @property
    def storage(self) -> Storage: ...

    def load(self, weights: Sequence[Weight], advance: Callable[[int], None]) -> None:
        """Reads the weights, telling `advance` of the bytes as they come."""

    def choose_kernels(self, graph: Graph, capacity: Capacity) -> dict[str, str]:
        """Names the kernel that each op will use, after any self-test. All ranks call this together."""

    def companion(self, max_replayed: int) -> "Backend":
        """Gives a back end for a second graph. It shares the weights, and chooses its kernels for itself.

        It records no step of more than `max_replayed` sequences.
        """

    def compile(
        self, graph: Graph, capacity: Capacity, blocks: Mapping[CacheGroup, int], borrowed: Borrowed = None
    ) -> Runner:
        """Runs the back end's own passes, and allocates the workspace and so many blocks of each group."""


class ExpertHost(Protocol):
    """Computes routed experts on the CPU, for a back end that runs the rest on a GPU."""

    @property
    def storage(self) -> Storage: ...

    def load(self, weights: Sequence[Weight], advance: Callable[[int], None]) -> None: ...

    def hold(self, matrix: Matrix, pieces: Sequence[tuple[Matrix, torch.Tensor]]) -> None:
        """Computes with these pieces of the matrix from now on. Each has the bytes that `storage` packed."""

    def arrays_for_gpu(self, memory: torch.Tensor, specs: Sequence[ArraySpec]) -> list[torch.Tensor]:
        """Turns a piece's bytes, which have been copied to the GPU, into the arrays of that back end."""

    def mix(self, experts: Experts, x: torch.Tensor, routes: torch.Tensor) -> torch.Tensor:
        """Is `MixExperts`, on tensors in the host's memory."""


@dataclass(frozen=True)
class Target:
    """The device that a back end is asked to run on."""

    # `cpu` or `cuda`.
    kind: str
    # Cards below sm_80 have no bfloat16.
    has_bfloat16: bool
    # It is false when `check` plans for GPUs that this host lacks.
    is_present: bool


@dataclass(frozen=True)
class TrialSetup:
    """A trial runs one candidate kernel for one op, which may kill or hang the shard."""

    # This tells the launcher which trial begins. An empty name says that it has ended.
    announce: Callable[[str], None] = lambda name: None
    # For each trial that ended one of this launcher's earlier starts, this says how.
    crashed: Mapping[str, str] = field(default_factory=dict)
    # Whether verdicts are read from the disk, and kept there.
    remembers: bool = False
    # How often a kernel must give the same bits. 0 leaves that to the back end.
    repeats: int = 0


@dataclass(frozen=True)
class BackendSetup:
    device: torch.device
    dtype: torch.dtype
    # This rank's threads, and the cores that all ranks of the host share.
    threads: int
    cores: int
    # How it reaches the other ranks.
    link: Collective | SharedMemoryFile
    # The decode batch sizes to capture as CUDA graphs.
    graph_batches: Sequence[int] = ()
    # Whether `--kernels` named this back end, so that no other's kernel may stand in.
    is_named: bool = False
    trials: TrialSetup = field(default_factory=TrialSetup)


class BackendSpec(ABC):
    """What is known of a back end before it starts. Importing one must not touch a device."""

    # Its value of `--kernels`.
    name: str
    # The tokens in one block of its KV cache.
    block_size: int
    captures_cuda_graphs = False
    # Whether the launcher may ask for several tokens in one step, to save its round trips.
    uses_multi_step_decoding = False
    # Whether a shard on a GPU runs its largest steps to measure the workspace, or trusts the formula.
    measures_workspace = False

    def problems(self, target: Target) -> Iterator[Problem]:
        """Gives each reason why it cannot run there."""
        return iter(())

    def identity(self) -> dict[str, str]:
        """Gives whatever else its results depend on, which must be the same on every host."""
        return {}

    def first_contact(self, device: torch.device) -> Iterator[str]:
        """For `shardline selftest`: tries the simplest things that it needs, and says each as it works."""
        return iter(())

    def block_bytes(self, layers: Sequence[CacheSpec], dtype: torch.dtype) -> int:
        """The memory that one block takes, across the layers of its group."""
        return sum(layer.block_bytes(self.block_size, dtype) for layer in layers)

    @abstractmethod
    def workspace_bytes(self, graph: Graph, capacity: Capacity, offloaded: bool) -> int:
        """The most that a step holds beside the weights and the KV cache."""

    @abstractmethod
    def start(self, setup: BackendSetup) -> Backend: ...
