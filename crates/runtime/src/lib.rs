//! What every controller needs around its logic: informers, a work queue, leader election, Events, health checks and IPC.

pub mod decode;
pub mod event_recorder;
pub mod health;
pub mod informer;
pub mod ipc;
pub mod leader_election;
pub mod pagination;
pub mod work_queue;
