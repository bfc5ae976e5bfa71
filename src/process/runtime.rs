//! The runtime that each thread has.

use tokio::runtime::{Builder, LocalOptions, LocalRuntime};

pub fn local_runtime() -> std::io::Result<LocalRuntime> {
    Builder::new_current_thread().enable_all().build_local(LocalOptions::default())
}
