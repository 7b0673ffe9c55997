//! Pauses an API call, so that a test can kill the caller at that stage.

use tokio::sync::oneshot;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallStage {
    /// The call has arrived and has had no effect.
    Received,
    /// The call has taken effect and is not yet answered.
    Applied,
}

/// A paused call. Dropping it breaks the caller's connection.
pub struct PausedCall(oneshot::Sender<()>);

impl PausedCall {
    /// Resumes the call, even if its caller has disconnected.
    pub fn release(self) {
        _ = self.0.send(());
    }
}

#[derive(Default)]
pub(super) struct Breakpoints(Vec<(String, CallStage, oneshot::Sender<PausedCall>)>);

impl Breakpoints {
    pub fn add(&mut self, action: &str, stage: CallStage) -> impl Future<Output = PausedCall> + use<> {
        let (sender, receiver) = oneshot::channel();
        self.0.push((action.to_owned(), stage, sender));
        async { receiver.await.expect("the simulated AWS has stopped") }
    }

    /// Waits at the breakpoint for `action` and `stage`, if there is one. Returns whether the call may continue.
    pub fn wait_for_release(&mut self, action: &str, stage: CallStage) -> impl Future<Output = bool> + use<> {
        self.0.retain(|(.., waiter)| !waiter.is_closed());
        let released =
            self.0.iter().position(|breakpoint| breakpoint.0 == action && breakpoint.1 == stage).map(|index| {
                let (release, released) = oneshot::channel();
                _ = self.0.remove(index).2.send(PausedCall(release));
                released
            });
        async {
            match released {
                Some(released) => released.await.is_ok(),
                None => true,
            }
        }
    }
}
