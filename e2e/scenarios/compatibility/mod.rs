//! The surface of version 0.1.0. These tests fail if a part of it is renamed or removed, and allow additions.
//!
//! The fixtures are output of that version, with optional fields filled in. Never regenerate them.

mod names;
mod objects;
mod output;
