//! Support for the set-up commands: reading other programs' files, and issuing certificates. None of it is
//! used while the gateway serves.

mod address_set;
pub mod certificates;
pub mod draft;
pub mod haproxy;
pub mod host;
pub mod kubeadm;
pub mod kubeconfig;
pub mod launcher;
pub mod nginx;
