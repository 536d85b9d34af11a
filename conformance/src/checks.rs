//! The checks. Each is named `group/promise`, after its module and its function.

/// Fails the check with a message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::checks::Stop::Failed(format!($($message)+)));
        }
    };
}

/// Fails the check unless the first value equals the second, and shows both.
macro_rules! ensure_eq {
    ($found:expr, $expected:expr) => {
        match (&$found, &$expected) {
            (found, expected) => ensure!(
                *found == *expected,
                "`{}` is {}, not {}",
                stringify!($found).split_whitespace().collect::<Vec<_>>().join(" "),
                $crate::checks::brief(&found),
                $crate::checks::brief(&expected)
            ),
        }
    };
}

/// Defines a module's `checks()`. A function that is not listed is dead code, so none is forgotten.
macro_rules! checks {
    ($($name:ident),* $(,)?) => {
        pub(super) fn checks() -> Vec<$crate::checks::Check> {
            let group = module_path!().rsplit("::").next().unwrap_or_default();
            vec![$($crate::checks::Check {
                name: format!("{group}/{}", stringify!($name)),
                run: |cx| Box::pin($name(cx)),
            }),*]
        }
    };
}

mod capability;
mod code_in;
mod concurrency;
mod exec;
mod files;
mod helpers;
mod jobs;
mod lifecycle;
mod stop;
mod stream;
mod work_out;

use futures::future::BoxFuture;
use sandfan_core::text::shorten;

use crate::context::Cx;

pub(crate) struct Check {
    pub(crate) name: String,
    pub(crate) run: fn(Cx) -> BoxFuture<'static, Outcome>,
}

/// Why a check ended without passing.
pub(crate) enum Stop {
    Failed(String),
    Skipped(String),
    Unsupported,
}

pub(crate) type Outcome<T = ()> = Result<T, Stop>;

impl From<sandfan_core::Error> for Stop {
    fn from(error: sandfan_core::Error) -> Self {
        Self::Failed(format!("{error:#}"))
    }
}

impl From<std::io::Error> for Stop {
    fn from(error: std::io::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

fn brief(value: &dyn std::fmt::Debug) -> String {
    shorten(&format!("{value:?}"), 400).into_owned()
}

pub(crate) fn all() -> Vec<Check> {
    let groups = [
        lifecycle::checks,
        exec::checks,
        stream::checks,
        stop::checks,
        files::checks,
        jobs::checks,
        concurrency::checks,
        code_in::checks,
        work_out::checks,
        capability::checks,
    ];
    groups.into_iter().flat_map(|group| group()).collect()
}
