"""Checkpoints: where tensors are, which slices are this rank's, and handles that read them later."""
