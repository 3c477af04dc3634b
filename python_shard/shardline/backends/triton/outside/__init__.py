"""Proven kernels of torch and fla, as candidates beside ours. Each is used only if it is right and faster."""
