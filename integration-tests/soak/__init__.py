"""`make soak`: mixed traffic while shards are killed and frozen, checked against an undisturbed run."""
