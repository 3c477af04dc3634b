"""The typed graph that a model builds once, that passes rewrite, and that a back end compiles."""
