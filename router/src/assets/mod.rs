//! The LoRA adapters and encoded images that the shards keep loaded for requests.

mod adapters;
mod asset;
mod cache;
pub mod images;

pub use adapters::{Adapters, Claim, User};
pub use asset::Resident;
pub use cache::{AssetTracker, Residency};
pub use images::{Image, Images};
