"""Images: from a URL or bytes, through transformers' processor and tower, to their place in a sequence."""
