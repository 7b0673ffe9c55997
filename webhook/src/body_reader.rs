//! Reads a request body, within limits on size, time and memory.

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::{
    body::{Body, BodyDataStream, Bytes, HttpBody},
    http::StatusCode,
    response::{IntoResponse, Response},
};
use futures::{FutureExt, StreamExt};
use tokio::sync::{Semaphore, SemaphorePermit, oneshot};

use crate::lru_limiter::LruLimiter;

const READ_TIMEOUT: Duration = Duration::from_secs(10);
/// An UPDATE request carries two objects, each of up to 3 MiB.
const MAX_BODY_BYTES: usize = 8 << 20;
/// The two bytes `{}` can deserialise to thousands, so the size of a body alone does not bound its memory use.
const MAX_JSON_OBJECTS: usize = 50_000;
/// A larger body needs a permit to be parsed. It acquires one only after it has been read completely.
const MAX_SMALL_BODY_BYTES: usize = 64 << 10;
const MAX_CONCURRENT_LARGE_BODIES: usize = 4;
/// The total for all bodies that are still being read.
const MAX_BUFFERED_BYTES: usize = 64 << 20;
/// The memory that a request uses in addition to its body.
const REQUEST_OVERHEAD_BYTES: usize = 8 << 10;
/// The maximum buffer capacity that is allocated from Content-Length alone.
const MAX_PREALLOCATED_BYTES: usize = 128 << 10;

#[derive(Debug, thiserror::Error)]
pub enum RequestError {
    #[error("the body is not an AdmissionReview: {0}")]
    Malformed(#[from] serde_json::Error),
    #[error("the body is not UTF-8: {0}")]
    InvalidUtf8(#[from] std::str::Utf8Error),
    #[error("the body is incomplete: {0}")]
    Incomplete(#[from] axum::Error),
    #[error("the review has more than {} MiB or {MAX_JSON_OBJECTS} JSON objects", MAX_BODY_BYTES >> 20)]
    TooLarge,
    #[error("the review did not arrive within {READ_TIMEOUT:?}")]
    TimedOut,
    #[error("the body stalled, and was evicted because the buffer limit was reached")]
    Evicted,
}

impl IntoResponse for RequestError {
    fn into_response(self) -> Response {
        let status = match self {
            Self::Malformed(_) | Self::InvalidUtf8(_) | Self::Incomplete(_) => StatusCode::BAD_REQUEST,
            Self::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::TimedOut | Self::Evicted => StatusCode::REQUEST_TIMEOUT,
        };
        (status, self.to_string()).into_response()
    }
}

/// A complete request body.
pub struct RequestBody<'a> {
    pub bytes: Bytes,
    _parse_permit: Option<SemaphorePermit<'a>>,
}

/// Enforces the limits that concurrent requests share.
pub struct BodyReader {
    memory_limiter: Arc<LruLimiter<oneshot::Sender<Infallible>>>,
    parse_permits: Semaphore,
}

impl Default for BodyReader {
    fn default() -> Self {
        Self {
            memory_limiter: LruLimiter::new(MAX_BUFFERED_BYTES),
            parse_permits: Semaphore::new(MAX_CONCURRENT_LARGE_BODIES),
        }
    }
}

impl BodyReader {
    pub async fn read_body(&self, body: Body) -> Result<RequestBody<'_>, RequestError> {
        let initial_capacity = body.size_hint().lower().min(MAX_PREALLOCATED_BYTES as u64) as usize;
        let mut chunks = body.into_data_stream();
        let first_poll = chunks.next().now_or_never();
        let is_complete = matches!(first_poll, Some(None)) || chunks.is_end_stream();
        let first_chunk = first_poll.flatten().transpose()?.unwrap_or_default();
        // Fast path: most bodies arrive with their headers, and need no timeout, permit or copy.
        if is_complete && first_chunk.len() <= MAX_SMALL_BODY_BYTES {
            return Ok(RequestBody { bytes: first_chunk, _parse_permit: None });
        }
        Box::pin(self.read_with_timeout(first_chunk, chunks, initial_capacity)).await
    }

    async fn read_with_timeout(
        &self,
        first_chunk: Bytes,
        remaining_chunks: BodyDataStream,
        initial_capacity: usize,
    ) -> Result<RequestBody<'_>, RequestError> {
        let (eviction_handle, evicted) = oneshot::channel();
        tokio::select! {
            biased;
            result = self.collect_chunks(first_chunk, remaining_chunks, initial_capacity, eviction_handle) => result,
            _ = evicted => Err(RequestError::Evicted),
            () = tokio::time::sleep(READ_TIMEOUT) => Err(RequestError::TimedOut),
        }
    }

    async fn collect_chunks(
        &self,
        first_chunk: Bytes,
        mut remaining_chunks: BodyDataStream,
        initial_capacity: usize,
        eviction_handle: oneshot::Sender<Infallible>,
    ) -> Result<RequestBody<'_>, RequestError> {
        let mut bytes = Vec::with_capacity(initial_capacity);
        let mut permit = self.memory_limiter.acquire(REQUEST_OVERHEAD_BYTES + bytes.capacity(), eviction_handle);
        let mut next_chunk = Some(first_chunk);
        while let Some(chunk) = next_chunk.take() {
            if bytes.len() + chunk.len() > MAX_BODY_BYTES {
                return Err(RequestError::TooLarge);
            }
            let capacity = bytes.capacity();
            bytes.extend_from_slice(&chunk);
            // Only a reallocation refreshes the permit, so a client cannot keep it by sending a byte at a time.
            if bytes.capacity() > capacity {
                permit.refresh(REQUEST_OVERHEAD_BYTES + bytes.capacity());
            }
            // `chunk` would otherwise pin the connection's buffer across the await.
            drop(chunk);
            // If the length is known, this avoids waiting for the end of the stream.
            if !remaining_chunks.is_end_stream() {
                next_chunk = remaining_chunks.next().await.transpose()?;
            }
        }
        let is_large = bytes.len() > MAX_SMALL_BODY_BYTES;
        if is_large && bytes.iter().filter(|byte| **byte == b'{').count() > MAX_JSON_OBJECTS {
            return Err(RequestError::TooLarge);
        }
        let _parse_permit = if is_large { self.parse_permits.acquire().await.ok() } else { None };
        Ok(RequestBody { bytes: bytes.into(), _parse_permit })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn large_bodies_wait_for_a_permit_and_small_ones_do_not() {
        let body_reader = BodyReader::default();
        let read_body = |byte_count| body_reader.read_body(" ".repeat(byte_count).into()).now_or_never();
        let mut held_bodies: Vec<_> =
            (0..MAX_CONCURRENT_LARGE_BODIES).map(|_| read_body(1 << 20).unwrap().unwrap()).collect();
        assert!(read_body(1 << 20).is_none() && read_body(40_000).is_some());
        held_bodies.pop();
        assert!(read_body(1 << 20).is_some());
    }
}
