"""The kinds of layer that a native decoder is made of, one file a kind."""
