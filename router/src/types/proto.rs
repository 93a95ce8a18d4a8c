//! The messages of `proto/shard.proto`.

#![allow(clippy::all)]

tonic::include_proto!("shardline");
