"""The checks that a start makes on its own card and weights. `selection.py` acts on what they find.

Each gives a fault in words, or an empty string.
"""
