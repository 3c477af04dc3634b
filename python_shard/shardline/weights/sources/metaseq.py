"""Metaseq's model-parallel parts, seen as one OPT checkpoint under transformers' names."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from shardline.problems import Problem, Problems, unreadable
from shardline.weights.sources.files import PART_NUMBER
from shardline.weights.sources.source import Header, Source, StoredTensor
from shardline.weights.sources.stored import Excerpt, Joined

LAYER = r"decoder\.layers\.\d+\."
BY_OUTPUT = re.compile(rf"decoder\.embed_tokens\.weight|{LAYER}(fc1|self_attn\.[qkv]_proj)\.(weight|bias)")
BY_INPUT = re.compile(rf"{LAYER}(fc2|self_attn\.out_proj)\.weight")
FUSED = re.compile(rf"{LAYER}self_attn\.qkv_proj\.(weight|bias)")
IN_EVERY_PART = re.compile(
    rf"decoder\.(embed_positions|layer_norm|final_layer_norm|project_in|project_out)\.(weight|bias)"
    rf"|{LAYER}((fc2|self_attn\.out_proj)\.bias|(self_attn|final)_layer_norm\.(weight|bias))"
)
HEAD = "decoder.output_projection.weight"
UP = "decoder.layers.0.fc1.weight"
CONFIG_KEYS = {
    "decoder_layers": "num_hidden_layers",
    "decoder_embed_dim": "hidden_size",
    "decoder_ffn_embed_dim": "ffn_dim",
    "decoder_attention_heads": "num_attention_heads",
    "activation_fn": "activation_function",
    "decoder_normalize_before": "do_layer_norm_before",
}
# OPT's tokenizer starts and ends a text with the same token.
END_TOKEN = 2
MAX_PARTS = 1024
OTHER_LAYOUTS = {
    "flat_param": (
        "FSDP's flattened buffers",
        "Consolidate the shards with Metaseq's `reshard_fsdp` and `--unflatten-weights True`",
    ),
    ".attention.query_key_value.": ("Megatron-LM's tensors", "Convert the model to transformers' layout"),
}


def are_parts(names: Sequence[str], headers: Mapping[str, Header]) -> bool:
    """Judges by the tensors' names, since DeepSpeed's JSON often misdescribes them."""
    if all(PART_NUMBER.search(Path(name).name) for name in names):
        return True
    for header in headers.values():
        held = {tensor.name for tensor in header.tensors}
        if any(header.extras.values()) and any(sign in name for name in held for sign in OTHER_LAYOUTS):
            return True
        if UP in held and (_settings(header) or "decoder.layer_norm.weight" in held):
            return True
    return False


def merge(names: Sequence[str], headers: Mapping[str, Header], source: Source, problems: Problems) -> None:
    # Whatever goes wrong here, no `config.json` is to blame, nor are the tensors that stay unknown.
    complete = source.lost == set()
    source.lost = None
    source.config = {}
    if not headers:
        return
    parts = {name: {tensor.name: tensor for tensor in header.tensors} for name, header in headers.items()}
    first_name, first = next(iter(parts.items()))
    settings = _settings(headers[first_name])
    with problems.collecting():
        _refuse_other_layouts(first_name, first, settings)
        order = _in_order(names, source.paths[0].parent, _count(settings, first))
        if isinstance(order, Problems):
            for problem in order:
                problems.add(problem)
        elif complete:
            tied = settings.get("share_decoder_input_output_embed", True) is not False
            earlier = len(problems)
            for name in dict.fromkeys(name for part in parts.values() for name in part):
                with problems.collecting():
                    if name != "decoder.version" and not (name == HEAD and tied):
                        source.tensors |= _join(name, _alike(name, {file: parts[file] for file in order}))
            if len(problems) == earlier:
                source.lost, source.config = set(), _config(settings, source.tensors, tied)


def _settings(header: Header) -> dict[str, Any]:
    """Gives the model's settings, and the part count wherever that is kept."""
    config = header.extras.get("cfg")
    sections = [config.get("common"), config.get("model")] if isinstance(config, dict) else []
    found = [section for section in (header.extras.get("args"), *sections) if isinstance(section, dict)]
    return {key: value for section in found for key, value in section.items() if value is not None}


def _refuse_other_layouts(file: str, tensors: Mapping[str, StoredTensor], settings: dict[str, Any]) -> None:
    file = Path(file).name
    for sign, (layout, hint) in OTHER_LAYOUTS.items():
        if any(sign in name for name in tensors):
            raise Problem("file", file, f"`{file}` holds {layout}, which cannot be served", hint)
    if settings.get("alibi") or settings.get("decoder_learned_pos") is False:
        raise Problem("file", file, f"`{file}` is a model without learnt positions, and so no OPT")


def _count(settings: dict[str, Any], part: Mapping[str, StoredTensor]) -> int:
    """Gives how many parts there should be, or 0.

    Shapes come first: resharding can leave the setting stale.
    """
    inner = settings.get("decoder_ffn_embed_dim")
    stated = settings.get("model_parallel_size")
    if UP in part and len(part[UP].shape) == 2 and all(part[UP].shape) and isinstance(inner, int):
        return inner // part[UP].shape[0]
    output = part.get("decoder.layers.0.self_attn.out_proj.weight")
    if output and len(output.shape) == 2 and all(output.shape):
        return output.shape[0] // output.shape[1]
    return stated if isinstance(stated, int) else 0


def _in_order(names: Sequence[str], folder: Path, count: int) -> list[str] | Problems:
    problems = Problems()
    files = [Path(name).name for name in names]
    numbers = [int(found[0]) for file in files if (found := PART_NUMBER.search(file))]
    if len(numbers) < len(names):
        if count and count != len(names):
            message = f"the model was split into {count} parts, and {len(names)} are listed"
            problems.add(Problem("file", files[0], message, "List every part, in the order of their ranks"))
        return problems or list(names)
    for number in (number for number, times in Counter(numbers).items() if times > 1):
        twins = [file for file, own in zip(files, numbers, strict=True) if own == number]
        message = f"`{twins[0]}` and `{twins[1]}` are both part {number}"
        problems.add(Problem("file", twins[1], message, "Keep one set of parts, each once"))
    expected = min(count or max(numbers) + 1, MAX_PARTS)
    for number in sorted(set(range(expected)) - set(numbers)):
        problem = unreadable(folder / PART_NUMBER.sub(str(number), files[0]), "file", FileNotFoundError())
        problem.message += f": the model has {expected} parts"
        problems.add(problem)
    for file in (file for file, number in zip(files, numbers, strict=True) if number >= expected):
        message = f"`{file}` does not belong to a model of {expected} parts"
        problems.add(Problem("file", file, message, "Keep one set of parts, each once"))
    return problems or [name for _, name in sorted(zip(numbers, names, strict=True))]


def _alike(name: str, parts: Mapping[str, Mapping[str, StoredTensor]]) -> list[StoredTensor]:
    model = next(part[name] for part in parts.values() if name in part)
    hint = "The parts may come from different saves"
    for file, part in parts.items():
        if name not in part:
            raise Problem("tensor", name, f"`{name}` is missing from `{Path(file).name}`", hint)
        if (part[name].shape, part[name].dtype) != (model.shape, model.dtype):
            message = f"`{name}` differs in shape or type between `{model.path.name}` and `{Path(file).name}`"
            raise Problem("tensor", name, message, hint)
    return [part[name] for part in parts.values()]


def _join(name: str, pieces: Sequence[StoredTensor]) -> dict[str, StoredTensor]:
    first = pieces[0]
    if IN_EVERY_PART.fullmatch(name):
        return {"model." + name.replace("decoder.layer_norm", "decoder.final_layer_norm"): first}
    if len(first.shape) in (1, 2) and all(first.shape):
        if name == HEAD:
            return {"lm_head.weight": _joined(name, pieces, 0)}
        if BY_OUTPUT.fullmatch(name) or BY_INPUT.fullmatch(name):
            return {f"model.{name}": _joined(name, pieces, -1 if BY_INPUT.fullmatch(name) else 0)}
        if FUSED.fullmatch(name):
            return dict(_unfused(name, pieces))
    message = f"`{name}` in `{first.path.name}` is no part of an OPT, and ignoring it would change the model"
    raise Problem("tensor", name, message)


def _unfused(name: str, pieces: Sequence[StoredTensor]) -> Iterator[tuple[str, StoredTensor]]:
    """Each part holds keys, values and queries for its own heads, so cutting comes before joining."""
    size, *inputs = pieces[0].shape
    if size % 3:
        raise Problem("tensor", name, f"`{name}` has {size} outputs, which cannot be cut in three")
    for index, role in enumerate(("k_proj", "v_proj", "q_proj")):
        start = (index * size // 3, 0) if inputs else (0, index * size // 3)
        thirds = [Excerpt(name, (size // 3, *inputs), piece, *start) for piece in pieces]
        yield "model." + name.replace("qkv_proj", role), _joined(name, thirds, 0)


def _joined(name: str, pieces: Sequence[StoredTensor], axis: int) -> Joined:
    shape = list(pieces[0].shape)
    shape[axis] *= len(pieces)
    return Joined(name, tuple(shape), pieces[0], tuple(pieces), axis == -1 or len(shape) == 1)


def _config(settings: dict[str, Any], tensors: Mapping[str, StoredTensor], tied: bool) -> dict[str, Any]:
    config: dict[str, Any] = {"model_type": "opt", "tie_word_embeddings": tied, "eos_token_id": END_TOKEN}

    def measure(module: str, *keys: str) -> None:
        if (tensor := tensors.get(f"model.decoder.{module}.weight")) and len(tensor.shape) == 2:
            config.update(zip(keys, tensor.shape, strict=True))

    measure("embed_tokens", "vocab_size", "word_embed_proj_dim")
    measure("embed_positions", "max_position_embeddings", "hidden_size")
    measure("layers.0.fc1", "ffn_dim", "hidden_size")
    if "max_position_embeddings" in config:
        config["max_position_embeddings"] -= 2
    config["num_hidden_layers"] = sum(name.endswith(".fc1.weight") for name in tensors)
    config["enable_bias"] = "model.decoder.layers.0.fc1.bias" in tensors
    config["layer_norm_elementwise_affine"] = "model.decoder.layers.0.final_layer_norm.weight" in tensors
    if settings:
        config["scale_embedding"] = not settings.get("no_scale_embedding")
    # Metaseq's GELU is the tanh form.
    if settings.get("activation_fn") == "gelu":
        settings = settings | {"activation_fn": "gelu_new"}
    return config | {key: settings[theirs] for theirs, key in CONFIG_KEYS.items() if theirs in settings}
