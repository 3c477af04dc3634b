"""How a text is cut into words, by the name that a GGUF file gives that: `tokenizer.ggml.pre`.

Each entry has the steps of the `tokenizer.json` that the name stands for.
"""

from dataclasses import dataclass

from shardline.probe.tokenizer.classes import CONTRACTIONS, Json, byte_level, word_pattern


@dataclass(frozen=True)
class PreTokenizer:
    steps: list[Json]
    # Whether a word that is a token is taken whole, whatever the merges would make of it.
    ignore_merges: bool = False
    # These two hold where the file does not say.
    nfc: bool = False
    adds_start: bool = False


def _split(pattern: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _patterns(*patterns: str) -> list[Json]:
    return [*map(_split, patterns), byte_level(use_regex=False)]


def _cased_words(suffix: str, number: str) -> str:
    """How GPT-4o's and Mistral's tokenizers cut a text: a capital after a small letter begins a word."""
    lead, upper, lower = (
        r"[^\r\n\p{L}\p{N}]?",
        r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
        r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
    )
    words = [f"{lead}{upper}*{lower}+{suffix}", f"{lead}{upper}+{lower}*{suffix}"]
    return "|".join([*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", SPACES])


SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
GPT2 = [byte_level()]
DIGITS_APART = [{"type": "Digits", "individual_digits": True}, *GPT2]
LLAMA3 = _patterns(word_pattern(number=r"\p{N}{1,3}"))
QWEN2 = _patterns(word_pattern())
GPT4O = _patterns(_cased_words(f"{CONTRACTIONS}?", r"\p{N}{1,3}"))
NUMBERS_APART = {"type": "Digits", "individual_digits": False}
PUNCTUATION = {"type": "Punctuation", "behavior": "Contiguous"}
# Chinese, the scripts from U+0800 up to it, and Korean.
DEEPSEEK_SCRIPTS = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
# These are the letters that have a case, less the ranges that DeepSeek's list leaves out.
DEEPSEEK_LETTERS = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^"
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\ua7ff\uab30-\uab6f"
    "\U00010570-\U000105bc\U00016e40-\U0001df2a]]"
)
DEEPSEEK_SYMBOLS = "[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]"
DEEPSEEK_V3 = _patterns(
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + SPACES,
)
KIMI_PATTERN = r"\p{Han}+|" + (
    _cased_words(f"{CONTRACTIONS}?", r"\p{N}{1,3}")
    .replace(r"\p{Lo}\p{M}]", r"\p{Lo}\p{M}&&[^\p{Han}]]")
    .replace(r"[\r\n/]*", r"[\r\n]*")
)

PRE_TOKENIZERS = {
    **dict.fromkeys(
        ["gpt-2", "phi-2", "gigachat", "a.x-4.0", "mellum", "trillion", "granite-docling", "jais", "exaone4"],
        PreTokenizer(GPT2),
    ),
    **dict.fromkeys(["mpt", "olmo"], PreTokenizer(GPT2, nfc=True)),
    **dict.fromkeys(
        ["smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b", "mellum2"],
        PreTokenizer(DIGITS_APART),
    ),
    **dict.fromkeys(
        ["llama-bpe", "llama3", "llama-v3", "midm-2.0"],
        PreTokenizer(LLAMA3, ignore_merges=True, adds_start=True),
    ),
    "glm4": PreTokenizer(LLAMA3, ignore_merges=True),
    **dict.fromkeys(["dbrx", "smaug-bpe", "chatglm-bpe"], PreTokenizer(LLAMA3)),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], PreTokenizer(QWEN2, nfc=True)),
    **dict.fromkeys(["stablelm2", "megrez", "solar-open", "kormo"], PreTokenizer(QWEN2)),
    "qwen35": PreTokenizer(_patterns(word_pattern(r"\p{L}\p{M}")), nfc=True),
    **dict.fromkeys(
        ["tekken", "pixtral"],
        PreTokenizer(_patterns(_cased_words("", r"\p{N}")), ignore_merges=True, adds_start=True),
    ),
    **dict.fromkeys(["gpt-4o", "llama4"], PreTokenizer(GPT4O, ignore_merges=True)),
    "kimi-k2": PreTokenizer(_patterns(KIMI_PATTERN), ignore_merges=True),
    "falcon": PreTokenizer([PUNCTUATION, *GPT2, NUMBERS_APART, _split("[0-9][0-9][0-9]")]),
    "falcon3": PreTokenizer(LLAMA3, ignore_merges=True),
    "deepseek-llm": PreTokenizer(
        _patterns(
            r"[\r\n]",
            rf"\s?{DEEPSEEK_LETTERS}+",
            rf"\s?{DEEPSEEK_SYMBOLS}+",
            r"\s+$",
            DEEPSEEK_SCRIPTS,
            r"\p{N}",
        )
    ),
    "deepseek-coder": PreTokenizer(
        _patterns(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_SCRIPTS, r"\p{N}")
    ),
    "deepseek-v3": PreTokenizer(DEEPSEEK_V3),
    # This is llama.cpp's own guess, for a file whose converter did not know the tokenizer.
    "default": PreTokenizer(
        [
            _split(r"[\p{P}$+<=>^~|]+"),
            _split(r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"),
            *_patterns(r"\p{N}+", "[0-9][0-9][0-9]"),
        ]
    ),
}
# Files from before April 2024 name none. These architectures only ever had one.
BY_ARCHITECTURE = {"gpt2": "gpt-2", "falcon": "falcon", "qwen2": "qwen2"}
