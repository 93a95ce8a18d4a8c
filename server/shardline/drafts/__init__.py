"""Draft models for speculative decoding. They change how fast an answer comes, and never the answer."""
