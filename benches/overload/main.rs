//! Measures what the guard does for real apiservers that are overloaded with lists, beside HAProxy in TCP mode.
//!
//! `cargo bench --bench overload [-- WORD]` prints the tables in `docs/overload.md`, or only the one named `loop`, `herd` or
//! `etcd`. It fails if the guard misses one of its targets.

mod front;
mod herd;
mod list_loop;
mod slow_etcd;

#[tokio::main]
async fn main() {
    let word = std::env::args().skip(1).find(|arg| !arg.starts_with('-'));
    let is_wanted = |name: &str| word.as_ref().is_none_or(|word| word == name);
    assert!(["loop", "herd", "etcd"].into_iter().any(is_wanted), "name loop, herd or etcd");
    let mut misses = Vec::new();
    if is_wanted("loop") {
        misses.extend(list_loop::run().await);
    }
    if is_wanted("herd") {
        misses.extend(herd::run().await);
    }
    if is_wanted("etcd") {
        misses.extend(slow_etcd::run().await);
    }
    assert!(misses.is_empty(), "the guard has missed its targets: {misses:#?}");
}
