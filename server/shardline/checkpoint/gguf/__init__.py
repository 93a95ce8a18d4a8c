"""Reads a GGUF file as the transformers checkpoint that it was converted from."""
