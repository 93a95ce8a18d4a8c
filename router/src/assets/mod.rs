//! The LoRA adapters and encoded images that the shards keep loaded for requests.

mod adapter_text;
mod adapters;
mod asset;
mod cache;
pub mod images;

pub use adapter_text::{AdapterTexts, ModelText};
pub use adapters::{AdapterHandle, Adapters, LoadedAdapter, UsageGuard};
pub use asset::LoadedAsset;
pub use cache::{AssetCache, AssetTracker};
pub use images::{Image, Images};
