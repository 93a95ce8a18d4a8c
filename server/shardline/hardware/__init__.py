"""The GPUs, cores and memory that a shard may use."""
