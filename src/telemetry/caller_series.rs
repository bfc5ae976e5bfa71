//! The metrics that name callers. They are made anew for each scrape, so that their number stays fixed.

use prometheus::{GaugeVec, Opts, Registry};

use crate::callers::Usage;
use crate::callers::report::CallerReport;
use crate::text::printable;

pub fn caller_series(registry: Registry, report: &CallerReport) -> prometheus::Result<Registry> {
    let add = |name: &str, help: &str, figure: &dyn Fn(&Usage) -> f64| {
        let gauges = GaugeVec::new(Opts::new(name, help).namespace("evenkeel"), &["user"])?;
        for caller in &report.callers {
            gauges.with_label_values(&[printable(&caller.user)]).set(figure(&caller.usage));
        }
        registry.register(Box::new(gauges))
    };
    add("caller_cost_ratio", "A caller's share of all cost in the last minute.", &|usage| {
        report.share_of(usage)
    })?;
    add("caller_requests_per_second", "A caller's requests in the last minute.", &|usage| {
        usage.requests as f64 / report.seconds
    })?;
    add("caller_response_bytes_per_second", "The bytes sent to a caller in the last minute.", &|usage| {
        usage.bytes as f64 / report.seconds
    })?;
    add("caller_watches", "A caller's open watches.", &|usage| usage.watches.into())?;
    Ok(registry)
}
