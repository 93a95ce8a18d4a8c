"""Images and videos: from a URL or bytes, through transformers' processor and tower, to their place in a sequence."""
