"""Generated from `proto/shard.proto` by `scripts/generate-proto`."""
