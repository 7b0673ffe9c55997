//! All I/O with a member cluster: the connection that watches it, and the writer that propagates objects to it.

mod connection;
mod watches;
mod writer;

pub use self::{
    connection::connect_member,
    writer::{ApplyRequest, MemberWriter},
};
