"""Multi-head latent attention (MLA) with an expanded prefill.

The absorbed form, which decoding needs, takes about 3.4 times the operations for each pair of a query and a
key. So a prompt chunk attends to its own tokens with keys and values that are expanded for each head. Keys
that earlier steps cached stay absorbed, which needs no memory that grows with the context.
"""

from dataclasses import replace

import torch
from torch import Tensor

from shardline.backends.triton.attention import Attention, Operands
from shardline.backends.triton.fusion import LatentAttend
from shardline.backends.triton.kernels.attention_plan import EARLIER_KEYS, OWN_KEYS
from shardline.backends.triton.matmuls import Matmuls
from shardline.backends.triton.queue import Queue
from shardline.backends.triton.store import Store
from shardline.graph.cache import LayerCache

# Expanding a key costs as much as it saves some 170 queries.
MIN_EXPANDED_TOKENS = 256


def attend_expanded(
    queue: Queue,
    attention: Attention,
    matmuls: Matmuls,
    store: Store,
    node: LatentAttend,
    q: Tensor,
    k: Tensor,
    latent: Tensor,
) -> Tensor:
    """Gives `[tokens, heads * value_dim]`.

    `q` is `[tokens, heads * (nope_dim + rotary_dim)]`, `k` is `[tokens, rotary_dim]`, and `latent` is
    `[tokens, rank]`.
    """
    heads = node.keys.heads
    (keys,), (values,) = store.submatrices[node.keys], store.submatrices[node.values]
    absorbed_q = attention.write(matmuls.by_head(q, keys, heads), k, latent, node.cache, None)
    masses = queue.empty(len(q), heads, dtype=torch.float32)
    absorbed = attention.operands(absorbed_q, node.cache, node.heads, node.scoring, None)._replace(
        masses=masses
    )
    min_count = attention.max_short_count(absorbed) + 1
    attention.attend_long(absorbed, min_count, EARLIER_KEYS.value)
    attention.attend_short(absorbed)
    out = matmuls.by_head(absorbed.out, values, heads)

    cache = LayerCache(heads, q.shape[1] // heads, out.shape[1] // heads)
    expanded = queue.empty(len(q), heads, cache.width, dtype=q.dtype)
    nope, rotary, value = expanded.transpose(0, 1).split([node.keys.inputs, k.shape[1], cache.value_dim], 2)
    latents = latent.expand(heads, -1, -1)
    queue.call(torch.bmm, latents, keys.weights.unflatten(0, (heads, -1)), out=nope)
    queue.call(torch.bmm, latents, values.weights.unflatten(0, (heads, -1)).mT, out=value)
    queue.call(rotary.copy_, k)
    one_each = replace(node.heads, key_values=node.heads.queries, group=1)
    own = Operands(out, q, expanded, cache, one_each, node.scoring, masses=masses)
    attention.attend_long(own, min_count, OWN_KEYS.value)
    return out
