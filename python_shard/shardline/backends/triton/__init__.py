"""The GPU back end: Triton kernels, compiled for NVIDIA cards and interpreted on a CPU.

Triton reads `TRITON_INTERPRET` as it is imported, so only `spec.py`, `card.py` and `host.py` may be imported
before the device is known.
"""
