"""Checks a checkpoint and plans how to serve it, before any weight is read."""
