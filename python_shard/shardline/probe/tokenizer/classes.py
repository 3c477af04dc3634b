"""Which of transformers' tokenizer classes loads a `tokenizer.json`, and what that class changes in it.

Most keep only the file's vocabulary, merges and post-processor, and put steps of their own around them.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]

CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
NFC = {"type": "NFC"}
SPACE = "▁"


@dataclass(frozen=True)
class TokenizerClass:
    # The entries that it replaces in a `tokenizer.json`, given that and the tokenizer's config.
    steps: Callable[[Json, Json], Json]
    # Whether it expects a byte-level vocabulary, or SentencePiece's.
    byte_level: bool = True
    default_tokens: dict[str, str] = field(default_factory=dict)
    # Whether it adds its special tokens once more, which clears their `lstrip` and the like.
    resets_special_tokens: bool = False


def word_pattern(letters: str = r"\p{L}", number: str = r"\p{N}") -> str:
    """How GPT-4's tokenizer and its descendants cut a text into words."""
    word = rf"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+"
    symbols = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join([CONTRACTIONS, word, number, symbols, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"])


def byte_level(prefix_space: bool = False, use_regex: bool = True) -> Json:
    return {
        "type": "ByteLevel",
        "add_prefix_space": prefix_space,
        "trim_offsets": True,
        "use_regex": use_regex,
    }


def split_into_bytes(pattern: str, prefix_space: bool = False) -> Json:
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [split, byte_level(prefix_space, use_regex=False)]}


def _bpe(tokenizer: Json, **options: object) -> Json:
    return {"type": "BPE", **options, **{key: tokenizer["model"][key] for key in ("vocab", "merges")}}


def replace(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def metaspace(scheme: str) -> Json:
    return {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}


def piece_decoder(strips_prefix: bool) -> Json:
    strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] if strips_prefix else []
    steps = [replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}, *strip]
    return {"type": "Sequence", "decoders": steps}


def _gpt2(tokenizer: Json, config: Json) -> Json:
    return {
        "model": _bpe(tokenizer),
        "normalizer": None,
        "pre_tokenizer": byte_level(bool(config.get("add_prefix_space"))),
        "decoder": byte_level(prefix_space=True),
    }


def _qwen(letters: str, resets_special_tokens: bool) -> TokenizerClass:
    def steps(tokenizer: Json, config: Json) -> Json:
        split = split_into_bytes(word_pattern(letters), bool(config.get("add_prefix_space")))
        return _gpt2(tokenizer, config) | {"normalizer": NFC, "pre_tokenizer": split}

    tokens = dict.fromkeys(["eos_token", "unk_token", "pad_token"], "<|endoftext|>")
    return TokenizerClass(steps, True, tokens, resets_special_tokens)


def _llama(tokenizer: Json, config: Json) -> Json:
    prefixed = config.get("add_prefix_space") in (None, True)
    scheme = "never" if not prefixed else "always" if config.get("legacy") else "first"
    return {
        "model": _bpe(tokenizer, fuse_unk=True, byte_fallback=True),
        "normalizer": None,
        "pre_tokenizer": metaspace(scheme),
        "decoder": piece_decoder(prefixed),
    }


def _gemma(tokenizer: Json, config: Json) -> Json:
    unknown = tokenizer["model"].get("unk_token")
    return {
        "model": _bpe(tokenizer, fuse_unk=True, byte_fallback=True, unk_token=unknown),
        "normalizer": replace(" ", SPACE),
        # The class splits at spaces, and the normalizer has left none.
        "pre_tokenizer": None,
        "decoder": piece_decoder(strips_prefix=False),
    }


PLAIN = TokenizerClass(lambda tokenizer, config: {})
CLASSES = {
    **dict.fromkeys(["TokenizersBackend", "PreTrainedTokenizer", "PythonBackend"], PLAIN),
    "GPT2Tokenizer": TokenizerClass(
        _gpt2, True, dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>")
    ),
    "Qwen2Tokenizer": _qwen(r"\p{L}", resets_special_tokens=True),
    "Qwen3_5Tokenizer": _qwen(r"\p{L}\p{M}", resets_special_tokens=False),
    "LlamaTokenizer": TokenizerClass(
        _llama, False, {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    ),
    "GemmaTokenizer": TokenizerClass(
        _gemma, False, {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")}
    ),
}
# For these values of `model_type`, transformers uses this class whatever the tokenizer's config names.
FIXED_CLASSES = {
    **dict.fromkeys(
        ["glm4_moe", "glm4v_moe", "llava", "mistral", "mistral3", "mixtral", "phi3", "smolvlm"],
        "TokenizersBackend",
    ),
    "qwen2": "Qwen2Tokenizer",
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"], "Qwen3_5Tokenizer"),
}
# For these, it uses this one only if the config names none.
DEFAULT_CLASSES = {
    **dict.fromkeys(
        [
            *(
                "",
                "llama",
                "falcon",
                "RefinedWeb",
                "RefinedWebModel",
                "deepseek_v2",
                "deepseek_v3",
                "gpt_oss",
            ),
            *("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text", "idefics3"),
        ],
        "TokenizersBackend",
    ),
    **dict.fromkeys(["gpt2", "opt"], "GPT2Tokenizer"),
    **dict.fromkeys(["gemma3", "gemma3_text"], "GemmaTokenizer"),
    **dict.fromkeys(
        ["qwen3", "qwen3_moe", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"], "Qwen2Tokenizer"
    ),
    "qwen3_5_text": "Qwen3_5Tokenizer",
}
# Settings that only transformers itself can follow.
RARE_SETTINGS = ("fix_mistral_regex", "fast_tokenizer_files")


def choose(tokenizer: Json, config: Json, model_config: Json) -> TokenizerClass | None:
    """`None` if transformers has to be asked."""
    family = str(model_config.get("model_type", ""))
    named = config.get("tokenizer_class") or model_config.get("tokenizer_class")
    if family not in FIXED_CLASSES | DEFAULT_CLASSES or any(map(config.get, RARE_SETTINGS)):
        return None
    kind = CLASSES.get(
        FIXED_CLASSES.get(family) or str(named or DEFAULT_CLASSES[family]).removesuffix("Fast")
    )
    if kind is None or kind is PLAIN:
        return kind
    model = tokenizer["model"]
    is_bpe = isinstance(model["vocab"], dict) and "merges" in model
    # A class that was written for another kind of vocabulary would lose part of every text.
    return kind if is_bpe and kind.byte_level == is_byte_level(tokenizer) else PLAIN


def is_byte_level(tokenizer: Json) -> bool:
    return '"ByteLevel"' in json.dumps([tokenizer.get("pre_tokenizer"), tokenizer.get("decoder")])
