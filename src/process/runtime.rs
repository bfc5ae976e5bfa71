//! The runtime that each thread has.

use std::time::Duration;

use tokio::runtime::{Builder, LocalOptions, LocalRuntime};

/// The threads for blocking work take jobs in turn, so a trickle of jobs would keep all those of a burst alive for good if
/// they waited tokio's ten seconds.
pub fn local_runtime() -> std::io::Result<LocalRuntime> {
    let mut builder = Builder::new_current_thread();
    builder.enable_all().thread_keep_alive(Duration::from_millis(1500)).build_local(LocalOptions::default())
}

/// On its own, the allocator returns a thread's free pages to the system only while that thread keeps allocating.
pub async fn keep_returning_memory() {
    loop {
        tokio::time::sleep(Duration::from_secs(2)).await;
        mimalloc::collect(true);
    }
}
