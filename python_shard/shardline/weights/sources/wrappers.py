"""What training wrappers leave in a checkpoint: parts of the tensors' names, and PEFT adapters."""

import re
from collections.abc import Iterable

from shardline.problems import Problem, Problems
from shardline.weights.sources.files import ADAPTER_CONFIG, Files
from shardline.weights.sources.pickles import share_storage
from shardline.weights.sources.source import Source, StoredTensor

# Each wrapper keeps the module that it wraps under one of these attributes. Any module may be wrapped, so
# they stand anywhere in a name, and in any order.
WRAPPER_ATTRIBUTES = {
    # DistributedDataParallel, DataParallel and DeepSpeed.
    "module",
    # torch.compile.
    "_orig_mod",
    # FSDP in torch, FairScale and XLA.
    "_fsdp_wrapped_module",
    "_fpw_module",
    "_orig_module",
    # Activation checkpointing and offloading.
    "_checkpoint_wrapped_module",
    # Lightning and Fabric.
    "_forward_module",
    "_original_module",
    # Opacus.
    "_module",
    # PEFT's adapted layers, its `modules_to_save` and its trainable tokens.
    "base_layer",
    "original_module",
    "token_adapter",
}
# These tell an adapter's tensors where the base weights have kept their own names.
ADAPTER_TENSOR = re.compile(
    r"(^|\.)(lora_(embedding_)?[AB]|lora_magnitude_vector|ia3_l|modules_to_save|prompt_encoder)(\.|$)"
)


def unwrap(source: Source, problems: Problems) -> None:
    """Gives the source's tensors the names that the bare model has."""
    bare = _bare_names([*source.tensors, *source.promised, *(source.lost or ())])
    tensors: dict[str, StoredTensor] = {}
    for name, tensor in source.tensors.items():
        first = tensors.setdefault(bare[name], tensor)
        if first is not tensor and not share_storage(first, tensor):
            message = f"`{first.name}` and `{name}` both stand for `{bare[name]}`, and may differ"
            problems.add(
                Problem("tensor", bare[name], message, "Save the model again, with only one of them")
            )
    source.tensors = tensors
    source.promised = {bare[name]: place for name, place in source.promised.items()}
    if source.lost:
        source.lost = {bare[name] for name in source.lost}


def _bare_names(stored: list[str]) -> dict[str, str]:
    bare = {
        name: ".".join(part for part in name.split(".") if part not in WRAPPER_ATTRIBUTES) for name in stored
    }

    def has(prefix: str) -> bool:
        return any(name.startswith(prefix) for name in bare.values())

    def remove(prefix: str) -> None:
        bare.update({name: rest.removeprefix(prefix) for name, rest in bare.items()})

    # TRL's model with a value head.
    remove("pretrained_model.")
    # PEFT's model. Only a method that learns a prompt keeps the base model directly below it.
    remove("base_model." if has("prompt_encoder.") else "base_model.model.")
    # A LightningModule, or any trainer's own class, keeps the whole model as its `model`, head and all.
    is_nested = has("model.model.") or (has("model.transformer.") and has("model.lm_head."))
    if is_nested and not has("lm_head."):
        remove("model.")
    # That class may have held PEFT's model, or PEFT may have been applied twice.
    while has("base_model.model.") or has("model.base_model.model."):
        remove("model.base_model.model.")
        remove("base_model.model.")
    return bare


def adapter_tensors(source: Source) -> list[str]:
    """Every PEFT method keeps its tensors beside the `base_layer` that it adapts, whatever it calls them."""
    stored = {name: tensor.name for name, tensor in source.tensors.items()}
    adapted = {name.partition(".base_layer.")[0] for name in stored.values() if ".base_layer." in name}

    def is_beside_base_layer(name: str) -> bool:
        parents = (name[: dot.start()] for dot in re.finditer(r"\.", name))
        return bool(adapted) and ".base_layer." not in name and any(parent in adapted for parent in parents)

    return [
        name for name, full in stored.items() if ADAPTER_TENSOR.search(full) or is_beside_base_layer(full)
    ]


def refuse_adapter(source: Source, folders: Iterable[Files]) -> None:
    """Some tools leave an adapter with weights that it is merged into, and others with the base weights."""
    if any(ADAPTER_CONFIG in files.names() for files in folders):
        subject = ADAPTER_CONFIG
        found = f"an adapter (`{ADAPTER_CONFIG}`) lies beside the weights"
    elif names := adapter_tensors(source):
        subject = names[0]
        found = f"an adapter's tensors, such as `{names[0]}`, lie among the weights"
    else:
        return
    message = (
        f"{found}, and nothing says whether it is merged into them: `--ignore-adapter` uses them as they are"
    )
    hint = "If it is not merged yet, call PEFT's `merge_and_unload()` and save the model to a new folder"
    if subject == ADAPTER_CONFIG:
        hint += ", or serve it with `--ignore-adapter --lora-adapters NAME=FOLDER`"
    raise Problem("adapter", subject, message, hint)
