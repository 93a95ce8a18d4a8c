"""`shardline bench`: a sweep over concurrency against any OpenAI-compatible server."""
