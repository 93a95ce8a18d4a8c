"""vLLM's offline interface, as a client of a launcher of its own. Import the names from `shardline` itself."""
