//! The id that ties an HTTP request's log lines to its response.

tokio::task_local! {
    static CURRENT: String;
}

fn random() -> String {
    format!("{:032x}", rand::random::<u128>())
}

/// Runs `work` under a new id, and gives that too.
pub async fn scope<T>(work: impl Future<Output = T>) -> (String, T) {
    let id = random();
    (id.clone(), CURRENT.scope(id, work).await)
}

/// Outside any `scope`, a new one.
pub fn current() -> String {
    CURRENT.try_with(String::clone).unwrap_or_else(|_| random())
}
