"""`shardline selftest`: checks and times this host's kernels, with no model, network or checkout."""
