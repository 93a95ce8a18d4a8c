//! The adapters that requests can name.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard};

use tokio::sync::{OwnedRwLockReadGuard, RwLock, Semaphore};

use super::asset::{AssetSource, LoadedAsset};
use super::cache::AssetCache;
use crate::shards::Client;
use crate::types::proto::{AdapterInfo, AdapterSource, LoadAdapterRequest};
use crate::types::{Digest, Error, ValidationError, lock};

/// An error names no more than this.
const MAX_LISTED: usize = 50;
/// Metrics count so many adapters by name, and the others together.
const MAX_LABELLED: usize = 100;

struct Adapter {
    /// New at each registration: the files under a name may have changed.
    key: Digest,
    source: AdapterSource,
    info: AdapterInfo,
    /// Each request reads; unloading writes.
    usage: Arc<RwLock<()>>,
}

/// An unload waits until this is dropped.
pub type UsageGuard = OwnedRwLockReadGuard<()>;

/// A request's reference to an adapter, which may not be loaded yet.
pub struct AdapterHandle {
    adapter: Arc<Adapter>,
    guard: UsageGuard,
}

/// A loaded adapter, in use.
pub struct LoadedAdapter {
    pub asset: Arc<LoadedAsset>,
    pub digest: Digest,
    pub changes_images: bool,
    pub guard: UsageGuard,
}

pub struct Adapters {
    cache: Arc<AssetCache>,
    by_name: Mutex<BTreeMap<String, Arc<Adapter>>>,
    /// Names that have been registered, unloaded ones too: a request for one must not get the base model.
    /// Each has its number in the order of registration.
    ever_registered: Mutex<HashMap<String, usize>>,
    checks: Arc<Semaphore>,
}

impl Adapters {
    pub fn new(cache: Arc<AssetCache>) -> Self {
        Self { cache, by_name: Mutex::default(), ever_registered: Mutex::default(), checks: Semaphore::new(2).into() }
    }

    pub fn names(&self) -> Vec<String> {
        self.by_name().keys().cloned().collect()
    }

    /// The names that open requests have asked for.
    pub fn in_use(&self) -> Vec<String> {
        let by_name = self.by_name();
        let used = by_name.iter().filter(|(_, adapter)| Arc::strong_count(&adapter.usage) > 1);
        used.map(|(name, _)| name.clone()).collect()
    }

    pub fn was_registered(&self, name: &str) -> bool {
        lock(&self.ever_registered).contains_key(name)
    }

    pub fn label(&self, name: Option<&str>) -> String {
        let is_labelled =
            |name: &str| lock(&self.ever_registered).get(name).is_some_and(|&number| number < MAX_LABELLED);
        name.map_or("", |name| if is_labelled(name) { name } else { "(other)" }).chars().take(200).collect()
    }

    /// For one that the shard has checked.
    pub fn register(&self, name: &str, source: AdapterSource, info: AdapterInfo) -> Result<(), ValidationError> {
        let mut by_name = self.by_name();
        if name.is_empty() || by_name.contains_key(name) {
            return Err(ValidationError::parameter("lora_name", "a name that is not in use", format!("{name:?}")));
        }
        let mut ever_registered = lock(&self.ever_registered);
        let number = ever_registered.len();
        ever_registered.entry(name.into()).or_insert(number);
        by_name.insert(name.into(), Arc::new(Adapter { key: rand::random(), source, info, usage: Arc::default() }));
        Ok(())
    }

    /// Checks, registers and loads one. If any of that fails, nothing is left of it.
    pub async fn add(&self, name: &str, source: AdapterSource) -> Result<(), Error> {
        let check = |mut client: Client, source| async move { client.check_adapter(source).await };
        let info = self.cache.connection.call_first(&self.checks, source.clone(), check).await?;
        ValidationError::if_problem(info.problem.clone())?;
        self.register(name, source, info)?;
        let loaded = self.load(self.acquire(name)?).await.map(drop);
        if loaded.is_err() {
            self.remove(name).await?;
        }
        loaded
    }

    /// New requests are refused at once. It returns when the open ones have ended.
    pub async fn remove(&self, name: &str) -> Result<(), ValidationError> {
        let removed = self.by_name().remove(name);
        let adapter = removed.ok_or_else(|| self.unknown(name))?;
        let _exclusive = adapter.usage.write().await;
        self.cache.evict(&adapter.key);
        Ok(())
    }

    pub fn acquire(&self, name: &str) -> Result<AdapterHandle, ValidationError> {
        let adapter = self.by_name().get(name).cloned();
        let guard = adapter.as_ref().and_then(|adapter| adapter.usage.clone().try_read_owned().ok());
        adapter.zip(guard).map(|(adapter, guard)| AdapterHandle { adapter, guard }).ok_or_else(|| self.unknown(name))
    }

    pub async fn load(&self, AdapterHandle { adapter, guard }: AdapterHandle) -> Result<LoadedAdapter, Error> {
        let pin = self.cache.pin(&[(adapter.key, adapter.info.bytes)]).await.remove(0);
        let request = LoadAdapterRequest {
            id: pin.id,
            source: Some(adapter.source.clone()),
            checked: Some(adapter.info.clone()),
        };
        let asset = LoadedAsset::new(pin, AssetSource::Adapter(request));
        Ok(LoadedAdapter { digest: asset.load().await?, asset, changes_images: adapter.info.changes_images, guard })
    }

    fn unknown(&self, name: &str) -> ValidationError {
        let by_name = self.by_name();
        let mut known = format!("{:?}", by_name.keys().take(MAX_LISTED).collect::<Vec<_>>());
        if by_name.len() > MAX_LISTED {
            known += " and the others in /v1/models";
        }
        ValidationError::Adapter { given: name.chars().take(200).collect(), known }
    }

    fn by_name(&self) -> MutexGuard<'_, BTreeMap<String, Arc<Adapter>>> {
        lock(&self.by_name)
    }
}
