"""Quantized checkpoints, one file a format, and the rounding of plain ones as they load."""
