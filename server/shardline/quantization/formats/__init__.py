"""Quantized checkpoints, one file a format."""
