//! What the set-up commands know: other programs' files, and how to issue certificates. None of it is
//! used while the gateway serves.

pub mod certificates;
pub mod draft;
pub mod files;
pub mod haproxy;
pub mod host;
pub mod kubeadm;
pub mod kubeconfig;
pub mod launcher;
