"""Deciding from headers alone whether a model will start, and how."""
