//! Exit codes, and the errors that lead to them.

use sandfan::Error;

use crate::hints::explain;
use crate::output::complain;

pub(crate) const SUCCESS: u8 = 0;
/// Something did not succeed.
pub(crate) const FAILED: u8 = 1;
/// Bad usage, config or credentials. Nothing was started.
pub(crate) const USAGE: u8 = 2;
/// `wait`, or the command of `ws exec`, reached its timeout.
pub(crate) const TIMED_OUT: u8 = 124;
/// `ws exec` itself failed, whereas other codes are its command's.
pub(crate) const EXEC_FAILED: u8 = 125;
pub(crate) const INTERRUPTED: u8 = 130;
/// Whoever read the output of `ws exec` went away.
pub(crate) const BROKEN_PIPE: u8 = 141;

pub(crate) type Exit = Result<u8, Failure>;

pub(crate) fn success_if(went_well: bool) -> Exit {
    Ok(if went_well { SUCCESS } else { FAILED })
}

#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) code: u8,
    pub(crate) error: Error,
}

impl Failure {
    pub(crate) fn usage(error: Error) -> Self {
        Self { code: USAGE, error }
    }

    pub(crate) fn report(self) -> u8 {
        complain(explain(&self.error));
        self.code
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        use sandfan::ErrorKind::{Auth, Cancelled, InvalidInput, Unsupported};
        let code = match error.kind() {
            Auth | InvalidInput | Unsupported => USAGE,
            Cancelled => INTERRUPTED,
            _ => FAILED,
        };
        Self { code, error }
    }
}
