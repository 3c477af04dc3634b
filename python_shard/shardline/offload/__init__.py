"""Serves a model whose weights are partly in RAM beside a GPU, or on disk.

`loading.py` fills the store (`store.py`), and `paging_pass.py` rewrites the graph to borrow from it through
the pager (`pager.py`).
"""
