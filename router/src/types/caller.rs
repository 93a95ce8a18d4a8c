//! Who asks: what the server's places and tokens are shared fairly between.

use std::sync::Arc;

tokio::task_local! {
    static CURRENT: Caller;
}

/// An HTTP request, and the API key that it came with.
#[derive(Clone, Default)]
pub struct Caller {
    /// Among `Settings::api_keys`. Without keys, everybody has the first.
    pub key: usize,
    pub key_label: Option<Arc<str>>,
    /// Rises with arrival. All answers of one HTTP request have the same.
    pub request: u64,
}

impl Caller {
    pub async fn scope<T>(self, work: impl Future<Output = T>) -> T {
        CURRENT.scope(self, work).await
    }

    pub fn current() -> Self {
        CURRENT.try_with(Self::clone).unwrap_or_default()
    }
}
