"""The ops as Triton kernels: compiled for NVIDIA GPUs, and interpreted on a CPU.

Triton reads `TRITON_INTERPRET` as it is imported, so these modules wait until the device is known.
"""
