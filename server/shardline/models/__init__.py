"""The native decoder, and the bridge to every other decoder in transformers."""
