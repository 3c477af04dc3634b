"""Runs steps: each sequence's slot, the forward pass, and sampling."""
