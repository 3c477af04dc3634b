"""The graphs that propose draft tokens. `engine/proposers/` runs them."""
