"""Shardline's shard. Every module in this package is private and may change in any release."""
