"""Large models with random weights, which run as fast as trained ones. They use SmolLM2's tokenizer."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from outside_tools import TOOLS
from serving import SMOL

# Models that take minutes to make or convert are kept here between runs.
CONVERTED = TOOLS / "models"


@dataclass(frozen=True)
class Arithmetic:
    """The operations that a Llama needs. Its last MLP and its head need only a step's last token."""

    every_token: int
    last_token: int
    attention_width: int
    # One token takes this much of the KV cache, in bf16.
    cache_bytes: int

    @staticmethod
    def of(model: Path) -> "Arithmetic":
        config = transformers.AutoConfig.from_pretrained(model)
        hidden, layers, mlp = config.hidden_size, config.num_hidden_layers, 3 * config.intermediate_size
        projections = 2 * (config.num_attention_heads + config.num_key_value_heads) * config.head_dim
        every, last = layers * (projections + mlp) - mlp, mlp + config.vocab_size
        queries, keys = (
            layers * config.head_dim * heads
            for heads in (config.num_attention_heads, config.num_key_value_heads)
        )
        return Arithmetic(2 * hidden * every, 2 * hidden * last, queries, 4 * keys)

    def matmuls(self, count: int) -> int:
        return count * self.every_token + self.last_token

    def attention(self, start: int, count: int) -> float:
        return 4 * self.attention_width * count * (start + count / 2)


def save_4gb_falcon(folder: Path) -> Path:
    """Saves a model with Falcon-40B's kind of decoder layer, a quarter as wide."""
    sizes = {"hidden_size": 2048, "num_hidden_layers": 43, "num_attention_heads": 32, "num_kv_heads": 8}
    return save(transformers.AutoConfig.for_model("falcon", new_decoder_architecture=True, **sizes), folder)


def save(config: Any, folder: Path) -> Path:
    is_wrapper = config.get_text_config() is not config
    kind: Any = transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model: Any = kind.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    # The count is a prime, so that no two rows are alike.
    values = torch.randn(4_194_301, generator=torch.Generator().manual_seed(0)).mul_(0.02).bfloat16()
    for number, (name, parameter) in enumerate(model.named_parameters()):
        own = values.roll(7919 * number) + (parameter.dim() == 1 and name.endswith("weight"))
        for piece in parameter.data.view(-1).split(len(values)):
            piece.copy_(own[: len(piece)])
    for name, buffer in model.named_buffers():
        if name.endswith("tid2eid"):
            # Each token has its own experts, all different.
            buffer.copy_(torch.rand(len(buffer), config.n_routed_experts).topk(buffer.shape[1]).indices)
        else:
            buffer.fill_(1)
    model.save_pretrained(folder, max_shard_size="1GB")
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return folder
