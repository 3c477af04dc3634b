"""The tokens that `tokenizer_config.json`, `special_tokens_map.json` and `added_tokens.json` add."""

import json
from pathlib import Path
from typing import Any

from loguru import logger

from shardline.probe.tokenizer.classes import Json, TokenizerClass
from shardline.problems import Problem, read_json

# In the order in which transformers gives ids to those that the vocabulary lacks.
ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# A larger gap between ids is a mistake, and would take long to fill.
MAX_GAP = 1 << 16


def is_well_formed(tokenizer: Json) -> bool:
    """As far as this package looks into it."""
    model = tokenizer.get("model")
    added = tokenizer.get("added_tokens", [])
    vocabulary = model.get("vocab") if isinstance(model, dict) else None
    is_unigram = isinstance(vocabulary, list) and all(
        isinstance(piece, list) and piece and isinstance(piece[0], str) for piece in vocabulary
    )
    return (
        (is_unigram or isinstance(vocabulary, dict))
        and isinstance(added, list)
        and all(isinstance(each, dict) and _content(each) and type(each.get("id")) is int for each in added)
    )


def add(
    tokenizer: Json, folder: Path, config: Json, kind: TokenizerClass, fill_gaps: bool = False
) -> dict[str, str]:
    """Completes the tokenizer's `added_tokens`, and gives the special tokens that have names.

    With `fill_gaps`, placeholders keep each token at its stated id, and all are special.
    """
    table = _Table(tokenizer)
    # The two older files count only beside a config of their own age.
    is_old = "added_tokens_decoder" not in config
    older = _read_optional(folder / "special_tokens_map.json") if is_old else {}
    named, unnamed = _special_tokens(kind.default_tokens | config, older)
    special = [*named.values(), *unnamed]
    if is_old:
        stated = _from_added_tokens_file(folder, {token["content"] for token in special}, table)
    else:
        stated = _from_config(config)

    named_contents = {token["content"] for token in named.values()}
    for stated_id, token in sorted(stated.items()):
        if fill_gaps and stated_id - table.next_id < MAX_GAP:
            for placeholder in range(table.next_id, stated_id):
                table.put(_token(f"<|reserved_token_{placeholder}|>", special=True))
        if not table.has(token):
            token["special"] |= fill_gaps or token["content"] in named_contents
        if (given := table.put(token)) != stated_id:
            logger.warning(
                f"The tokenizer's config gives `{token['content']}` the id {stated_id}, but as in "
                f"transformers it gets {given}"
            )
    for token in special:
        if kind.resets_special_tokens:
            table.put(_token(token["content"], special=True))
        elif token["content"] not in table.added:
            table.put(token | {"special": token["special"] or token["content"] in named_contents})
    tokenizer["added_tokens"] = sorted(table.added.values(), key=lambda token: token["id"])
    return {name: token["content"] for name, token in named.items()}


class _Table:
    """Gives ids as the `tokenizers` library does: a known token keeps its own, and a new one has the next."""

    def __init__(self, tokenizer: Json) -> None:
        pieces = tokenizer["model"]["vocab"]
        self._ids = pieces if isinstance(pieces, dict) else {piece[0]: id for id, piece in enumerate(pieces)}
        self.added: dict[str, Json] = {each["content"]: each for each in tokenizer.get("added_tokens", [])}
        self.next_id: int = max([len(pieces), *(each["id"] + 1 for each in self.added.values())])

    def has(self, token: Json) -> bool:
        return token.items() <= self.added.get(token["content"], {}).items()

    def put(self, token: Json) -> int:
        content = token["content"]
        id: int | None = self.added[content]["id"] if content in self.added else self._ids.get(content)
        if id is None:
            id, self.next_id = self.next_id, self.next_id + 1
        self.added[content] = {"id": id, **token}
        return id


def _content(token: object) -> str:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else ""


def _token(stated: str | Json, special: bool) -> Json:
    """With all its flags. `special` is for a token that does not say."""
    flags = stated if isinstance(stated, dict) else {}
    special = flags.get("special", special)
    flags = {"special": special, "normalized": not special} | flags
    return {"content": _content(stated), **{flag: bool(flags.get(flag)) for flag in FLAGS}}


def _special_tokens(config: Json, older: Json) -> tuple[dict[str, Json], list[Json]]:
    """Those with names, and those without."""
    named: Json = dict.fromkeys(ROLES)
    unnamed: list[Any] = []
    for file in (config, older):
        named |= {name: token for name, token in file.items() if name.endswith("_token")}
        extra = file.get("extra_special_tokens")
        if isinstance(extra, dict):
            named |= extra
        listed = extra if extra and isinstance(extra, list) else file.get("additional_special_tokens")
        unnamed += listed if isinstance(listed, list) else []
    return (
        {name: _token(token, special=True) for name, token in named.items() if _content(token)},
        [_token(token, special=True) for token in unnamed if _content(token)],
    )


def _from_config(config: Json) -> dict[int, Json]:
    stated = config["added_tokens_decoder"] or {}
    if not isinstance(stated, dict) or not all(id.isdecimal() and _content(stated[id]) for id in stated):
        shown = json.dumps(stated)[:80]
        message = f"`added_tokens_decoder` in the tokenizer's config is {shown}, not tokens by their ids"
        raise Problem("tokenizer", "added_tokens_decoder", message)
    return {int(id): _token(token, special=False) for id, token in stated.items()}


def _from_added_tokens_file(folder: Path, special: set[str], table: _Table) -> dict[int, Json]:
    """Where `tokenizer.json` has a token of the same id, that one wins."""
    stated = _read_optional(folder / "added_tokens.json")
    taken = {each["id"] for each in table.added.values()}
    if not all(content and type(id) is int for content, id in stated.items()):
        raise Problem("tokenizer", "added_tokens.json", "`added_tokens.json` does not give each token an id")
    return {id: _token(content, content in special) for content, id in stated.items() if id not in taken}


def _read_optional(path: Path) -> Json:
    return read_json(path, "tokenizer") if path.exists() or path.is_symlink() else {}
