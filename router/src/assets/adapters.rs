//! The adapters that requests can name.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use tokio::sync::{OwnedRwLockReadGuard, RwLock, Semaphore};

use super::adapter_text::{AdapterTexts, ModelText};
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
    info: AdapterInfo,
    /// `None` if it is the model's.
    text: Option<Arc<ModelText>>,
    /// Of its files at the first load. After an eviction or a restart, only the same are loaded.
    digest: Arc<OnceLock<Vec<u8>>>,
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

impl AdapterHandle {
    fn new(adapter: &Arc<Adapter>) -> Option<Self> {
        Some(Self { adapter: adapter.clone(), guard: adapter.usage.clone().try_read_owned().ok()? })
    }

    /// `None` if it is the model's.
    pub fn text(&self) -> Option<&ModelText> {
        self.adapter.text.as_deref()
    }
}

/// A loaded adapter, in use.
pub struct LoadedAdapter {
    pub asset: Arc<LoadedAsset>,
    pub digest: Digest,
    pub changes_images: bool,
    pub guard: UsageGuard,
}

/// `None` is the adapter that `--model-id` names, if it names one.
type ByName = BTreeMap<Option<String>, Arc<Adapter>>;

pub struct Adapters {
    cache: Arc<AssetCache>,
    texts: AdapterTexts,
    by_name: Mutex<ByName>,
    /// Names that have been registered, unloaded ones too: a request for one must not get the base model.
    /// Each has its number in the order of registration.
    ever_registered: Mutex<HashMap<String, usize>>,
    checks: Arc<Semaphore>,
}

impl Adapters {
    pub fn new(cache: Arc<AssetCache>, texts: AdapterTexts) -> Self {
        Self {
            cache,
            texts,
            by_name: Mutex::default(),
            ever_registered: Mutex::default(),
            checks: Semaphore::new(2).into(),
        }
    }

    pub fn names(&self) -> Vec<String> {
        self.by_name().keys().flatten().cloned().collect()
    }

    /// Whether `--model-id` is an adapter.
    pub fn has_default(&self) -> bool {
        self.by_name().contains_key(&None)
    }

    /// The names that open requests have asked for.
    pub fn in_use(&self) -> Vec<String> {
        let by_name = self.by_name();
        let used = by_name.iter().filter(|(_, adapter)| Arc::strong_count(&adapter.usage) > 1);
        used.filter_map(|(name, _)| name.clone()).collect()
    }

    pub fn was_registered(&self, name: &str) -> bool {
        lock(&self.ever_registered).contains_key(name)
    }

    pub fn label(&self, name: Option<&str>) -> String {
        let is_labelled =
            |name: &str| lock(&self.ever_registered).get(name).is_some_and(|&number| number < MAX_LABELLED);
        name.map_or("", |name| if is_labelled(name) { name } else { "(other)" }).chars().take(200).collect()
    }

    /// For one that the shard has checked. Without a name, it answers the requests that name none.
    pub fn register(&self, name: Option<&str>, info: AdapterInfo) -> Result<AdapterHandle, ValidationError> {
        let handle = self.prepare(info)?;
        self.insert(name, &handle.adapter, false)?;
        Ok(handle)
    }

    /// Checks, loads and then registers one. If any of that fails, nothing has changed.
    ///
    /// With `replace`, the name may be in use: requests that have the old adapter finish with it.
    pub async fn add(self: &Arc<Self>, name: Option<&str>, source: AdapterSource, replace: bool) -> Result<(), Error> {
        check_free(&self.by_name(), name, replace)?;
        let check = |mut client: Client, source| async move { client.check_adapter(source).await };
        let info = self.cache.connection.call_first(&self.checks, source, check).await?;
        ValidationError::if_problem(info.problem.clone())?;
        let this = self.clone();
        let handle = tokio::task::spawn_blocking(move || this.prepare(info)).await??;
        let adapter = handle.adapter.clone();
        let loaded = self.load(handle).await;
        let inserted = loaded.and_then(|_pinned| Ok(self.insert(name, &adapter, replace)?));
        if let Some(unused) = inserted.clone().unwrap_or(Some(adapter)) {
            let this = self.clone();
            tokio::spawn(async move { this.retire(&unused).await });
        }
        inserted.map(drop)
    }

    /// New requests are refused at once. It returns when the open ones have ended.
    pub async fn remove(&self, name: &str) -> Result<(), ValidationError> {
        let removed = self.by_name().remove(&Some(name.into()));
        self.retire(&*removed.ok_or_else(|| self.unknown(name))?).await;
        Ok(())
    }

    /// `None` if the base model answers.
    pub fn acquire(&self, name: Option<&str>) -> Result<Option<AdapterHandle>, ValidationError> {
        // Under the lock, so that the adapter cannot be retired before it is in use.
        let handle = self.by_name().get(&name.map(Into::into)).and_then(AdapterHandle::new);
        match name {
            Some(name) if handle.is_none() => Err(self.unknown(name)),
            _ => Ok(handle),
        }
    }

    pub async fn load(&self, AdapterHandle { adapter, guard }: AdapterHandle) -> Result<LoadedAdapter, Error> {
        let pin = self.cache.pin(&[(adapter.key, adapter.info.held_bytes)]).await.remove(0);
        let (source, checked) = (adapter.info.source.clone(), Some(adapter.info.clone()));
        let request = LoadAdapterRequest { id: pin.id, source, checked, digest: Vec::new() };
        let asset = LoadedAsset::new(pin, AssetSource::Adapter(request.into(), adapter.digest.clone()));
        Ok(LoadedAdapter { digest: asset.load().await?, asset, changes_images: adapter.info.changes_images, guard })
    }

    fn prepare(&self, mut info: AdapterInfo) -> Result<AdapterHandle, ValidationError> {
        let text = self.texts.take(&mut info).map_err(|problem| ValidationError::Refused(problem.to_string()))?;
        let adapter = Adapter { key: rand::random(), info, text, digest: Arc::default(), usage: Arc::default() };
        AdapterHandle::new(&Arc::new(adapter)).ok_or_else(|| self.unknown(""))
    }

    /// Gives the one that it replaces.
    fn insert(
        &self,
        name: Option<&str>,
        adapter: &Arc<Adapter>,
        replace: bool,
    ) -> Result<Option<Arc<Adapter>>, ValidationError> {
        let mut by_name = self.by_name();
        check_free(&by_name, name, replace)?;
        if let Some(name) = name {
            let mut ever_registered = lock(&self.ever_registered);
            let number = ever_registered.len();
            ever_registered.entry(name.into()).or_insert(number);
        }
        Ok(by_name.insert(name.map(Into::into), adapter.clone()))
    }

    async fn retire(&self, adapter: &Adapter) {
        let _exclusive = adapter.usage.write().await;
        self.cache.evict(&adapter.key);
    }

    fn unknown(&self, name: &str) -> ValidationError {
        let by_name = self.by_name();
        let mut known = format!("{:?}", by_name.keys().flatten().take(MAX_LISTED).collect::<Vec<_>>());
        if by_name.len() > MAX_LISTED {
            known += " and the others in /v1/models";
        }
        ValidationError::Adapter { given: name.chars().take(200).collect(), known }
    }

    fn by_name(&self) -> MutexGuard<'_, ByName> {
        lock(&self.by_name)
    }
}

fn check_free(by_name: &ByName, name: Option<&str>, replace: bool) -> Result<(), ValidationError> {
    if name == Some("") || (!replace && by_name.contains_key(&name.map(Into::into))) {
        let given = name.map_or("the model's".into(), |name| format!("{:?}", format!("{name:.200}")));
        return Err(ValidationError::parameter(
            "lora_name",
            "a name that is not in use, unless `load_inplace` is set",
            given,
        ));
    }
    Ok(())
}
