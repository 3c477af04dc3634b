"""The code that runs on the card. Arguments in capitals are fixed when a kernel is compiled.

Counts that change from step to step are named in `do_not_specialize`, so that no request meets the compiler.
"""
