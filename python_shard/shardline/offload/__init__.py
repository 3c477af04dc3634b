"""Serves a model whose weights are partly in RAM beside a GPU, or on disk."""
