"""Turns whatever is on disk into one typed spec and one set of tensor names."""
