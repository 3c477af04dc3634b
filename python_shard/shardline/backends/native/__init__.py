"""The back end of `kernels/`: a step is recorded once, and replayed in one call."""
