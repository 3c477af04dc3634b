"""Finds and checks the proposer of speculative decoding."""

import json
from collections.abc import Iterator
from pathlib import Path

from shardline.models.assembly import Drafting
from shardline.models.decoder import Decoder
from shardline.models.drafts.draft import Proposer
from shardline.models.drafts.heads import ASSISTANTS
from shardline.models.loader import ModelLoader, ServedModel
from shardline.probe.places import open_place
from shardline.probe.text import read_text_files
from shardline.problems import Problem, Problems
from shardline.proto import control_pb2 as control
from shardline.weights.sources.files import Folder, weight_files
from shardline.weights.sources.headers import open_source

# These bound `--speculate auto`. A model's own copy is wrong so seldom, and offloaded steps cost so much more
# than its tokens, that long runs pay.
AUTO_TOKENS, AUTO_TOKENS_OF_SELF = 8, 24
# A base model and its fine-tune often differ in a few special tokens.
MAX_DIFFERING = 0.01


def open_draft(
    settings: control.Settings, findings: control.Findings, problems: Problems
) -> ModelLoader | None:
    """Opens every file of `--draft-model` that a shard will, if it is on this host."""
    if not settings.HasField("draft"):
        return None
    own, loader = Problems(), None
    with own.collecting():
        files = open_place(settings.draft)
        if (chosen := weight_files(files)).is_gguf:
            files.gguf_files = tuple(chosen.names)
        source = open_source(files, own, files.folder)
        options = control.ModelOptions(pooling="none", language_model_only=True)
        loader = ModelLoader.read(source, files.folder, files.folder, options, own)
        draft = findings.deployment.speculation.draft
        draft.config_folder, draft.is_gguf = str(files.folder), chosen.is_gguf
        draft.weights_path = str(files.folder / chosen.names[0] if chosen.is_gguf else files.folder)
        draft.model_options.CopyFrom(options)
        if not isinstance(files, Folder) and not all(path.exists() for path in source.paths):
            findings.draft_download.CopyFrom(settings.draft)
            findings.draft_download.listing.CopyFrom(files.listing)
            findings.draft_download.listing.gguf_files.extend(files.gguf_files)
    for problem in own:
        problems.add(of_draft(problem))
    return None if own else loader


def of_draft(problem: Problem) -> Problem:
    return Problem(problem.kind, "--draft-model", f"in `--draft-model`: {problem.message}", problem.hint)


def check_tokens(draft: ModelLoader, text: control.TextFiles) -> None:
    """The two must mean the same by an id. Their tables may be padded to different sizes."""
    if draft.config.get("model_type") in ASSISTANTS or not text.tokenizer_json:
        return
    if draft.source.gguf:
        theirs = dict(enumerate(draft.source.gguf.metadata.array("tokenizer.ggml.tokens", (str,))))
    else:
        problems, family = Problems(), str(draft.text_config.get("model_type"))
        own = read_text_files(control.Settings(), family, Path(draft.folder), problems)
        if not own.tokenizer_json:
            problems.raise_first()
        theirs = _spellings(own.tokenizer_json)
    ours = _spellings(text.tokenizer_json)
    differing = [token for token, spelling in sorted(ours.items()) if theirs.get(token) != spelling]
    if len(differing) > MAX_DIFFERING * len(ours):
        message = (
            f"its tokenizer differs from the model's in {len(differing)} tokens, from id {differing[0]} on"
        )
        raise Problem("tokenizer", "--draft-model", message, "Use a smaller model of the same family")


def _spellings(tokenizer_json: str) -> dict[int, str]:
    vocabulary = json.loads(tokenizer_json).get("model", {}).get("vocab", {})
    if isinstance(vocabulary, list):
        return {token: piece for token, (piece, _score) in enumerate(vocabulary)}
    return {token: spelling for spelling, token in vocabulary.items()}


def drafting_of(settings: control.Settings, proposer: Proposer, draft: ModelLoader | None = None) -> Drafting:
    auto = AUTO_TOKENS_OF_SELF if proposer == Proposer.SELF else AUTO_TOKENS
    return Drafting(proposer, settings.draft_tokens or auto, draft)


def asked_for(
    settings: control.Settings, model: ServedModel, draft: ModelLoader | None
) -> Iterator[Drafting]:
    """Gives the proposers that the flags allow, the best first."""
    if settings.drafts_itself:
        yield drafting_of(settings, Proposer.SELF)
    elif draft:
        is_assistant = draft.config.get("model_type") in ASSISTANTS
        yield drafting_of(settings, Proposer.ASSISTANT if is_assistant else Proposer.DRAFT_MODEL, draft)
    elif settings.draft_tokens or settings.speculates_auto:
        if isinstance(model, Decoder) and model.read_mtp:
            yield drafting_of(settings, Proposer.MTP)
        yield drafting_of(settings, Proposer.NGRAMS)
