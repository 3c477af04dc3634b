"""Loads matrices onto a GPU. The host only reads files into pinned buffers, on several threads.

The card converts, transposes and repacks them, and looks for values that are not finite.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import torch
from torch import Tensor

from shardline.progress import PROGRESS
from shardline.weights import repack, torch_matrix
from shardline.weights.handles import QuantizedSlice, Slice
from shardline.weights.packed import GROUP, Layout
from shardline.weights.quantized import CodeType, Quantized
from shardline.weights.sources.source import StoredTensor
from shardline.weights.sources.stored import Excerpt, FileTensor, shifted
from shardline.weights.storage import ArraySpec, bytes_of, carve

MAX_THREADS = 8
# Each thread has two pinned buffers of this size, and reads into one while the card copies from the other.
BUFFER_BYTES = 4 << 20
# The card repacks so many weights at a time, and holds a few bytes for each meanwhile.
REPACKED_WEIGHTS = 1 << 25


def upload(
    specs: Sequence[ArraySpec], device: torch.device, threads: int, advance: Callable[[int], None]
) -> list[Tensor]:
    """Gives the filled arrays, which are all views of one allocation.

    torch rounds a request of 1 to 10 MiB up to segments of 20 MiB. With one for each expert, a large mixture
    of experts would lose a tenth of the card or more.
    """
    arrays = carve(torch.zeros(bytes_of(specs), dtype=torch.uint8, device=device), specs)
    threads = max(1, min(threads, MAX_THREADS, len(specs)))
    idle: SimpleQueue[Uploader] = SimpleQueue()
    for _ in range(threads):
        idle.put(Uploader(device))

    def fill(spec: ArraySpec, array: Tensor) -> Tensor:
        uploader = idle.get()
        try:
            is_finite = uploader.fill(spec, array)
        finally:
            idle.put(uploader)
        advance(sum(each.bytes(spec.dtype) for each in spec.submatrix.slices))
        return is_finite

    if threads == 1:
        flags = list(map(fill, specs, arrays))
    else:
        with ThreadPoolExecutor(threads) as pool:
            flags = list(pool.map(fill, specs, arrays))
    _check_finite(specs, flags)
    return arrays


def _check_finite(specs: Sequence[ArraySpec], flags: Sequence[Tensor]) -> None:
    """This is the one wait for the card. Reading a damaged array again on the host names its tensor."""
    for spec, is_finite in zip(specs, torch.stack(list(flags)).cpu().tolist() if flags else (), strict=True):
        if not is_finite:
            torch_matrix.load(spec)


def _has_stored_codes(piece: QuantizedSlice) -> bool:
    return isinstance(piece.module, Quantized) and piece.module.stored_codes() is not None


class Uploader:
    """One thread's way to the card."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._is_gpu = device.type == "cuda"
        self._buffers = torch.empty(2, BUFFER_BYTES, dtype=torch.uint8, pin_memory=self._is_gpu)
        # Each is reached when the card has copied the buffer's last content.
        self._copied = [torch.cuda.Event() for _ in self._buffers] if self._is_gpu else []
        self._turn = 0

    def fill(self, spec: ArraySpec, array: Tensor) -> Tensor:
        """`array` starts out as zeros. Gives, on the card, whether all its values are finite."""
        if self._is_gpu:
            # Each thread starts out on the first GPU, and would open a context there.
            torch.cuda.set_device(self._device)
        return self._fill_packed(spec, array) if spec.submatrix.layout else self._fill_dense(spec, array)

    def _fill_dense(self, spec: ArraySpec, array: Tensor) -> Tensor:
        for offset, each in spec.submatrix.stacked():
            target = array[offset : offset + len(each.outputs)]
            if not isinstance(each, Slice):
                assert not isinstance(each, QuantizedSlice)
                for row, column, piece in each.pieces(spec.dtype):
                    self._send(piece, target[row : row + len(piece), column : column + piece.shape[1]])
            elif each.transposed:
                self._read(each.tensor, each.inputs, each.outputs, target.T)
            else:
                self._read(each.tensor, each.outputs, each.inputs, target)
        return torch.stack(array.aminmax()).isfinite().all()

    def _fill_packed(self, spec: ArraySpec, panels: Tensor) -> Tensor:
        layout, is_finite = spec.submatrix.layout, panels.new_ones((), dtype=torch.bool)
        slices = [
            (offset, each) for offset, each in spec.submatrix.stacked() if isinstance(each, QuantizedSlice)
        ]
        if not (isinstance(layout, Layout) and all(_has_stored_codes(each) for _, each in slices)):
            self._send(torch_matrix.load(spec).flatten(1), panels.flatten(1))
            return is_finite
        for offset, each in slices:
            for first, codes, headers in self._slabs(each, layout):
                repack.write(layout, panels, offset + first, codes, headers)
                if layout.coding.code_type is CodeType.FP8:
                    is_finite &= (codes & 0x7F).max() != 0x7F
        return is_finite

    def _slabs(self, whole: QuantizedSlice, layout: Layout) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Gives a few outputs at a time: their offset, and on the card their codes and header words."""
        module, inputs = whole.module, whole.inputs
        assert isinstance(module, Quantized)
        stored = module.stored_codes()
        assert stored
        step = max(GROUP, REPACKED_WEIGHTS // len(inputs) // GROUP * GROUP)
        for first in range(0, len(whole.outputs), step):
            outputs = whole.outputs[first : first + step]
            rows, columns = repack.ranges_of(stored, module.bits, outputs, inputs)
            raw = torch.empty(len(rows), len(columns), dtype=stored.tensor.dtype, device=self._device)
            self._read(stored.tensor, rows, columns, raw)
            # With one input, this reads little but the scales and zero points.
            words = torch.from_numpy(
                layout.header_words(module.read(outputs, inputs[:1], layout.group_range()))
            )
            headers = torch.empty(words.shape, dtype=words.dtype, device=self._device)
            self._send(words, headers)
            yield first, repack.codes_of(stored, module.bits, raw, outputs, inputs), headers

    def _read(self, tensor: StoredTensor, rows: range, columns: range, target: Tensor) -> None:
        while isinstance(tensor, Excerpt):
            rows, columns, tensor = shifted(rows, tensor.row), shifted(columns, tensor.column), tensor.base
        if not isinstance(tensor, FileTensor) or tensor.row_bytes(columns) > BUFFER_BYTES:
            for first, piece in tensor.read(rows, columns):
                self._send(piece, target[first : first + len(piece)])
            return
        at_once = BUFFER_BYTES // tensor.row_bytes(columns)
        for first in range(0, len(rows), at_once):
            some = rows[first : first + at_once]
            self._copy(
                tensor.read_into(self._next_buffer(), some, columns), target[first : first + len(some)]
            )

    def _send(self, values: Tensor, target: Tensor) -> None:
        """Copies a matrix that is in ordinary memory."""
        at_once = BUFFER_BYTES // max(1, values[0].nbytes)
        if not at_once:
            target.copy_(values)
            return
        for some, own_target in zip(values.split(at_once), target.split(at_once), strict=True):
            self._copy(
                self._next_buffer()[: some.nbytes].view(some.dtype).view(some.shape).copy_(some), own_target
            )

    def _next_buffer(self) -> Tensor:
        self._turn = 1 - self._turn
        if self._is_gpu:
            self._copied[self._turn].synchronize()
        return self._buffers[self._turn]

    def _copy(self, staged: Tensor, target: Tensor) -> None:
        """`staged` is in the current buffer, and its rows may be longer than the target's."""
        PROGRESS.count += 1
        if staged.dtype == target.dtype and staged.shape == target.shape and target.is_contiguous():
            target.copy_(staged, non_blocking=True)
        else:
            target.copy_(staged.to(self._device, non_blocking=True)[:, : target.shape[1]])
        if self._is_gpu:
            self._copied[self._turn].record()
