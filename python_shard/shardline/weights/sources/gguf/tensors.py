"""Gives a GGUF file's tensors the names, shapes and order that they had before llama.cpp's converter.

A tensor whose shape is not the expected one is left alone, so that the family refuses it and says why.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch

from shardline.problems import Problem, Problems
from shardline.weights.sources.ggml_tensor import GgmlTensor
from shardline.weights.sources.gguf.config import MAX_EXPERTS, Json
from shardline.weights.sources.gguf.names import BLOCK, EXPERT, Names
from shardline.weights.sources.gguf.views import (
    Computed,
    LatentExpansion,
    Order,
    Places,
    excerpt,
    reorder_inputs,
    reorder_outputs,
)
from shardline.weights.sources.source import StoredTensor
from shardline.weights.sources.stored import Excerpt

# These are one decoder layer's tensors, or those outside the layers, by their names without `blk.N.`.
Tensors = dict[str, StoredTensor]

# These are for quantizing activations and the KV cache with stored scales, which we do not do.
NOT_NEEDED = (".input_scale", ".k_scale", ".v_scale")
# Ollama keeps a model's vision and audio towers in the same file.
TOWERS = ("v.", "a.", "mm.")
ROLES = ("weight", "bias")


def restore(stored: Tensors, config: Json, blocks: int, names: Names, problems: Problems) -> Tensors:
    """`blocks` counts the decoder layers and those for multi-token prediction, which change no answer."""
    layers: dict[int | None, Tensors] = {}
    for name, tensor in stored.items():
        block = BLOCK.fullmatch(name)
        index = int(block[1]) if block else None
        is_mtp = index is not None and config["num_hidden_layers"] <= index < blocks
        if not (is_mtp or name.endswith(NOT_NEEDED) or name.startswith(TOWERS)):
            layers.setdefault(index, {})[block[2] if block else name] = tensor
    restored: Tensors = {}
    for index, tensors in layers.items():
        prefix = "" if index is None else f"blk.{index}."
        factors = _take_factors(tensors, names)
        for undo in UNDO.get(config["model_type"], (_split_qkv,)):
            undo(tensors, config, index)
        for name, tensor in _split_experts(tensors, factors, prefix, names):
            # A tensor that no family knows keeps its name, and is refused as unused.
            if (first := restored.setdefault(name, tensor)) is not tensor:
                message = (
                    f"`{first.name}` and `{tensor.name}` in `{tensor.path.name}` stand for the same tensor"
                )
                problems.add(Problem("tensor", tensor.name, message, "Convert the model again"))
    return restored


def _take_factors(tensors: Tensors, names: Names) -> Tensors:
    """Moves NVFP4's overall scale into its matrix. Gives those of experts, which have one each, by matrix."""
    of_experts = {}
    for name in [name for name in tensors if name.endswith(".scale") and name not in names.layer]:
        matrix_name = name.removesuffix("scale") + "weight"
        matrix = tensors.get(matrix_name)
        if isinstance(matrix, GgmlTensor) and tensors[name].shape == (math.prod(matrix.shape[:-2]),):
            if len(matrix.shape) == 2:
                tensors[matrix_name] = replace(matrix, factor=tensors.pop(name))
            else:
                of_experts[matrix_name] = tensors.pop(name)
    return of_experts


def _split_experts(
    tensors: Tensors, factors: Tensors, prefix: str, names: Names
) -> Iterator[tuple[str, StoredTensor]]:
    """Gives each tensor under its family's name, and a stack of experts as a tensor for each."""
    for stored, tensor in tensors.items():
        # In a fused stack, each expert's gate comes before its up projection.
        halves = [stored.replace("gate_up_exps", f"{role}_exps") for role in ("gate", "up")]
        modules = [names.in_family(prefix + each) for each in dict.fromkeys(halves)]
        if EXPERT not in (modules[0] or ""):
            yield modules[0] or prefix + stored, tensor
            continue
        own_dimensions = 1 if stored.endswith(".bias") else 2
        # llama.cpp's quantizer drops a leading dimension of 1.
        count, *shape = (
            (1, *tensor.shape)[-own_dimensions - 1 :] if len(tensor.shape) >= own_dimensions else (0, 0)
        )
        fits = 0 < count <= MAX_EXPERTS and len(tensor.shape) <= own_dimensions + 1
        if not fits or (len(modules) > 1 and (own_dimensions == 1 or shape[0] % 2)):
            yield prefix + stored, tensor
            continue
        shape[0] //= len(modules)
        rows = math.prod(shape[:-1])
        for expert in range(count):
            for half, module in enumerate(modules):
                own = excerpt(tensor, (expert * len(modules) + half) * rows, tuple(shape))
                if isinstance(own, GgmlTensor) and (stacked := factors.get(stored)):
                    own = replace(own, factor=Excerpt(stacked.name, (1,), stacked, column=expert))
                yield str(module).replace(EXPERT, str(expert)), own


def _split(tensors: Tensors, fused: str, sizes: Callable[[int], dict[str, int]]) -> None:
    """Cuts a module into those whose outputs it joins. `sizes` gives theirs, from the number of all."""
    for role in ROLES:
        if not (tensor := tensors.get(f"{fused}.{role}")) or len(tensor.shape) > 2:
            continue
        parts = {f"{name}.{role}": size for name, size in sizes(tensor.shape[0]).items()}
        if min(parts.values()) < 1 or sum(parts.values()) != tensor.shape[0] or parts.keys() & tensors.keys():
            continue
        del tensors[f"{fused}.{role}"]
        first = 0
        for name, size in parts.items():
            is_vector = len(tensor.shape) == 1
            tensors[name] = (
                Excerpt(tensor.name, (size,), tensor, column=first)
                if is_vector
                else excerpt(tensor, first, (size, tensor.shape[1]))
            )
            first += size


def _reorder(tensors: Tensors, module: str, outputs: int, order: Order) -> None:
    for name in (module, *(f"{module}.{role}" for role in ROLES)):
        if (tensor := tensors.get(name)) and tensor.shape[0] == outputs and len(tensor.shape) <= 2:
            tensors[name] = reorder_outputs(tensor, order)


def _split_qkv(tensors: Tensors, config: Json, index: int | None) -> None:
    """Undoes `--fuse-qkv`."""
    own = config.get("per_layer_config", {}).get(str(index), config)
    keys = own["num_key_value_heads"] * own["head_dim"]
    _split(tensors, "attn_qkv", lambda rows: {"attn_q": rows - 2 * keys, "attn_k": keys, "attn_v": keys})


def _unpair_rotary(tensors: Tensors, config: Json, index: int | None) -> None:
    """The converter puts each head's two halves of queries and keys into adjacent pairs."""
    dim = config["head_dim"]

    def order(rows: Places) -> Places:
        head, within = np.divmod(rows, dim)
        half, pair = np.divmod(within, dim // 2)
        return np.asarray(head * dim + 2 * pair + half)

    if dim % 2 == 0:
        _reorder(tensors, "attn_q", config["num_attention_heads"] * dim, order)
        _reorder(tensors, "attn_k", config["num_key_value_heads"] * dim, order)


def _lower_norms(tensors: Tensors, config: Json, index: int | None) -> None:
    """These families add 1 to a norm's weight, which the converter has done already."""
    for name, tensor in tensors.items():
        if name.endswith("norm.weight") and name != "ssm_norm.weight":
            tensors[name] = Computed(tensor.name, tensor.shape, tensor, lambda weight: weight - 1)


def _interleave_qkv(tensors: Tensors, config: Json, index: int | None) -> None:
    """Falcon has each KV head's queries, key and value together. The file has all queries first."""
    heads, kv_heads = config["num_attention_heads"], config["num_kv_heads"]
    dim, group = config["hidden_size"] // heads, heads // kv_heads

    def order(rows: Places) -> Places:
        head, within = np.divmod(rows, dim)
        kv_head, place = np.divmod(head, group + 2)
        stored = np.where(
            place < group, kv_head * group + place, heads + (place - group) * kv_heads + kv_head
        )
        return np.asarray(stored * dim + within)

    if heads % kv_heads == 0:
        _reorder(tensors, "attn_qkv", (heads + 2 * kv_heads) * dim, order)


def _join_latent_expansion(tensors: Tensors, config: Json, index: int | None) -> None:
    heads, rank = config["num_attention_heads"], config["kv_lora_rank"]
    nope_dim, value_dim = config["qk_nope_head_dim"], config["v_head_dim"]
    keys, values = tensors.get("attn_k_b.weight"), tensors.get("attn_v_b.weight")
    # llama.cpp's quantizer drops a leading dimension of 1.
    shapes = [(1, *each.shape) if len(each.shape) == 2 else each.shape for each in (keys, values) if each]
    if keys and values and shapes == [(heads, rank, nope_dim), (heads, value_dim, rank)]:
        shape = (heads * (nope_dim + value_dim), rank)
        tensors["attn_kv_b.weight"] = LatentExpansion(keys.name, shape, keys, values)
        del tensors["attn_k_b.weight"], tensors["attn_v_b.weight"]


def _restore_delta_net(tensors: Tensors, config: Json, index: int | None) -> None:
    """Qwen3.5 groups the value heads by key head. The file has each key head's first, and so on."""
    if (gate := tensors.get("ffn_gate_inp_shexp.weight")) and len(gate.shape) == 1:
        tensors["ffn_gate_inp_shexp.weight"] = excerpt(gate, 0, (1, *gate.shape))
    if "ssm_out.weight" not in tensors:
        _split_qkv(tensors, config, index)
        return
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    value_dim, group = config["linear_value_head_dim"], heads // key_heads
    # Queries and keys come before the values, and do not move.
    before, values = 2 * key_heads * config["linear_key_head_dim"], heads * value_dim

    def tiled(dim: int, first: int = 0) -> Order:
        def order(rows: Places) -> Places:
            head, within = np.divmod(rows - first, dim)
            key_head, place = np.divmod(head, group)
            return np.where(rows < first, rows, first + (place * key_heads + key_head) * dim + within)

        return order

    _split(tensors, "attn_qkv_gate", lambda _: {"attn_qkv": before + values, "attn_gate": values})
    _split(tensors, "ssm_beta_alpha", lambda _: {"ssm_beta": heads, "ssm_alpha": heads})
    if 1 < key_heads < heads:
        for module in ("attn_qkv", "ssm_conv1d"):
            _reorder(tensors, module, before + values, tiled(value_dim, before))
        _reorder(tensors, "attn_gate", values, tiled(value_dim))
        for module in ("ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt"):
            _reorder(tensors, module, heads, tiled(1))
        if tensors["ssm_out.weight"].shape[1:] == (values,):
            tensors["ssm_out.weight"] = reorder_inputs(tensors["ssm_out.weight"], tiled(value_dim))
    if (taps := tensors.get("ssm_conv1d.weight")) and len(taps.shape) == 2:
        tensors["ssm_conv1d.weight"] = excerpt(taps, 0, (taps.shape[0], 1, taps.shape[1]))
    if rates := tensors.get("ssm_a"):
        tensors["ssm_a"] = Computed(rates.name, rates.shape, rates, _log_of_rate)


def _log_of_rate(stored: torch.Tensor) -> torch.Tensor:
    """The file has `-exp(A_log)`, which may have been rounded to zero."""
    return (torch.finfo(torch.float32).tiny - stored).log()


Undo = Callable[[Tensors, Json, int | None], None]
# By `model_type`. In the other families the converter can only have fused the queries, keys and values.
UNDO: dict[str, tuple[Undo, ...]] = {
    **dict.fromkeys(["llama", "mistral", "mixtral"], (_split_qkv, _unpair_rotary)),
    **dict.fromkeys(["qwen3_5_text", "qwen3_5_moe_text"], (_restore_delta_net, _lower_norms)),
    **dict.fromkeys(["deepseek_v2", "deepseek_v3"], (_join_latent_expansion,)),
    **dict.fromkeys(["phi3", "gpt2"], ()),
    "gemma3_text": (_split_qkv, _lower_norms),
    "falcon": (_interleave_qkv,),
}
