//! Benchmarks the two decisions that are made for every request: classifying it, and choosing its backend.

use std::hint::black_box;

use criterion::{Criterion, criterion_group, criterion_main};
use evenkeel::balance::pick::{self, Candidate};
use evenkeel::kube::request_info::RequestInfo;
use http::{HeaderMap, Method, Uri};

fn classify(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("classify");
    for (name, target) in [
        ("lease", "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/node-17?timeout=10s"),
        (
            "watch",
            "/api/v1/pods?allowWatchBookmarks=true&fieldSelector=spec.nodeName%3Dnode-17&resourceVersion=81234&watch=true",
        ),
        ("escaped", "/apis/rbac.authorization.k8s.io/v1/clusterroles/system%3Anode"),
        ("discovery", "/apis"),
    ] {
        let (uri, headers) = (Uri::from_static(target), HeaderMap::new());
        group.bench_function(name, |b| {
            b.iter(|| RequestInfo::classify(&Method::GET, black_box(&uri), &headers))
        });
    }
}

fn choose(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("choose");
    for count in [3, 16] {
        let candidate =
            |index| Candidate { index, load: index as u64 % 3, last_turn: index as u64, weight: 1.0 };
        let candidates: Vec<_> = (0..count).map(candidate).collect();
        group.bench_function(format!("least_loaded/{count}"), |b| {
            b.iter(|| pick::least_loaded(black_box(&candidates).iter().copied(), 0.5));
        });
        let names: Vec<_> = (0..count).map(|host| pick::hash_name(&format!("10.0.0.{host}:6443"))).collect();
        group.bench_function(format!("by_source/{count}"), |b| {
            b.iter(|| pick::by_source(black_box([10, 1, 2, 3].into()), names.iter().copied().enumerate()));
        });
    }
}

criterion_group!(benches, classify, choose);
criterion_main!(benches);
