//! Runs headless Chromium, which can reach nothing but loopback.

use std::path::Path;

use crate::parts;
use crate::sandbox::{self, Sandbox};

/// A name that the browser resolves to loopback, as it would in a DNS rebinding attack.
pub const REBOUND: &str = "rebound.example";

/// Loads `url`, and returns the page's markup after its scripts have run.
pub async fn visit(sandbox: &Sandbox, url: &str, screenshot: Option<&Path>) -> String {
    let mut command = sandbox.command(parts::program("chromium", "chromium"));
    command
        .args(["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--no-proxy-server"])
        .args(["--disable-background-networking", "--disable-component-update", "--disable-sync"])
        .args(["--disable-dev-shm-usage", "--hide-scrollbars", "--window-size=1200,972"])
        .arg(format!("--host-resolver-rules=MAP {REBOUND} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"))
        .arg(format!("--user-data-dir={}", sandbox.fresh_path("chromium").display()))
        // Chromium does not start as root without this flag.
        .args(rustix::process::geteuid().is_root().then_some("--no-sandbox"))
        .args(screenshot.map(|path| format!("--screenshot={}", path.display())))
        .args(["--virtual-time-budget=900", "--dump-dom", url]);
    sandbox::run(command).await.ok()
}
