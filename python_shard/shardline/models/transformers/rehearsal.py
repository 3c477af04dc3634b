"""Finds out how a model can be served, by running it on stand-in weights.

The reference is transformers' own forward pass over a whole sequence. A method is taken only if it gives the
same logits for two sequences that share steps and come in chunks.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardline.graph.torch_model import OwnCache
from shardline.models.transformers.forward import CHUNK_TOKENS, Forward, Method, Span
from shardline.models.transformers.proxies import Proxies, UsedDirectly
from shardline.models.transformers.skeleton import Skeletons
from shardline.models.transformers.stand_ins import MAX_PLAIN_ELEMENTS, StandIns

SEQUENCES = (torch.arange(19) * 7 % 23 + 31, torch.arange(11) * 5 % 13 + 57)
STEPS = (
    (Span(0, 0, 7), Span(1, 0, 4)),
    (Span(1, 4, 1), Span(0, 7, 1)),
    (Span(0, 8, 10), Span(1, 5, 6)),
    (Span(0, 18, 1),),
)
WINDOW = 8
# This is a share of the logits' spread. Rounding gives about 1e-6, and a misplaced token about 1e-1.
TOLERANCE = 1e-3
# The other types may do more on a long sequence than a short rehearsal shows.
PAGED_LAYER_TYPES = {"full_attention", "sliding_attention"}
# A module that a rehearsal never calls may be an expert that no token chose, so only these are left out.
OTHER_MODALITIES = re.compile("vis|audio|speech|image|video|modal|projector|connector|cross_?at|vq", re.I)
MAX_RECOMPUTED_CONTEXT = 2048
FLOAT_BYTES = 4


@dataclass(frozen=True)
class Verdict:
    method: Method
    # See `Forward` and `Proxies` for these three.
    body: str
    plain: frozenset[str]
    idle: frozenset[str]
    own_cache: OwnCache | None


def rehearse(skeletons: Skeletons) -> Verdict:
    plain: set[str] = set()
    while True:
        try:
            return _rehearse(skeletons, frozenset(plain))
        except UsedDirectly as used:
            if used.pattern in plain:
                raise
            plain.add(used.pattern)


def _rehearse(skeletons: Skeletons, plain: frozenset[str]) -> Verdict:
    model = skeletons.make("eager", WINDOW)
    called: dict[str, None] = {}
    for name, module in model.named_modules():
        module.register_forward_pre_hook(lambda *_, name=name: called.setdefault(name))
    proxies = Proxies(model, plain)
    stand_ins, whole = StandIns(proxies), Forward(proxies, "", Method.RECOMPUTED)
    plain_tensors = {
        name: (place[key], place[key]._version)
        for name, place, key, computed in proxies.others()
        if not computed
    }
    try:
        expected = [_logits_of_whole(model, whole, stand_ins, ids) for ids in SEQUENCES]
    finally:
        _refuse_large_tensors(proxies, called)
    if changed := [name for name, (tensor, version) in plain_tensors.items() if tensor._version != version]:
        raise NotImplementedError(f"it changes `{changed[0]}` as it runs")
    if not all(each.isfinite().all() for each in expected):
        raise NotImplementedError("its logits are not finite on made-up weights, so it cannot be checked")
    if not _agree(_logits_of_whole(model, whole, stand_ins, SEQUENCES[0][:9]), expected[0][:9]):
        raise NotImplementedError("what it computes for a token depends on later tokens, as in an encoder")
    body, idle = _body(model, called), _idle(model, called)
    for method in Method:
        try:
            if _is_right(skeletons, method, body, plain, expected):
                own_cache = None if method is Method.PAGED else _measure(skeletons, method, body, plain)
                return Verdict(method, body, plain, idle, own_cache)
        except Exception as error:
            # A model may fail in any way at what it was not written for. The last method asks the least.
            is_news = isinstance(error, UsedDirectly) and method is not Method.PAGED
            if is_news or method is Method.RECOMPUTED:
                raise
    raise NotImplementedError("its logits depend on more than its last hidden states")


@torch.no_grad()
def _logits_of_whole(model: Any, forward: Forward, stand_ins: StandIns, ids: Tensor) -> Tensor:
    stand_ins.ids = ids
    forward.offer_rows(ids, stand_ins.embed)
    logits: Tensor = model(input_ids=ids[None], use_cache=False).logits[0]
    return logits


def _refuse_large_tensors(proxies: Proxies, called: dict[str, None]) -> None:
    idle = tuple(f"{name}." for name in _idle(proxies.model, called))
    for name, place, key, _ in proxies.others():
        if place[key].is_meta and not name.startswith(idle):
            raise NotImplementedError(
                f"`{name}` has more than {MAX_PLAIN_ELEMENTS} elements, and the model uses it as neither "
                "a linear layer, a token embedding nor transformers' stacked experts"
            )


def _agree(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and bool(
        (found - expected).abs().max() <= TOLERANCE * expected.std(dim=-1).mean()
    )


def _body(model: Any, called: dict[str, None]) -> str:
    """Gives the outermost module below the model that is called and holds the token embedding."""
    embedding = model.get_input_embeddings()
    return next(name for name in called if name and embedding in model.get_submodule(name).modules())


def _idle(model: Any, called: dict[str, None]) -> frozenset[str]:
    running = {".".join(name.split(".")[:depth]) for name in called for depth in range(name.count(".") + 2)}
    return frozenset(
        name
        for name, module in model.named_modules()
        if name not in running
        and name.rpartition(".")[0] in running
        and (OTHER_MODALITIES.search(name.rpartition(".")[2]) or "CrossAttention" in type(module).__name__)
    )


def _is_right(
    skeletons: Skeletons, method: Method, body: str, plain: frozenset[str], expected: list[Tensor]
) -> bool:
    layer_types = set(getattr(skeletons.text_config, "layer_types", None) or ())
    if method is Method.PAGED and layer_types - PAGED_LAYER_TYPES:
        return False
    proxies = Proxies(skeletons.make(method.attention, WINDOW), plain)
    stand_ins, forward = StandIns(proxies), Forward(proxies, body, method)
    for spans in STEPS:
        rows = [(slot, slice(start, start + count)) for slot, start, count in spans]
        stand_ins.spans = spans
        stand_ins.ids = torch.cat([SEQUENCES[slot][some] for slot, some in rows])
        lengths = torch.cat([torch.full((count,), len(SEQUENCES[slot])) for slot, _, count in spans])
        logits = forward.logits(forward.hidden(stand_ins.ids, spans, lengths))
        if not _agree(logits, torch.cat([expected[slot][some] for slot, some in rows])):
            return False
    return True


def _measure(skeletons: Skeletons, method: Method, body: str, plain: frozenset[str]) -> OwnCache:
    """Weighs the cache at two lengths. Beyond a sliding window, it grows less than this says."""
    proxies = Proxies(skeletons.make(method.attention), plain)
    stand_ins = StandIns(proxies)
    forward = Forward(proxies, body, Method.CHUNKS if method is Method.TOKENS else method)
    sizes, short, long = [], 2, 18
    for count in (short, long):
        stand_ins.ids = SEQUENCES[0][:count]
        hidden = forward.hidden(stand_ins.ids, [Span(0, 0, count)], torch.full((count,), count))
        sizes.append(FLOAT_BYTES * sum(each.numel() for each in _tensors_in(forward.sequences[0], set())))
    # Eager attention holds three copies of its scores, and every query head's keys and values twice.
    config = skeletons.text_config
    heads = config.to_dict().get(config.attribute_map.get("num_attention_heads", "num_attention_heads")) or 0
    if method is Method.RECOMPUTED:
        widest = max(each.inputs for each in proxies.projections.values())
        scratch = 3 * heads * MAX_RECOMPUTED_CONTEXT + 8 * widest
    else:
        scratch = 3 * heads * CHUNK_TOKENS + 4 * hidden.shape[1] * bool(heads)
    token_bytes = max(1, (sizes[1] - sizes[0]) // (long - short))
    return OwnCache(token_bytes, max(1, sizes[0]), FLOAT_BYTES * scratch)


def _tensors_in(thing: object, seen: set[int]) -> Iterator[Tensor]:
    if id(thing) in seen or isinstance(thing, type):
        return
    seen.add(id(thing))
    if isinstance(thing, Tensor):
        yield thing
    elif isinstance(thing, dict | list | tuple):
        for each in thing.values() if isinstance(thing, dict) else thing:
            yield from _tensors_in(each, seen)
    elif hasattr(thing, "__dict__"):
        yield from _tensors_in(vars(thing), seen)
