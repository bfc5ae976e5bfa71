//! Sets up `tracing`.
//!
//! Text that a client or a backend wrote goes into a log as a `&str` field, never into the message:
//! both formats escape fields. A line about one cluster has the field `cluster`, which is left out if it has no name.

use tracing::Level;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, fmt, reload};

use crate::config::{LogFormat, ProcessConfig};

/// Dropping the logger flushes the log.
pub struct Logger {
    filter: reload::Handle<Targets, Registry>,
    _writer: WorkerGuard,
}

impl Logger {
    pub fn start(config: &ProcessConfig) -> Self {
        // A separate thread writes the log, so that a stalled reader of stderr loses log lines and does not block
        // requests.
        let (writer, guard) =
            NonBlockingBuilder::default().buffered_lines_limit(8192).finish(std::io::stderr());
        let (filter, handle) = reload::Layer::new(filter(config.log_level));
        let output = match config.log_format {
            LogFormat::Text => fmt::layer().with_target(false).with_writer(writer).boxed(),
            LogFormat::Json => {
                fmt::layer().json().flatten_event(true).with_target(false).with_writer(writer).boxed()
            }
        };
        tracing_subscriber::registry().with(filter).with(output).init();
        Self { filter: handle, _writer: guard }
    }

    pub fn set_level(&self, level: Level) {
        // This fails only once the subscriber is gone.
        let _ = self.filter.reload(filter(level));
    }
}

/// Libraries stay silent at every level, because their debug output can hold headers.
fn filter(level: Level) -> Targets {
    Targets::new().with_target("evenkeel", level).with_target(ACCESS, Level::INFO)
}

/// The access log has its own switch, and so ignores the level.
pub(super) const ACCESS: &str = "access";
