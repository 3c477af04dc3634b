"""One file for each model family. A family says only what it computes."""
