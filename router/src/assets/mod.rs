//! The LoRA adapters and encoded images that the shards keep loaded for requests.

mod adapters;
mod asset;
mod cache;
pub mod images;

pub use adapters::{AdapterHandle, Adapters, UsageGuard};
pub use asset::LoadedAsset;
pub use cache::{AssetCache, AssetTracker};
pub use images::{Image, Images};
