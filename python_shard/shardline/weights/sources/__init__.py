"""Where a checkpoint's files are, which tensors they hold, and how to read a slice of one."""
