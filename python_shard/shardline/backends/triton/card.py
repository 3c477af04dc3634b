"""A card, and the rules that choose each kernel's tiles for it."""

from dataclasses import dataclass

import torch

# A block of the paged KV cache holds this many tokens.
BLOCK_SIZE = 16
# One program may use this much shared memory, by compute capability.
SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
# Up to here dense weights are read by our kernel, which is bound by memory. Beyond, torch's is the faster.
FEW_ROWS = 16
# Beyond this it pays to dequantize packed weights once, for torch's matmul.
MAX_PACKED_ROWS = 256
# Up to here an FP8 matmul is bound by reading its weights, so quantizing the activations would gain nothing.
MAX_UNQUANTIZED_ROWS = 64
MAX_SPLITS = 8
# Sparse attention's indexer holds at most so many merits, and takes a large step's tokens in turns.
MAX_INDEX_MERITS = 1 << 26


def tile_of(size: int, minimum: int = 1) -> int:
    return max(minimum, 1 << (size - 1).bit_length())


@dataclass(frozen=True)
class Tile:
    rows: int
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, int | None]:
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.max_registers}

    @property
    def max_registers(self) -> int | None:
        """Without a limit of its own, ptxas may spill in order to stay at 96 or 128."""
        return 255 if self.warps == 8 else None


@dataclass(frozen=True)
class MatmulTile(Tile):
    outputs: int
    # This many inputs of dense weights are read at a time.
    run: int
    # This many programs fill a multiprocessor. With fewer than that, the inputs are split. 0 never splits.
    resident: int

    @property
    def max_registers(self) -> int | None:
        # Three programs of four warps share a multiprocessor's 65,536.
        return 168 if self.resident == 3 else super().max_registers


@dataclass(frozen=True)
class AttentionTile(Tile):
    keys: int
    # This lifts the limit that ptxas would set itself.
    may_take_all_registers: bool = False

    @property
    def max_registers(self) -> int | None:
        return 255 if self.may_take_all_registers else super().max_registers


@dataclass(frozen=True)
class Card:
    capability: int
    multiprocessors: int
    shared_bytes: int
    interpreted: bool = False
    # This enlarges tiles. The interpreter's time goes by the number of programs, whatever their size.
    stretch: int = 1
    # These two are what a kernel steps down to. A safe tile has no pipeline, no wgmma and no split-K.
    dependent_launch: bool = True
    safe_tiles: bool = False
    # A step of more tokens is a large one. The card takes so long over it that it needs no CUDA graph, and so
    # kernels that the host must drive can serve it.
    max_graph_tokens: int = 1024

    @staticmethod
    def of(device: torch.device) -> "Card":
        if device.type != "cuda":
            return Card(90, 1, SHARED_BYTES[90], interpreted=True, stretch=16)
        found = torch.cuda.get_device_properties(device)
        capability = 10 * found.major + found.minor
        return Card(capability, found.multi_processor_count, found.shared_memory_per_block_optin)

    @property
    def overlaps(self) -> bool:
        """Says whether a kernel can start up while the one before it ends."""
        return self.dependent_launch and self.capability >= 90 and not self.interpreted

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def deals_quads(self) -> bool:
        """Says whether Triton gives a thread four neighbours of an unpacked operand.

        This only affects speed.
        """
        return self.capability // 10 not in (9, 10)

    @property
    def _has_large_shared_memory(self) -> bool:
        return self.shared_bytes > 160 << 10

    def row_tile(self, width: int, elements: int = 1024) -> tuple[int, int]:
        """Gives a tile's rows and columns, for kernels that only pass values through."""
        elements *= self.stretch**2
        columns = min(tile_of(width), elements)
        return min(elements // columns, 16 * min(self.stretch, 4)), columns

    def matmul_tile(
        self, rows: int, outputs: int, packed: bool, operands: torch.dtype, is_intricate: bool = False
    ) -> MatmulTile:
        """Activations that were quantized to FP8 come as bytes. `is_intricate` is `Kind`'s."""
        deep = 4 if self._has_large_shared_memory else 3
        if self.stretch > 1:
            rows = min(tile_of(rows, 16), 256)
            outputs = min(tile_of(outputs, 16), 1024)
            return MatmulTile(rows, warps=4, stages=1, outputs=outputs, run=256, resident=0)
        if self.safe_tiles:
            return MatmulTile(32, warps=2, stages=1, outputs=32, run=64, resident=0)
        if operands == torch.float32:
            return MatmulTile(16, warps=4, stages=2, outputs=16, run=64, resident=4)
        if operands == torch.uint8:
            tall = self.capability == 90 and rows > 128
            return MatmulTile(128 if tall else 64, warps=8, stages=deep, outputs=128, run=0, resident=0)
        if rows <= 32:
            resident = 2
            # On these cards, an intricate code would spill from a third of the registers.
            if packed and not (rows > 16 and is_intricate and self.capability in (80, 120)):
                resident = 4 if rows <= 16 else 3
            return MatmulTile(tile_of(rows, 16), warps=4, stages=deep, outputs=64, run=128, resident=resident)
        if rows <= 64 or packed:
            return MatmulTile(64, warps=8, stages=3, outputs=128, run=64, resident=1)
        return MatmulTile(128, warps=8, stages=deep, outputs=128, run=64, resident=0)

    def splits(self, programs: int, tile: MatmulTile, runs: int) -> int:
        return max(1, min(tile.resident * self.multiprocessors // programs, runs // 2, MAX_SPLITS))

    def attention_tile(
        self, width: int, group: int, short: bool, dtype: torch.dtype, is_integer: bool
    ) -> AttentionTile:
        """`width` is the larger of a key's size and a value's. A `short` span has one token, or a few."""
        large = self._has_large_shared_memory
        if self.stretch > 1:
            return AttentionTile(tile_of(group, 16) if short else 256, warps=4, stages=1, keys=128)
        if dtype == torch.float32 or self.safe_tiles:
            return AttentionTile(16, warps=8, stages=1, keys=16)
        if is_integer:
            # Unpacking an integer cache takes many registers.
            return AttentionTile(16 if short else 32, warps=8, stages=1, keys=32)
        if width > 256:
            rows = 32 if large and (group > 16 or not short) else 16
            return AttentionTile(rows, warps=8, stages=2, keys=32 if large else 16)
        if short:
            keys, spills = 32 if width > 128 or not large else 64, self.capability == 120
            return AttentionTile(16, warps=4, stages=5, keys=keys, may_take_all_registers=spills)
        if width > 128:
            return AttentionTile(64 if large else 32, warps=8, stages=2, keys=32)
        if self.capability == 90:
            return AttentionTile(128, warps=8, stages=5, keys=64)
        return AttentionTile(64, warps=4, stages=2, keys=32)

    def attention_programs(self, short: bool) -> int:
        """So many programs of like size keep the card busy to the end. Keys are split until there are."""
        return self.multiprocessors * (4 if short else 2)
