"""The memory plan: weights, KV cache, workspace and requests, against what the host and the GPUs have."""
