"""One set of ops, and the back ends that run it."""
