//! The adapters that requests can name.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::{OwnedRwLockReadGuard, RwLock, Semaphore};

use crate::error::{Error, Invalid};
use crate::metrics;
use crate::proto::{AdapterInfo, AdapterSource, LoadAdapterRequest};
use crate::request::Digest;
use crate::residency::{Pin, Residency};
use crate::shard::{Client, limited};

/// An error names no more than this.
const MOST_LISTED: usize = 50;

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
    pub pin: Arc<Pin>,
    pub digest: Digest,
    pub changes_images: bool,
    pub user: User,
}

pub struct Adapters {
    client: Client,
    residency: Arc<Residency>,
    by_name: Mutex<BTreeMap<String, Arc<Adapter>>>,
    /// Names that have been registered, unloaded ones too: a request for one must not get the base model.
    ever: Mutex<HashSet<String>>,
    checks: Arc<Semaphore>,
}

impl Adapters {
    pub fn new(client: Client, residency: Arc<Residency>) -> Self {
        Self { client, residency, by_name: Mutex::default(), ever: Mutex::default(), checks: Semaphore::new(2).into() }
    }

    pub fn names(&self) -> Vec<String> {
        self.by_name().keys().cloned().collect()
    }

    pub fn ever_had(&self, name: &str) -> bool {
        self.ever.lock().unwrap_or_else(PoisonError::into_inner).contains(name)
    }

    /// For one that the shard has checked.
    pub fn register(&self, name: &str, source: AdapterSource, info: AdapterInfo) -> Result<(), Invalid> {
        let mut by_name = self.by_name();
        if name.is_empty() || by_name.contains_key(name) {
            return Err(Invalid::parameter("lora_name", "a name that is not in use", format!("{name:?}")));
        }
        self.ever.lock().unwrap_or_else(PoisonError::into_inner).insert(name.into());
        by_name.insert(name.into(), Arc::new(Adapter { key: rand::random(), source, info, users: Arc::default() }));
        Ok(())
    }

    /// Checks, registers and loads one. If any of that fails, nothing is left of it.
    pub async fn add(&self, name: &str, source: AdapterSource) -> Result<(), Error> {
        let (mut client, request) = (self.client.clone(), source.clone());
        let info = limited(&self.checks, async move { Ok(client.check_adapter(request).await?.into_inner()) }).await?;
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
        let mut client = self.client.clone();
        let digest = pin.ensure(async move {
            metrics::adapter_loaded();
            let loaded = client.load_adapter(request).await?.into_inner();
            match loaded.problem {
                Some(problem) => Err(Error::Generation(problem.to_string())),
                None => Ok(blake3::hash(&loaded.digest).into()),
            }
        });
        Ok(Lease { digest: digest.await?, pin, changes_images: adapter.info.changes_images, user })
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
        self.by_name.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
