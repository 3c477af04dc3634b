"""Checks memory and disk before the work starts."""

import shutil
from dataclasses import dataclass
from functools import partial

import torch

from shardline.backends.calibration import attention_floats, sparse_attention_floats
from shardline.graph.nodes import Attend, AttendSparse, Node, Recur, Route, RouteByToken, Scan, SelectEntries
from shardline.memory import host
from shardline.problems import Problem, size_text
from shardline.quantize.calibration_pass import CHUNK_TOKENS
from shardline.quantize.folder import Folder
from shardline.quantize.gptq import panel_width
from shardline.quantize.layers import WEIGHTS_AT_ONCE, DecoderLayer
from shardline.quantize.manifest import Manifest

FLOAT_BYTES = 4
# This is an allowance for the code that torch maps as it is first used, and what the allocator cannot give
# back.
SLACK_BYTES = 96 << 20


@dataclass(frozen=True)
class Needs:
    # One operation holds this much while it runs.
    working_bytes: int
    # At most this much is kept between operations, in memory or on disk.
    kept_bytes: int
    # The activations between two decoder layers take this much.
    hidden_bytes: int

    @staticmethod
    def of(manifest: Manifest, method: str, samples: int, length: int, device: torch.device) -> "Needs":
        tokens = 0 if method == "rtn" else samples * length
        needs = [_of_layer(layer, manifest, method, tokens, length, device) for layer in manifest.layers]
        working, kept = (max(each) for each in zip(*needs, strict=True))
        return Needs(working + SLACK_BYTES, kept, tokens * manifest.layers[0].width * FLOAT_BYTES)

    def check(
        self, manifest: Manifest, folder: Folder, budget: int, other_bytes: int, device: torch.device
    ) -> None:
        """`other_bytes` is what our other processes take of the budget."""
        floor = other_bytes + host.resident_bytes() + self.working_bytes
        if floor > budget:
            message = (
                f"quantizing does not fit in memory: it needs {size_text(floor)}, even with its activations "
                f"on disk, and the budget is {size_text(budget)}"
            )
            hint = f"Lower `--seq-len`, or allow `--max-cpu-memory {floor * 21 // 20 // 2**20}MiB`"
            raise Problem("memory", "--max-cpu-memory", message, hint)
        if device.type == "cuda" and self.working_bytes > (free := torch.cuda.mem_get_info(device)[0]):
            message = f"quantizing needs {size_text(self.working_bytes)} of a GPU with {size_text(free)} free"
            raise Problem("memory", "--device", message, "Lower `--seq-len`, or use `--device cpu`")
        spilled = max(0, self.kept_bytes - (budget - floor))
        paths = (folder.path / name for name in folder.state.get("files", ()))
        written = sum(path.stat().st_size for path in paths if path.is_file())
        # At the end the result may be offloaded, to be scored.
        passing = max(2 * self.hidden_bytes + spilled, manifest.bytes() - (budget - floor))
        needed = manifest.bytes() + passing - written
        nearest = next(each for each in (folder.path, *folder.path.absolute().parents) if each.exists())
        if needed > (free := shutil.disk_usage(nearest).free):
            message = (
                f"the disk is too full: quantizing needs {size_text(needed)} ({size_text(manifest.bytes())} "
                f"of it the result), and `{nearest}` has {size_text(free)} free"
            )
            raise Problem("disk", str(folder.path), message, "Free some space, or lower `--samples`")


def _of_layer(
    layer: DecoderLayer, manifest: Manifest, method: str, tokens: int, length: int, device: torch.device
) -> tuple[int, int]:
    modules = layer.modules.values()
    nodes = layer.graph.nodes
    inputs = max(each.inputs for each in modules)
    weights = max(each.inputs * each.outputs for each in modules)
    packed = max(sum(entry.bytes for entry in manifest.form.entries(each).values()) for each in modules)
    quantizing = 6 * min(weights, max(WEIGHTS_AT_ONCE[device.type], 64 * inputs))
    if not tokens:
        return packed + quantizing * FLOAT_BYTES, 0
    widths = [
        max(each.outputs for each in modules),
        inputs,
        layer.width,
        layer.side.width,
        *(tensor.width for node in nodes for tensor in (node.out, *node.temporaries)),
    ]
    chosen = max((node.routing.chosen for node in nodes if isinstance(node, Route | RouteByToken)), default=0)
    # An expert's batch can be nearly two chunks.
    rows = min(tokens, max(length, CHUNK_TOKENS) * (2 if chosen else 1))
    attending = max(map(partial(_attending, rows=rows, length=length), nodes))
    factoring = 5 * inputs * min(inputs, panel_width(inputs)) if method == "gptq" else 0
    # The kernels keep a copy of their widest input.
    lasting = max(rows * inputs, factoring // 5)
    working = lasting + max(3 * rows * max(widths), attending, factoring, quantizing + factoring // 5)
    # These are a matmul's input, its reordered half-size copy and its output, beside a few of the layer's
    # width.
    activations = tokens * (2 * max(widths) + inputs + (4 + chosen) * layer.width)
    kept = activations + weights + (inputs * inputs // 2 if method == "gptq" else 0)
    return packed + working * FLOAT_BYTES, kept * FLOAT_BYTES


def _attending(node: Node, rows: int, length: int) -> int:
    if isinstance(node, Attend):
        return attention_floats(node, rows, length)
    if isinstance(node, AttendSparse | SelectEntries):
        return sparse_attention_floats(node, rows)
    if isinstance(node, Scan):
        # Each head gets a copy of its group's queries and keys.
        return rows * (4 * node.out.width + 2 * node.state.shape[0] * node.state.shape[1])
    return 6 * rows * node.out.width if isinstance(node, Recur) else 0
