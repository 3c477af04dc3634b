"""The prefix cache on disk (`--kv-cache-dir`). The launcher decides what is saved and loaded."""
