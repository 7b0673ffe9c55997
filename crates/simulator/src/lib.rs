//! Runs berth's admission logic and autoscaler against models of Kubernetes and EC2, on a virtual clock. Equal input
//! gives equal output.
//!
//! | Module | Contents |
//! |---|---|
//! | `model` | The API server, the controllers, kube-scheduler, the kubelets and EC2 |
//! | `scaler` | The scaler's process around the production state machine: its watches and its executor |
//! | `simulation` | The event loop that joins the two |
//! | `replay` | Applies a [`trace`], and returns its [`history`] |
//! | [`recorder`] | Turns the watch events of a real cluster into a trace |
//! | [`report`] | The cost, the latency and the evictions of a history |
//! | `faults` | What can go wrong |
//! | `invariants` | What must hold all the same, judged by the model's state |
//! | [`scenario`] | Seeded workloads, edits and faults |

#![deny(clippy::disallowed_methods)]

mod faults;
pub mod history;
mod invariants;
mod model;
mod node_pools;
pub mod recorder;
mod replay;
pub mod report;
mod scaler;
pub mod scenario;
mod simulation;
mod timer_queue;
pub mod trace;

pub use self::{
    invariants::{Invariant, Violation},
    model::compute_requests,
    node_pools::NodePoolSet,
    replay::{ReplayOptions, replay_trace},
};

type Map<K, V> = rustc_hash::FxHashMap<K, V>;
type Set<T> = rustc_hash::FxHashSet<T>;
