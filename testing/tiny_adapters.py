"""Seeded LoRA adapters that `peft` writes, and `peft` as their reference."""

import peft
import torch
import transformers

from tiny_models import Reference, tokenizer_of

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EVERY_LINEAR = {"target_modules": "all-linear"}
NEW_TOKENS = [f"<new{index}>" for index in range(9)]
# These suit a Llama.
KINDS = {
    "plain": {"target_modules": ["q_proj", "v_proj"]},
    "every-linear": EVERY_LINEAR | {"r": 17, "lora_alpha": 9},
    "rslora": EVERY_LINEAR | {"use_rslora": True},
    "patterns": EVERY_LINEAR
    | {"rank_pattern": {"1.mlp.up_proj": 3, "up_proj": 7, "k_proj": 1}, "alpha_pattern": {"o_proj": 2}},
    "one-layer": {"target_modules": ["k_proj", "down_proj"], "layers_to_transform": [1]},
    "dora": EVERY_LINEAR | {"use_dora": True},
    "lora-bias": {"target_modules": ["v_proj", "o_proj", "gate_proj"], "lora_bias": True},
    "tables": {"target_modules": ["embed_tokens", "lm_head", "q_proj"]},
    "dora-tables": {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True},
    "saved-head": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    "some-tokens": {"target_modules": ["q_proj"], "trainable_token_indices": [3, 70, 256]},
    "added-tokens": {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
}


def make(base, folder, seed=0, adds_tokens=False, kind=transformers.AutoModelForCausalLM, **config):
    """Saves an adapter in which every trained number differs from its start, and gives its reference."""
    reference = Reference(base, kind=kind)
    torch.manual_seed(seed)
    if adds_tokens:
        tokenizer = tokenizer_of(base)
        tokenizer.add_tokens(NEW_TOKENS)
        tokenizer.save_pretrained(folder)
        reference.model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    reference.model = peft.get_peft_model(reference.model, peft.LoraConfig(**{"r": 4} | config)).eval()
    for parameter in reference.model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    reference.model.save_pretrained(folder)
    return reference


def make_kinds(base, root, kinds):
    """Gives each one's reference, by its name, and the value of `--lora-adapters`."""
    references = {
        name: make(base, root / name, seed, name == "added-tokens", **config)
        for seed, (name, config) in enumerate(kinds.items())
    }
    return references, ",".join(f"{name}={root / name}" for name in kinds)
