"""Building blocks that model families share. They compute only through `Ops`."""
