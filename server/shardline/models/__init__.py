"""The native decoder and its families, and the transformers back end for every other decoder."""
