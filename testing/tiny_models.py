"""Seeded models in awkward shapes, made with transformers, and transformers as the reference."""

import json

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import decoders, pre_tokenizers, processors

# A prime: 256 bytes, a start and an end token, and five ids that the tokenizer lacks.
VOCABULARY = 263
START, END = 256, 257
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}[{{ message.role }}] {{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}[assistant] {% endif %}"
)
COMMON = {"vocab_size": VOCABULARY, "bos_token_id": START, "eos_token_id": END}


# transformers has this class, and leaves it out of the table.
transformers.AutoModelForCausalLM.register(
    transformers.Mistral4Config, transformers.Mistral4ForCausalLM, exist_ok=True
)


def llama(folder, dtype=torch.float32, shard_size="1GB", **changes):
    sizes = {
        "hidden_size": 54,
        "intermediate_size": 67,
        "num_hidden_layers": 2,
        "max_position_embeddings": 4096,
    }
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 10}
    config = transformers.LlamaConfig(**COMMON | sizes | heads | changes)
    return save(config, folder, dtype, shard_size)


def gpt2(folder, dtype=torch.float32, **changes):
    sizes = {"n_embd": 35, "n_head": 5, "n_layer": 2, "n_inner": 53, "n_positions": 131}
    return save(transformers.GPT2Config(**COMMON | sizes | changes), folder, dtype, "1GB")


def save(config, folder, dtype, shard_size, kind=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    model = kind.from_config(config)
    # Norms start as ones and biases as zeros, which would hide a mix-up among them.
    for parameter in model.parameters():
        parameter.data.normal_(0.5 if parameter.dim() == 1 else 0, 0.2)
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "e_score_correction_bias", "expert_bias")):
            buffer.normal_(0.8, 0.1)
        elif name.endswith("tid2eid"):
            buffer.random_(config.n_routed_experts)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)

    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({c: id for id, c in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", START)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def tokenizer_of(folder):
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, metadata={"format": "pt"})


class Reference:
    def __init__(self, model, dtype=torch.float32, kind=transformers.AutoModelForCausalLM, **options):
        if transformers.PreTrainedConfig.get_config_dict(model)[0].get("model_type") == "muse_glimmer":
            kind = transformers.AutoModelForImageTextToText
        # The grouped product refuses our odd widths.
        self.model = kind.from_pretrained(model, dtype=dtype, experts_implementation="eager", **options)

    @torch.inference_mode()
    def distributions(self, ids):
        """For each token, the log-probabilities of the next."""
        return self.model(torch.tensor([ids]), use_cache=False).logits[0].float().log_softmax(1)

    def logprobs(self, ids):
        """Of each token from the second on."""
        return self.distributions(ids)[range(len(ids) - 1), ids[1:]]

    @torch.inference_mode()
    def greedy(self, ids, count):
        settings = transformers.GenerationConfig(
            do_sample=False, max_new_tokens=count, eos_token_id=10**9, pad_token_id=0
        )
        prompt = torch.tensor([ids])
        return self.model.generate(prompt, settings, attention_mask=torch.ones_like(prompt))[
            0, len(ids) :
        ].tolist()


def echoed_logprobs(choice):
    first, *rest = choice["logprobs"]["token_logprobs"]
    assert first is None
    return torch.tensor(rest)


def assert_matches(server, reference, prompt, count):
    """Greedy tokens are equal, and every log-probability is within the contract's 1e-3."""
    choice = server.complete(prompt, count, echo=True)
    assert choice["token_ids"] == reference.greedy(prompt, count)
    error = (echoed_logprobs(choice) - reference.logprobs(prompt + choice["token_ids"])).abs().max().item()
    print(f"the largest log-probability error is {error:.1e}")
    assert error < 1e-3


def assert_within_twice_transformers(server, model, dtype, ids):
    exact = Reference(model).logprobs(ids)
    theirs = (Reference(model, dtype).logprobs(ids) - exact).abs().mean().item()
    ours = (echoed_logprobs(server.complete(ids, 0, echo=True)) - exact).abs().mean().item()
    print(f"the mean error is {ours:.1e}, and transformers' {theirs:.1e}")
    assert ours <= 2 * theirs
