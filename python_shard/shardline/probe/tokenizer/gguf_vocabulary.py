"""The vocabulary in a GGUF file's metadata, as the `tokenizer.json` that it was converted from."""

from collections import Counter
from functools import cached_property

from gguf import TokenType
from loguru import logger

from shardline.probe.tokenizer import classes
from shardline.probe.tokenizer.classes import NFC, SPACE, Json
from shardline.probe.tokenizer.pre_tokenizers import BY_ARCHITECTURE, PRE_TOKENIZERS, PreTokenizer
from shardline.probe.tokenizer.tiktoken_file import post_processor
from shardline.problems import Problem
from shardline.weights.sources.gguf.metadata import HINT as DAMAGED_HINT
from shardline.weights.sources.gguf.metadata import Metadata

PREFIX = "tokenizer.ggml."
HINT = "Point `--tokenizer` at the base model's folder or hub id"
# The names that templates use, and those of the keys.
ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}
SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
ADDED = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
# The converter keeps one end token of the several in a generation config. These are the families' others.
END_TOKENS = (
    *("<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|return|>", "<|call|>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>"),
)
# Gemma 4's converter marks these special tokens as plain, so that llama.cpp's own parser sees them.
GEMMA4_MARKERS = (
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
    '<|"|>',
)
# Phi-3's added tokens swallow the white space after them, except these.
PHI3_SIGN, PHI3_UNSTRIPPED = "<|placeholder1|>", ("<unk>", "<s>", "<|endoftext|>")
# A longer token is a run of one character, or damage.
MAX_MERGED_LENGTH = 256


class GgufVocabulary:
    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._model = metadata.text(f"{PREFIX}model", "none")

    def tokenizer(self) -> tuple[Json, dict[str, str]]:
        """Gives the `tokenizer.json`, and the special tokens that have names."""
        metadata = self._metadata
        if self._model == "llama":
            steps, adds_start = self._sentencepiece(), True
        elif self._model == "gemma4" or (self._model == "gpt2" and metadata.get(f"{PREFIX}pre") == "gemma4"):
            steps, adds_start = self._pieces(self._stored_merges(), "never"), True
        elif self._model == "gpt2":
            pre = self._pre_tokenizer()
            steps, adds_start = self._byte_level(pre), pre.adds_start
        else:
            raise metadata.refusal(f"{PREFIX}model", "`gpt2`, `llama` or `gemma4`", HINT)
        for key in ("normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces"):
            if metadata.flag(PREFIX + key, False):
                raise metadata.refusal(PREFIX + key, "false", HINT)
        ids = {f"{role}_token": self._id(key) for role, key in ROLES.items()}
        named = {name: self._tokens[id] for name, id in ids.items() if id is not None}
        tokenizer = {"version": "1.0", **steps, "added_tokens": self._added_tokens(named)}
        around = {
            # Early files of Gemma 4 wrongly say that it has no start token.
            "add_bos_token": metadata.flag(f"{PREFIX}add_bos_token", adds_start) or self._model == "gemma4",
            "add_eos_token": metadata.flag(f"{PREFIX}add_eos_token", False),
        }
        return tokenizer | {"post_processor": post_processor(tokenizer, around, named)}, named

    def end_ids(self) -> list[int]:
        if not self._metadata.has(f"{PREFIX}tokens"):
            return []
        stated = [self._id(role) for role in ("eos", "eot", "eom")]
        spelled = [self._ids.get(token) for token in END_TOKENS]
        # `<|end|>` ends Phi-3's turn, but only a part of gpt-oss's.
        if "<|return|>" not in self._ids:
            spelled.append(self._ids.get("<|end|>"))
        added = [id for id in spelled if id is not None and self._types[id] in ADDED]
        return list(dict.fromkeys(id for id in (*stated, *added) if id is not None))

    @cached_property
    def _tokens(self) -> list[str]:
        return self._metadata.array(f"{PREFIX}tokens", (str,))

    @cached_property
    def _types(self) -> list[int]:
        if not self._metadata.has(f"{PREFIX}token_type"):
            return [TokenType.NORMAL] * len(self._tokens)
        return self._metadata.array(f"{PREFIX}token_type", (int,), len(self._tokens))

    @cached_property
    def _ids(self) -> dict[str, int]:
        """The converter pads the vocabulary to the embedding's rows. Those ids have no text."""
        count = len(self._tokens)
        while (
            count
            and self._types[count - 1] == TokenType.UNUSED
            and self._tokens[count - 1].startswith("[PAD")
        ):
            count -= 1
        ids = {token: id for id, token in enumerate(self._tokens[:count])}
        if len(ids) < count or "" in ids:
            [(repeated, _)] = Counter(self._tokens[:count]).most_common(1)
            what = "an empty token" if "" in ids else f"the token {repeated[:40]!r} twice"
            message = f"`{PREFIX}tokens` in `{self._metadata.path.name}` has {what}"
            raise Problem("tokenizer", f"{PREFIX}tokens", message, f"{DAMAGED_HINT}. Or: {HINT}")
        return ids

    def _id(self, role: str) -> int | None:
        key = f"{PREFIX}{role}_token_id"
        usual = SENTENCEPIECE_IDS.get(role) if self._model == "llama" else None
        # Old converters wrote -1 for "none", in an unsigned number.
        if self._metadata.get(key, usual) in (None, -1, 2**32 - 1):
            return None
        id = self._metadata.count(key, usual, len(self._tokens) - 1, minimum=0)
        return id if id < len(self._ids) else None

    def _added_tokens(self, named: dict[str, str]) -> list[Json]:
        special = {*named.values(), *(GEMMA4_MARKERS if self._model == "gemma4" else ())}
        strips = self._model == "llama" and PHI3_SIGN in self._ids
        return [
            {
                "id": id,
                "content": token,
                **dict.fromkeys(["single_word", "lstrip", "normalized"], False),
                "rstrip": strips and token not in PHI3_UNSTRIPPED,
                "special": self._types[id] != TokenType.USER_DEFINED or token in special,
            }
            for token, id in self._ids.items()
            if self._types[id] in ADDED or token in special
        ]

    def _pre_tokenizer(self) -> PreTokenizer:
        metadata, key = self._metadata, f"{PREFIX}pre"
        name = metadata.get(key, BY_ARCHITECTURE.get(metadata.architecture))
        if not isinstance(name, str) or name not in PRE_TOKENIZERS:
            raise metadata.refusal(
                key, "the name of a known pre-tokenizer, since a guess gives wrong tokens", HINT
            )
        if name == "default":
            logger.warning(
                f"`{metadata.path.name}` does not know its own pre-tokenizer, so tokens may differ. {HINT}"
            )
        return PRE_TOKENIZERS[name]

    def _byte_level(self, pre: PreTokenizer) -> Json:
        model = {"type": "BPE", "ignore_merges": pre.ignore_merges, "vocab": self._ids}
        return {
            "normalizer": NFC if self._metadata.flag(f"{PREFIX}normalizer.nfc", pre.nfc) else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre.steps},
            "decoder": classes.byte_level(prefix_space=True),
            "model": model | {"merges": self._stored_merges()},
        }

    def _stored_merges(self) -> list[tuple[str, str]]:
        """The converter writes no key for a vocabulary of single bytes."""
        key, ids, merges = f"{PREFIX}merges", self._ids, []
        if not self._metadata.has(key) and sum(kind == TokenType.NORMAL for kind in self._types) <= 256:
            return []
        for merge in self._metadata.array(key, (str,)):
            at = merge.find(" ", 1)
            left, right = merge[:at], merge[at + 1 :]
            if at < 0 or left not in ids or right not in ids or left + right not in ids:
                name = self._metadata.path.name
                message = f"`{key}` in `{name}` has {merge[:40]!r}, which joins no two tokens into one"
                raise Problem("tokenizer", key, message, DAMAGED_HINT)
            merges.append((left, right))
        return merges

    def _sentencepiece(self) -> Json:
        """SentencePiece joins the neighbours that make the best-scoring token, so each pair is a merge."""
        metadata, ids = self._metadata, self._ids
        scores = metadata.array(f"{PREFIX}scores", (float, int), len(self._tokens))
        plain = [token for token, id in ids.items() if self._types[id] == TokenType.NORMAL]
        merges = [
            (token[:at], token[at:])
            for token in sorted(plain, key=lambda token: -scores[ids[token]])
            # Of two ways to make a token, the one with the longer left part starts further to the left.
            for at in range(min(len(token), MAX_MERGED_LENGTH) - 1, 0, -1)
            if token[:at] in ids and token[at:] in ids
        ]
        key = f"{PREFIX}metaspace.prepend_scheme"
        scheme = metadata.text(key, "") if metadata.flag(f"{PREFIX}add_space_prefix", True) else "never"
        if scheme not in ("", "first", "always", "never"):
            raise metadata.refusal(key, "first, always or never")
        return self._pieces(merges, scheme)

    def _pieces(self, merges: list[tuple[str, str]], scheme: str) -> Json:
        """`scheme` is Metaspace's. Without one, each run of plain text gets a space before it."""
        unknown = self._id("unknown")
        model = {"type": "BPE", "byte_fallback": True, "fuse_unk": True, "vocab": self._ids, "merges": merges}
        steps: Json = {"normalizer": None, "pre_tokenizer": None}
        if scheme == "never":
            steps["normalizer"] = classes.replace(" ", SPACE)
        elif scheme:
            steps["pre_tokenizer"] = classes.metaspace(scheme)
        else:
            prepend = {"type": "Prepend", "prepend": SPACE}
            steps["normalizer"] = {"type": "Sequence", "normalizers": [prepend, classes.replace(" ", SPACE)]}
        return steps | {
            "decoder": classes.piece_decoder(strips_prefix=scheme != "never"),
            "model": model | {"unk_token": None if unknown is None else self._tokens[unknown]},
        }
