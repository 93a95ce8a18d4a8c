//! The adapters that requests can name.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard};

use tokio::sync::{OwnedRwLockReadGuard, RwLock, Semaphore};

use super::asset::{Content, Resident};
use super::cache::Residency;
use crate::shards::Client;
use crate::types::proto::{AdapterInfo, AdapterSource, LoadAdapterRequest};
use crate::types::{Digest, Error, Invalid, lock};

/// An error names no more than this.
const MOST_LISTED: usize = 50;
/// Metrics count so many adapters by name, and the others together.
const MOST_LABELLED: usize = 100;

struct Adapter {
    /// New at each registration: the files under a name may have changed.
    key: Digest,
    source: AdapterSource,
    info: AdapterInfo,
    /// Each request reads; unloading writes.
    users: Arc<RwLock<()>>,
}

/// Keeps an unload waiting.
pub type User = OwnedRwLockReadGuard<()>;

/// A request's right to an adapter, which may not be loaded yet.
pub struct Claim {
    adapter: Arc<Adapter>,
    user: User,
}

/// A loaded adapter, in use.
pub struct Lease {
    pub resident: Arc<Resident>,
    pub digest: Digest,
    pub changes_images: bool,
    pub user: User,
}

pub struct Adapters {
    residency: Arc<Residency>,
    by_name: Mutex<BTreeMap<String, Arc<Adapter>>>,
    /// Names that have been registered, unloaded ones too: a request for one must not get the base model.
    /// Each has its number in the order of registration.
    ever: Mutex<HashMap<String, usize>>,
    checks: Arc<Semaphore>,
}

impl Adapters {
    pub fn new(residency: Arc<Residency>) -> Self {
        Self { residency, by_name: Mutex::default(), ever: Mutex::default(), checks: Semaphore::new(2).into() }
    }

    pub fn names(&self) -> Vec<String> {
        self.by_name().keys().cloned().collect()
    }

    /// The names that open requests have asked for.
    pub fn in_use(&self) -> Vec<String> {
        let by_name = self.by_name();
        let used = by_name.iter().filter(|(_, adapter)| Arc::strong_count(&adapter.users) > 1);
        used.map(|(name, _)| name.clone()).collect()
    }

    pub fn ever_had(&self, name: &str) -> bool {
        lock(&self.ever).contains_key(name)
    }

    pub fn label(&self, name: Option<&str>) -> String {
        let is_labelled = |name: &str| lock(&self.ever).get(name).is_some_and(|&number| number < MOST_LABELLED);
        name.map_or("", |name| if is_labelled(name) { name } else { "(other)" }).chars().take(200).collect()
    }

    /// For one that the shard has checked.
    pub fn register(&self, name: &str, source: AdapterSource, info: AdapterInfo) -> Result<(), Invalid> {
        let mut by_name = self.by_name();
        if name.is_empty() || by_name.contains_key(name) {
            return Err(Invalid::parameter("lora_name", "a name that is not in use", format!("{name:?}")));
        }
        let mut ever = lock(&self.ever);
        let number = ever.len();
        ever.entry(name.into()).or_insert(number);
        by_name.insert(name.into(), Arc::new(Adapter { key: rand::random(), source, info, users: Arc::default() }));
        Ok(())
    }

    /// Checks, registers and loads one. If any of that fails, nothing is left of it.
    pub async fn add(&self, name: &str, source: AdapterSource) -> Result<(), Error> {
        let check = |mut client: Client, source| async move { client.check_adapter(source).await };
        let info = self.residency.link.ask(&self.checks, source.clone(), check).await?;
        Invalid::if_problem(info.problem.clone())?;
        self.register(name, source, info)?;
        let loaded = self.load(self.claim(name)?).await.map(drop);
        if loaded.is_err() {
            self.remove(name).await?;
        }
        loaded
    }

    /// New requests are refused at once. It returns when the open ones have ended.
    pub async fn remove(&self, name: &str) -> Result<(), Invalid> {
        let removed = self.by_name().remove(name);
        let adapter = removed.ok_or_else(|| self.unknown(name))?;
        let _alone = adapter.users.write().await;
        self.residency.evict(&adapter.key);
        Ok(())
    }

    pub fn claim(&self, name: &str) -> Result<Claim, Invalid> {
        let adapter = self.by_name().get(name).cloned();
        let user = adapter.as_ref().and_then(|adapter| adapter.users.clone().try_read_owned().ok());
        adapter.zip(user).map(|(adapter, user)| Claim { adapter, user }).ok_or_else(|| self.unknown(name))
    }

    pub async fn load(&self, Claim { adapter, user }: Claim) -> Result<Lease, Error> {
        let pin = self.residency.pin(&[(adapter.key, adapter.info.bytes)]).await.remove(0);
        let request = LoadAdapterRequest {
            id: pin.id,
            source: Some(adapter.source.clone()),
            checked: Some(adapter.info.clone()),
        };
        let resident = Resident::new(pin, Content::Adapter(request));
        Ok(Lease { digest: resident.load().await?, resident, changes_images: adapter.info.changes_images, user })
    }

    fn unknown(&self, name: &str) -> Invalid {
        let by_name = self.by_name();
        let mut known = format!("{:?}", by_name.keys().take(MOST_LISTED).collect::<Vec<_>>());
        if by_name.len() > MOST_LISTED {
            known += " and the others in /v1/models";
        }
        Invalid::Adapter { given: name.chars().take(200).collect(), known }
    }

    fn by_name(&self) -> MutexGuard<'_, BTreeMap<String, Arc<Adapter>>> {
        lock(&self.by_name)
    }
}
