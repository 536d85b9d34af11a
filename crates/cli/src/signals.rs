//! Ctrl-C, and the signals that mean the same: Ctrl-\, a closed terminal, and a supervisor's `TERM`.

use sandfan::{Cancel, Context, Result};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::output::{Tone, note};

/// From its creation on, these signals no longer end the process.
pub(crate) struct Interrupts([Signal; 4]);

impl Interrupts {
    pub(crate) fn catch() -> Result<Self> {
        let catch = |kind| signal(kind).context(|| "cannot catch signals");
        Ok(Self([
            catch(SignalKind::interrupt())?,
            catch(SignalKind::terminate())?,
            catch(SignalKind::hangup())?,
            catch(SignalKind::quit())?,
        ]))
    }

    pub(crate) async fn next(&mut self) -> sandfan::Signal {
        let [interrupt, terminate, hangup, quit] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => sandfan::Signal::Interrupt,
            _ = terminate.recv() => sandfan::Signal::Terminate,
            _ = quit.recv() => sandfan::Signal::Terminate,
            _ = hangup.recv() => sandfan::Signal::Hangup,
        }
    }
}

/// Returns a request that the first interrupt raises. The second gives up on cleaning up.
pub(crate) fn cancel_on_interrupt() -> Result<Cancel> {
    let mut interrupts = Interrupts::catch()?;
    let cancel = Cancel::new();
    let raised = cancel.clone();
    tokio::spawn(async move {
        interrupts.next().await;
        raised.cancel();
        note(Tone::Warning, "interrupted:", "cleaning up; Ctrl-C again gives up");
        interrupts.next().await;
        give_up();
    });
    Ok(cancel)
}

#[allow(clippy::exit, reason = "the user has asked for nothing more to be done")]
pub(crate) fn give_up() -> ! {
    note(Tone::Bad, "gave up:", "workspaces may remain; `sandfan gc` saves and removes those of a run");
    std::process::exit(crate::exit::INTERRUPTED.into())
}
