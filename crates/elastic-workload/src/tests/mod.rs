//! Tests of whole reconciliations, without an API server.

mod compatibility;
mod controller_manager;
mod decisions;
mod properties;
