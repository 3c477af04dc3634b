"""The back ends, which compile a graph and run it. Code outside this package reaches them by `registry.py`.

Each has a `spec.py` (block size, workspace formula, what it needs of a host), a `backend.py`, its fusion
pass, its sampler and its self-test.
"""
