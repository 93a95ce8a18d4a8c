"""The shard's process: its gRPC service, and the steps that it runs."""
