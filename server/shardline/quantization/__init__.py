"""Weights as they are stored and held, plain or quantized."""
