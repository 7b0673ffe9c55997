//! Flags that several subcommands share, and the code that resolves them to clients, settings and catalogs.

pub mod catalog;
pub mod cluster_reader;
pub mod config;
pub mod installed_release;
pub mod kubeconfig;
pub mod logging;
pub mod release;
pub mod server;
