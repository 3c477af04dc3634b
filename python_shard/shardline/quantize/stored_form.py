"""A quantized module as the tensors of GPTQ's or AWQ's layout, and the settings that describe them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardline.arithmetic import ceil_div
from shardline.quantize.grid import QuantizedRows, Scheme
from shardline.quantize.layers import Module
from shardline.quantize.tensor_file import Entry, TensorFile
from shardline.weights.formats.module import words_for

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


@dataclass(frozen=True)
class StoredForm:
    scheme: Scheme
    is_awq: bool
    act_order: bool

    def entries(self, module: Module) -> dict[str, Entry]:
        outputs = module.outputs
        inputs = module.inputs
        bits = self.scheme.bits
        groups = ceil_div(inputs, self.scheme.size(inputs))
        across = words_for(outputs, bits)
        entries = {
            "qweight": Entry(
                torch.int32, (inputs, across) if self.is_awq else (words_for(inputs, bits), outputs)
            ),
            "qzeros": Entry(torch.int32, (groups, across)),
            "scales": Entry(torch.float16, (groups, outputs)),
        } | ({} if self.is_awq else {"g_idx": Entry(torch.int32, (inputs,))})
        return {f"{module.name}.{role}": entry for role, entry in entries.items()}

    def settings(self, dense: Sequence[str]) -> dict[str, Any]:
        """`dense` are the modules that were left as they were."""
        if not dense:
            return self._settings()
        if self.is_awq:
            return self._settings() | {"modules_to_not_convert": list(dense)}
        patterns = (re.sub(r"\d+", r"\\d+", re.escape(module)) for module in dense)
        return self._settings() | {"dynamic": {f"-:{pattern}$": {} for pattern in patterns}}

    def _settings(self) -> dict[str, Any]:
        """Gives `quantization_config`."""
        scheme = self.scheme
        common = {"bits": scheme.bits, "group_size": scheme.group_size}
        if self.is_awq:
            return {"quant_method": "awq", **common, "version": "gemm", "zero_point": True}
        return {
            "quant_method": "gptq",
            **common,
            "sym": scheme.symmetric,
            "desc_act": self.act_order,
            "lm_head": False,
            # v1 stores a zero point less one, and its readers disagree on what becomes of a 0.
            "checkpoint_format": "gptq" if scheme.symmetric else "gptq_v2",
            "pack_dtype": "int32",
            "meta": {"quantizer": [f"shardline:{version('shardline')}"]},
        }


class ModuleWriter:
    """Collects a module's rows, packed. All ranges but the last are whole multiples of 32 rows."""

    def __init__(self, form: StoredForm, module: Module) -> None:
        self._form, self._name = form, module.name
        self._tensors = {
            name.rpartition(".")[2]: torch.empty(entry.shape, dtype=entry.dtype)
            for name, entry in form.entries(module).items()
        }

    def add(self, rows: range, quantized: QuantizedRows) -> None:
        scheme, tensors = self._form.scheme, self._tensors
        columns = slice(rows.start, rows.stop)
        words = slice(*(words_for(end, scheme.bits) for end in (rows.start, rows.stop)))
        tensors["scales"][:, columns] = quantized.scales.T
        if self._form.is_awq:
            tensors["qweight"][:, words] = _pack(quantized.codes.T, scheme.bits, interleaved=True)
            tensors["qzeros"][:, words] = _pack(quantized.zeros.T, scheme.bits, interleaved=True)
        else:
            tensors["qweight"][:, columns] = _pack(quantized.codes, scheme.bits).T
            tensors["qzeros"][:, words] = _pack(quantized.zeros.T - int(scheme.symmetric), scheme.bits)

    def write(self, file: TensorFile, groups: Tensor) -> None:
        for role, tensor in self._tensors.items():
            file.write(f"{self._name}.{role}", groups if role == "g_idx" else tensor)


def _pack(codes: Tensor, bits: int, interleaved: bool = False) -> Tensor:
    """Each row becomes a little-endian stream of bits, padded to whole words."""
    values = codes.byte().cpu().numpy()
    words = words_for(codes.shape[1], bits)
    values = np.pad(values, ((0, 0), (0, -codes.shape[1] % 32))).reshape(len(values), -1, 8)
    if interleaved:
        values = values[:, :, AWQ_ORDER]
    # Eight codes fill `bits` bytes.
    eights = np.zeros(values.shape[:2], "<u8")
    for place in range(8):
        eights |= values[:, :, place].astype("<u8") << np.uint64(place * bits)
    stream = eights[:, :, None].view(np.uint8)[:, :, :bits].reshape(len(values), -1)
    return torch.from_numpy(np.ascontiguousarray(stream).view(np.int32)[:, :words])
