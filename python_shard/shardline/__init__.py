"""Shardline's Python side: the shards, and everything that knows about models and weights."""
