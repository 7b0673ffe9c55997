//! One module for each subcommand, with its arguments and a `run` function.

pub mod cleanup;
#[cfg(feature = "sandbox")]
pub mod demo;
pub mod doctor;
pub mod explain;
pub mod fleet;
pub mod import;
pub mod plan;
pub mod record;
#[cfg(feature = "sandbox")]
pub mod sandbox;
pub mod scaler;
pub mod simulate;
pub mod status;
pub mod webhook;
