"""What the output will hold, file by file. It is worked out from headers, before any weight is read."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from loguru import logger

from shardline.models.decoder import Decoder
from shardline.models.families import falcon
from shardline.models.loader import ModelLoader
from shardline.models.registry import FAMILIES
from shardline.problems import Problem, Problems
from shardline.proto import control_pb2 as control
from shardline.quantize.folder import Folder
from shardline.quantize.grid import Scheme
from shardline.quantize.layers import DecoderLayer, Names, layers_of
from shardline.quantize.scale_sites import ScaleSite, scale_sites_of
from shardline.quantize.stored_form import StoredForm
from shardline.quantize.tensor_file import DTYPE_NAMES, Entry
from shardline.weights.handles import Matrix, layer_number
from shardline.weights.sharding import ShardPlan
from shardline.weights.sources.files import CONFIG_FILE, INDEX_FILES, SIDE_FILES, WEIGHTS_KEY
from shardline.weights.sources.source import StoredTensor
from shardline.weights.sources.wrappers import adapter_tensors
from shardline.weights.tensor_index import NOT_NEEDED

GROUP_SIZES = (128, 64, 32, 16, -1)
# Where the weights describe themselves, nothing else names their class.
ARCHITECTURES = {"opt": ["OPTForCausalLM"]}


@dataclass(frozen=True)
class Shard:
    name: str
    entries: dict[str, Entry]
    # These tensors stay as they are.
    copied: dict[str, StoredTensor]


class Manifest:
    def __init__(self, loader: ModelLoader, options: control.QuantizeJob) -> None:
        family = loader.text_config.get("model_type")
        if family not in FAMILIES:
            message = f"`{family}` is not one of Shardline's own families, which are all that it can quantize"
            raise Problem("config", "model_type", message, "`--quantize int4` works on it as it loads")
        if loader.own_code:
            message = f"`auto_map` names the repository's own `{loader.own_code}`, which cannot be quantized"
            hint = f"Leave `--trust-remote-code` out to quantize it as a plain `{family}`"
            raise Problem("config", "auto_map", message, hint)
        model, checkpoint = loader.build(ShardPlan(0, 1), Problems())
        if checkpoint.formats.used:
            message = f"the model is already quantized, with {' and '.join(checkpoint.formats.used)}"
            raise Problem(
                "config", "quantization_config", message, "Start from the model that it was made from"
            )
        assert isinstance(model, Decoder)
        self.loader = loader
        self.model = model
        self._dtype = checkpoint.dtype()
        # Stacked experts are written one by one.
        self._stacks = checkpoint.tensor_index.stacks
        self.names = Names(checkpoint.tensor_index.tensors)
        self.layers = layers_of(model, self.names)
        is_awq = options.method == "awq"
        scheme = Scheme(options.bits, self._group_size(options), not (is_awq or options.asymmetric))
        self.form = StoredForm(scheme, is_awq, options.act_order)
        # Other readers look for a stored divisor only in Falcon.
        stores_divisors = FAMILIES[family] is falcon.build
        self.sites: list[dict[Matrix, ScaleSite]] = [
            scale_sites_of(layer, stores_divisors) if is_awq else {} for layer in self.layers
        ]
        *self.shards, self.rest = self._shards()

    def bytes(self) -> int:
        return sum(entry.bytes for shard in (*self.shards, self.rest) for entry in shard.entries.values())

    def describe(self, folder: Folder, companions: dict[str, Path]) -> None:
        """Writes all but the weights. `config.json` comes last, so that half a model never looks whole."""
        for name, path in companions.items():
            folder.copy(name, path)
        # The output's weights have the standard names.
        config = {key: value for key, value in self.loader.config.items() if key != WEIGHTS_KEY}
        original = self.loader.folder / CONFIG_FILE
        settings = self.form.settings(self._left_dense())
        if "generation_config.json" not in companions:
            ids = {
                key: config[key] for key in config if key.endswith("_token_id") and config[key] is not None
            }
            folder.write_json("generation_config.json", ids, original)
        places = {name: shard.name for shard in (*self.shards, self.rest) for name in shard.entries}
        index = {"metadata": {"total_size": self.bytes()}, "weight_map": dict(sorted(places.items()))}
        folder.write_json(INDEX_FILES[0], index)
        if not self.form.is_awq:
            folder.write_json(SIDE_FILES[0], settings, original)
        defaults: dict[str, Any] = {"architectures": ARCHITECTURES.get(config["model_type"])}
        if "torch_dtype" not in config:
            defaults["dtype"] = str(self._dtype).removeprefix("torch.")
        config |= {key: value for key, value in defaults.items() if value and not config.get(key)}
        rows = {"vocab_size": self.model.vocabulary}
        config |= {"text_config": config["text_config"] | rows} if "text_config" in config else rows
        folder.write_json(CONFIG_FILE, config | {"quantization_config": settings}, original)

    def _left_dense(self) -> list[str]:
        """Gives linear modules that another reader would expect to be quantized.

        All know to spare a router.
        """
        copied = (pair for shard in (*self.shards, self.rest) for pair in shard.copied.items())
        matrices = (name for name, tensor in copied if len(tensor.shape) == 2 and name.endswith(".weight"))
        modules = (name.removesuffix(".weight") for name in matrices if layer_number(name) is not None)
        return sorted(module for module in modules if not module.endswith((".gate", ".router")))

    def _group_size(self, options: control.QuantizeJob) -> int:
        """GPTQ's layout names each input's group, so its last group may be short. AWQ's does not."""
        if options.method != "awq":
            return options.group_size or GROUP_SIZES[0]
        widths = {module.inputs for layer in self.layers for module in layer.modules.values()}
        working = [size for size in GROUP_SIZES if math.gcd(*widths) % size == 0]
        asked = options.group_size or GROUP_SIZES[0]
        if not (awkward := sorted(width for width in widths if width % asked)):
            return asked
        cause = f"AWQ needs whole groups, and {asked} does not divide the width {awkward[0]}"
        if options.group_size:
            sizes = ", ".join(map(str, working))
            raise Problem(
                "arguments", "--group-size", f"{cause}: these sizes work: {sizes}", "Or use `--method gptq`"
            )
        logger.warning(f"{cause}, so the group size is {working[0]}")
        return working[0]

    def _shards(self) -> Iterator[Shard]:
        tensors = self.names.tensors
        quantized = {f"{name}.weight" for layer in self.layers for name in layer.modules}
        tied = self.model.head is self.model.tokens
        table = f"{self.names.module_of(self.model.tokens.matrix.slices[0].tensor)}.weight"  # type: ignore[union-attr]
        numbers = {layer.number for layer in self.layers}
        copied: dict[int | None, dict[str, StoredTensor]] = {number: {} for number in (*numbers, None)}
        # Adapter tensors get this far only under `--ignore-adapter`, and unwritable types only if unused.
        dropped = {*self._stacks, *adapter_tensors(self.loader.source)}
        dropped |= {name for name, tensor in tensors.items() if tensor.dtype not in DTYPE_NAMES}
        for name, tensor in tensors.items():
            is_second_name = tied and name == "lm_head.weight" != table
            if not (name in quantized or name in dropped or is_second_name or NOT_NEEDED.search(name)):
                copied[number if (number := layer_number(name)) in numbers else None][name] = tensor
        layers: list[DecoderLayer | None] = [*self.layers, None]
        for index, layer in enumerate(layers):
            own = copied[layer.number if layer else None]
            entries = {name: Entry(tensor.dtype, tensor.shape) for name, tensor in own.items()}
            for module in layer.modules.values() if layer else ():
                entries |= self.form.entries(module)
            for site in self.sites[index].values() if layer else ():
                if isinstance(site.producer, str):
                    entries[site.producer] = Entry(torch.float32, (len(site.channels),))
            yield Shard(f"model-{index + 1:05}-of-{len(layers):05}.safetensors", entries, own)
