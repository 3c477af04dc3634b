"""Quantizes a decoder layer's modules as their matmuls are reached, and writes them to the layer's file."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardline.backends.calibration import Matmuls
from shardline.quantize import awq
from shardline.quantize.gptq import Gptq
from shardline.quantize.layers import DecoderLayer, Module
from shardline.quantize.rtn import Nearest, Uncalibrated
from shardline.quantize.scale_sites import ScaleSite
from shardline.quantize.spill import Kept, Spill
from shardline.quantize.stored_form import ModuleWriter, StoredForm
from shardline.quantize.tensor_file import TensorFile
from shardline.weights.handles import Matrix

# A module's error is measured on this many tokens.
PROBE_TOKENS = 128

# An effect is a module's dequantized weights: ranges of its outputs, each with weights prepared for a matmul.
Effect = list[tuple[range, Kept]]


@dataclass(frozen=True)
class Tools:
    method: str
    form: StoredForm
    damping: float
    matmuls: Matmuls
    spill: Spill


class LayerWriter:
    def __init__(
        self, tools: Tools, layer: DecoderLayer, sites: dict[Matrix, ScaleSite], file: TensorFile
    ) -> None:
        self._tools = tools
        self._layer = layer
        self._scale_sites = sites
        self._file = file
        self._factors: dict[ScaleSite, Tensor] = {}
        # This has the report's entry for each module.
        self.facts: dict[str, dict[str, Any]] = {}

    def quantize(self, matrix: Matrix, inputs: Sequence[Kept], prepared: bool = True) -> dict[str, Effect]:
        """Quantizes each module of the matrix, guided by what it is multiplied with."""
        factors = self._input_factors(matrix, inputs)
        modules = self._layer.names.modules(matrix)
        if matrix.stays_dense:
            return unchanged(modules, self._tools)
        return self._quantize_modules(
            modules, self._quantizer(modules[0].inputs, inputs, factors), inputs, prepared
        )

    def _quantize_modules(
        self, modules: Sequence[Module], quantizer: Nearest, inputs: Sequence[Kept], prepared: bool
    ) -> dict[str, Effect]:
        tokens, probes = 0, []
        for x in (chunk() for chunk in inputs):
            tokens += len(x)
            probes.append(x[-max(1, PROBE_TOKENS // len(inputs)) :].clone())
        probe = torch.cat(probes) if probes and quantizer.facts["method"] != "rtn" else None
        effects = {}
        for module in modules:
            effects[module.name], error = self._quantize_module(
                module, quantizer, probe, bool(inputs), prepared
            )
            counted = {} if self._tools.method == "rtn" else {"tokens": tokens}
            self.facts[module.name] = quantizer.facts | counted | {"error": float(f"{error:.3g}")}
        return effects

    def quantize_all(self) -> None:
        """Quantizes every module, for a method that needs no calibration."""
        for module in self._layer.modules.values():
            self._quantize_modules([module], self._quantizer(module.inputs, [], None), [], prepared=True)

    def _input_factors(self, matrix: Matrix, inputs: Sequence[Kept]) -> Tensor | None:
        """Gives AWQ's factor for each input. A scale site's first reader settles them for all."""
        if not (site := self._scale_sites.get(matrix)):
            return None
        tools, names = self._tools, self._layer.names
        if site not in self._factors:
            try:
                factors = awq.search_factors(site, inputs, tools.form.scheme, names, tools.matmuls)
            except Uncalibrated:
                factors = torch.ones(int(site.channels.max()) + 1, device=tools.matmuls.device)
            awq.fold(site, factors, names, self._file)
            self._factors[site] = factors[site.channels]
        return self._factors[site]

    def _quantizer(self, width: int, inputs: Sequence[Kept], factors: Tensor | None) -> Nearest:
        tools, fallback = self._tools, None
        scheme, device = tools.form.scheme, tools.matmuls.device
        try:
            if tools.method == "gptq":
                return Gptq(scheme, inputs, tools.form.act_order, tools.damping, tools.matmuls, tools.spill)
            if tools.method == "awq":
                return awq.Awq(scheme, inputs, factors, device)
        except Uncalibrated as reason:
            fallback = str(reason)
        return Nearest(scheme, width, device, factors, fallback)

    def _quantize_module(
        self, module: Module, quantizer: Nearest, probe: Tensor | None, is_applied: bool, prepared: bool
    ) -> tuple[Effect, float]:
        """The error is relative: that of the probe's outputs, or without one, that of the weights."""
        matmuls = self._tools.matmuls
        writer = ModuleWriter(self._tools.form, module)
        effect: Effect = []

        def energy(weights: Tensor) -> float:
            values = weights if probe is None else matmuls.multiply(probe, weights, torch.bfloat16)
            return float(torch.linalg.vector_norm(values, dim=1).double().square().sum())

        lost = whole = 0.0
        for rows in module.parts(matmuls.device):
            weights = module.read(rows, matmuls.device)
            quantized = quantizer.quantize(weights)
            writer.add(rows, quantized)
            dequantized = quantizer.effect(quantized)
            whole = whole + energy(weights)
            lost = lost + energy(weights.sub_(dequantized))
            if is_applied:
                dequantized = matmuls.prepare(dequantized, torch.bfloat16) if prepared else dequantized
                effect.append((rows, self._tools.spill.keep(dequantized)))
        writer.write(self._file, quantizer.groups)
        return effect, (lost / whole) ** 0.5 if 0 < whole < torch.inf else 0.0


def unchanged(modules: Sequence[Module], tools: Tools) -> dict[str, Effect]:
    device = tools.matmuls.device
    return {
        module.name: [
            (rows, tools.spill.keep(tools.matmuls.prepare(module.read(rows, device))))
            for rows in module.parts(device)
        ]
        for module in modules
    }
