"""Checkpoints: where tensors are, which part is this rank's, and handles that read it later."""
