"""The typed graph that a model builds once, that passes rewrite, and that a back end compiles.

A family calls `Ops` (`ops.py`), and `trace.py` turns those calls into a `Graph` of nodes (`nodes.py`).
`backend.py` says what a back end must offer to run one.
"""
