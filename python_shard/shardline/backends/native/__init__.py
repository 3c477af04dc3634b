"""The CPU back end, on the kernels in `kernels/`. A graph becomes a program, which one call replays."""
