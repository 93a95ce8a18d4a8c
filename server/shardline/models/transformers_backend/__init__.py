"""Runs any decoder without a native family on transformers' own code."""
