"""Tensor parallelism, applied to the plain decoder from outside it."""
