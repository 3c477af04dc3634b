"""The ops in plain torch, on any device: the truth that the other back ends are tested against."""
