"""The back ends, which compile a graph and run it."""
