"""A vocabulary in tiktoken's format: on each line, a token's bytes in base64 and its rank."""

import base64
import re
from pathlib import Path

from shardline.probe.tokenizer.classes import Json, byte_level, split_into_bytes, word_pattern
from shardline.probe.tokenizer.converted import SENTENCEPIECE
from shardline.probe.tokenizer.pre_tokenizers import KIMI_PATTERN
from shardline.problems import Problem, read_file

FILE = "tiktoken.model"
FIRST_LINE = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")
# The file does not say how a text is cut into words. transformers takes Llama 3's way for all but Kimi's.
PATTERN = word_pattern(number=r"\p{N}{1,3}")
# A byte-level vocabulary spells these bytes as themselves, and the others as the characters from U+0100 on.
PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
SPELLING = {byte: 0x100 + index for index, byte in enumerate(sorted(set(range(256)) - PRINTABLE))}


def find(folder: Path) -> Path | None:
    """Meta gives the file the name that SentencePiece's have."""
    shared_name = folder / SENTENCEPIECE
    if shared_name.exists():
        return shared_name if FIRST_LINE.match(read_file(shared_name, "tokenizer")) else None
    return folder / FILE if (folder / FILE).exists() else None


def is_kimis(config: Json) -> bool:
    """Kimi's class is plain tiktoken, so its code need not run."""
    return "tokenization_kimi.TikTokenTokenizer" in str(config.get("auto_map"))


def read(path: Path, config: Json) -> Json:
    """As a `tokenizer.json` without added tokens."""
    ranks = {}
    for number, line in enumerate(read_file(path, "tokenizer").splitlines(), 1):
        try:
            if line.strip():
                token, rank = line.split()
                ranks[base64.b64decode(token, validate=True).decode("latin-1").translate(SPELLING)] = int(
                    rank
                )
        except ValueError as error:
            message = f"line {number} of `{path.name}` is not a token in base64 and its rank"
            raise Problem("tokenizer", path.name, message, "Copy or download it again") from error
    if missing := [byte for byte in range(256) if chr(byte).translate(SPELLING) not in ranks]:
        message = f"`{path.name}` has no token for the byte {missing[0]}, so it cannot spell every text"
        raise Problem("tokenizer", path.name, message, "Copy or download it again")
    # tiktoken joins the two neighbours that make the token of the lowest rank, so each such pair is a merge.
    cuts = ((token[:at], token[at:]) for token in ranks for at in range(1, len(token)))
    merges = [(left, right) for left, right in cuts if left in ranks and right in ranks]
    merges.sort(key=lambda pair: (ranks[pair[0] + pair[1]], ranks[pair[0]]))
    return {
        "version": "1.0",
        "pre_tokenizer": split_into_bytes(KIMI_PATTERN if is_kimis(config) else PATTERN),
        "decoder": byte_level(prefix_space=True),
        "model": {"type": "BPE", "ignore_merges": True, "vocab": ranks, "merges": merges},
    }


def post_processor(tokenizer: Json, config: Json, special_tokens: dict[str, str]) -> Json:
    """Puts the start and end tokens around a text, if the config asks for them."""
    ids = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    before, after = (
        [special_tokens[name]] if config.get(f"add_{name}") and name in special_tokens else []
        for name in ("bos_token", "eos_token")
    )

    def around(text: str) -> list[Json]:
        first, last = (
            [{"SpecialToken": {"id": each, "type_id": 0}} for each in end] for end in (before, after)
        )
        return [*first, {"Sequence": {"id": text, "type_id": 0}}, *last]

    return {
        "type": "TemplateProcessing",
        "single": around("A"),
        "pair": around("A") + around("B"),
        "special_tokens": {
            each: {"id": each, "ids": [ids[each]], "tokens": [each]} for each in before + after
        },
    }
