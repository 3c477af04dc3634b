"""The memory that images take beside the tower's weights."""

import torch

from shardline.arithmetic import ceil_div
from shardline.backends.workspace import FLOAT_BYTES
from shardline.engine.image_encoder import KEPT_IMAGES
from shardline.graph.backend import BackendSpec
from shardline.models.assembly import Vision
from shardline.models.vision.pictures import BYTES_PER_PIXEL

# This is Pillow's code.
LIBRARY_BYTES = 12 << 20


def device_bytes(vision: Vision, backend: BackendSpec, dtype: torch.dtype) -> int:
    """The tower's workspace and its KV cache."""
    capacity = vision.tower.capacity
    cache = ceil_div(capacity.tokens, backend.block_size) * backend.block_bytes(vision.graph.caches, dtype)
    return backend.workspace_bytes(vision.graph, capacity, offloaded=False) + cache


def host_bytes(vision: Vision) -> int:
    """One image as it is decoded and cut, the latest images' features, and the position embeddings."""
    tower = vision.tower
    resized = BYTES_PER_PIXEL * tower.max_tokens * (tower.patch * tower.merge) ** 2
    # A tile's rows are made of as many values again.
    floats = tower.capacity.tokens * (tower.patch_values + 2 * tower.position_width)
    floats += (KEPT_IMAGES + 1) * tower.max_tokens * vision.graph.vocabulary
    floats += sum(table.vector.size for table in tower.host_tables)
    return LIBRARY_BYTES + BYTES_PER_PIXEL * vision.max_pixels + resized + FLOAT_BYTES * floats
