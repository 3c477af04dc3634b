"""LoRA adapters, as PEFT saves them.

`files.py` reads one, and `targets.py` lists what in a graph it could change. `parts.py` cuts it to fit a
rank, `sites.py` is the pass that makes room for it in the graph, and `slots.py` keeps the ones in use on the
device.
"""
