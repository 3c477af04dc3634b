"""Keeps the adapters that are in use on the device. The others wait on disk.

Every rank sees the same admissions, and so fills and empties the same slots at the same steps.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from loguru import logger
from torch import Tensor

from shardline import pinned
from shardline.adapters.files import Adapter, digest_of, read_adapter
from shardline.adapters.parts import Dora, Part
from shardline.adapters.sites import Sites
from shardline.distributed.collectives import Collective
from shardline.graph.adapter_parts import ABSENT, PartRecord, directory_row
from shardline.problems import Problem
from shardline.progress import PROGRESS
from shardline.proto import shard_pb2 as protocol
from shardline.weights.storage import Storage


@dataclass
class _Unscaled:
    """A DoRA part that is in its slot, and waits for its rows' norms."""

    record: PartRecord
    dora: Dora
    squares: Tensor
    magnitudes: Tensor
    base_bias: Tensor


class AdapterSlots:
    def __init__(
        self, sites: Sites, storage: Storage, collective: Collective, base_files: Sequence[Path]
    ) -> None:
        self._sites = sites
        self._collective = collective
        self._directory, self._pool = storage.vectors[sites.directory], storage.vectors[sites.pool]
        self._listed = {each.name: each for each in sites.sizes.listed}
        # Each loaded adapter's slot, by its digest. The one that was used longest ago comes first.
        self._loaded: dict[bytes, int] = {}
        # DoRA reads the base's weights again, which must still be those that are served.
        self._base_stamps: Callable[[], object] = lambda: [_stamp(path) for path in base_files]
        self._first_base_stamps = self._base_stamps()

    def slot_of(self, wanted: protocol.Adapter, in_use: set[int]) -> int:
        """Loads the adapter if it must. All ranks call this together, and all fail if one does."""
        described = wanted if wanted.weights_path else self._listed.get(wanted.name)
        if described is None:
            raise Problem("adapter", wanted.name, f"there is no adapter `{wanted.name}`")
        if described.digest not in self._loaded:
            slot = self._free_slot(in_use)
            self._load(
                slot,
                described.name,
                Path(described.config_path),
                Path(described.weights_path),
                described.digest,
            )
            self._loaded[described.digest] = slot
        self._loaded[described.digest] = self._loaded.pop(described.digest)
        return self._loaded[described.digest]

    def _free_slot(self, in_use: set[int]) -> int:
        if empty := set(range(1, len(self._pool) + 1)) - set(self._loaded.values()):
            return min(empty)
        for digest, slot in self._loaded.items():
            if slot not in in_use:
                del self._loaded[digest]
                return slot
        raise Problem("adapter", "--max-loras", f"all {len(self._pool)} slots for adapters are in use")

    def _load(self, slot: int, name: str, config_path: Path, weights_path: Path, digest: bytes) -> None:
        problem, unscaled = None, []
        try:
            adapter = read_adapter(name, config_path, weights_path)
            unscaled = self._write(slot, adapter)
            # This comes last, so that a write during the reading shows too.
            if digest_of(config_path, weights_path) != digest:
                raise adapter.problem(name, "has changed on disk since it was loaded", "")
            if unscaled and self._base_stamps() != self._first_base_stamps:
                raise adapter.problem(
                    name, "uses DoRA, and the model's files have changed since the start", ""
                )
        except Problem as found:
            problem = found
            logger.warning(found.message)
        if self._sum_over_ranks(torch.tensor([float(problem is not None)])).item():
            raise problem or Problem("adapter", name, f"another shard cannot read the adapter `{name}`")
        if split := [each for each in unscaled if each.dora.is_split]:
            totals = self._sum_over_ranks(torch.cat([each.squares for each in split]))
            for each, squares in zip(split, totals.split([len(each.squares) for each in split]), strict=True):
                each.squares = squares
        for each in unscaled:
            _apply_dora(each, self._pool[slot - 1])

    def _write(self, slot: int, adapter: Adapter) -> list[_Unscaled]:
        parts, weights = self._sites.cut_to_fit(adapter).parts, self._pool[slot - 1]
        records: list[list[PartRecord]] = []
        unscaled, filled = [], 0
        for target in self._sites.targets:
            records.append([])
            for part in parts.get(target, ()):
                PROGRESS.count += 1
                arrays, starts = list(_arrays(part)), []
                for array in arrays:
                    starts.append(ABSENT if array is None else filled)
                    if array is not None:
                        weights[filled : filled + array.numel()].view(array.shape).copy_(array)
                        filled += array.numel()
                records[-1].append(record := PartRecord(part.first, part.count, part.rank, *starts))
                if (dora := part.dora) and arrays[0] is not None and arrays[1] is not None:
                    base_bias = dora.base_bias() if dora.base_bias else torch.zeros(part.count)
                    squares = dora.squares(arrays[0], arrays[1])
                    unscaled.append(_Unscaled(record, dora, squares, dora.magnitudes(), base_bias))
        row = directory_row(records)
        self._directory[slot, : len(row)] = torch.tensor(row, dtype=torch.int32)
        return unscaled

    def _sum_over_ranks(self, values: Tensor) -> Tensor:
        if self._collective.plan.ranks == 1:
            return values
        return self._collective.all_reduce(values[None].to(self._pool.device))[0].cpu()


def _arrays(part: Part) -> Iterator[Tensor | None]:
    """Gives A, B, the gain and the offset. DoRA fills the last two in later."""
    for array in (part.a, part.b, part.gain, part.offset):
        yield array() if array else torch.zeros(part.count) if part.dora else None


def _apply_dora(part: _Unscaled, weights: Tensor) -> None:
    """The base's bias is part of what the gain multiplies, so the offset takes that share out again."""
    record = part.record
    factors = (part.magnitudes / part.squares.sqrt()).nan_to_num(0.0, 0.0, 0.0).to(weights.device)
    weights[record.b :][: record.rank * record.count].view(record.rank, -1).mul_(factors)
    gain = weights[record.gain :][: record.count].copy_(factors - 1)
    weights[record.offset :][: record.count].sub_(gain * part.base_bias.to(weights.device))


def _stamp(path: Path) -> tuple[int, int]:
    found = pinned.locate(path).stat()
    return found.st_size, found.st_mtime_ns
