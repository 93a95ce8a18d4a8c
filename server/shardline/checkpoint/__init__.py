"""Reads whatever is on disk: configs, tokenizers, templates and named tensors."""
