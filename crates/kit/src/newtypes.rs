//! Lets a provider's crate have types of its own, and keep its backend out of its public API.

/// Implements `Provider` for a newtype of [`ManagedProvider`](crate::ManagedProvider), and `Workspace` for one
/// of [`Managed`](crate::Managed): `implement_traits!(MyProvider, MyWorkspace)`.
#[macro_export]
macro_rules! implement_traits {
    ($provider:ident, $workspace:ident) => {
        const _: () = {
            use std::time::{Duration, SystemTime};

            use $crate::sandfan_core::*;

            $crate::forward! {
                impl Provider for $provider, to |provider| &provider.0;
                fn kind(&self) -> &'static str;
                fn capabilities(&self) -> Capabilities;
                fn validate(&self, spec: &Spec) -> Result<()>;
                fn has_secrets(&self) -> bool;
                fn is_local(&self) -> bool;
                fn include_patterns(&self) -> &[String];
                fn expiry(&self, spec: &Spec) -> Option<Duration>;
                fn snapshots(&self) -> Option<&dyn Snapshots>;
                async fn account(&self) -> Result<Option<String>>;
                async fn check(&self) -> Result<()>;
                async fn create(&self, spec: &Spec) -> Result<AnyWorkspace>;
                async fn list(&self) -> Result<Vec<WorkspaceInfo>>;
                async fn attach(&self, id: &WorkspaceId) -> Result<AnyWorkspace>;
                async fn reopen(&self, spec: &Spec) -> Result<AnyWorkspace>;
                async fn remove(&self, id: &WorkspaceId) -> Result<()>;
            }

            $crate::forward! {
                impl Workspace for $workspace, to |workspace| &workspace.0;
                fn id(&self) -> &WorkspaceId;
                fn files(&self) -> &dyn Files;
                fn jobs(&self) -> &dyn Jobs;
                fn pty(&self) -> Option<&dyn Pty>;
                fn ports(&self) -> Option<&dyn Ports>;
                fn snapshot(&self) -> Option<&dyn Snapshot>;
                fn checkpoints(&self) -> Option<&dyn Checkpoints>;
                fn pause(&self) -> Option<&dyn Pause>;
                async fn exec(&self, command: &Command) -> Result<Output>;
                async fn stream(&self, command: &Command) -> Result<Process>;
                async fn fetch_diff(&self) -> Result<Diff>;
                async fn fetch_diff_with(&self, options: &DiffOptions) -> Result<Diff>;
                async fn set_aside(&self, options: &DiffOptions, since: Option<&ObjectId>) -> Result<()>;
                async fn stop_and_fetch(&self, job: &JobId, grace: Duration, reports_seen: u64, options: &DiffOptions)
                    -> Result<(Diff, Option<Vec<String>>)>;
                async fn destroy(&self) -> Result<()>;
                async fn keep_alive(&self, until: SystemTime) -> Result<()>;
                {
                    type Provider = $provider;

                    async fn create(provider: &$provider, spec: &Spec) -> Result<Self> {
                        $crate::Managed::create(&provider.0, spec).await.map(Self)
                    }
                }
            }
        };
    };
}

/// Implements a trait by passing each call on to a part of the value.
///
/// It takes `impl TRAIT for TYPE, to |value| PART;`, the plain methods' signatures, the `async` ones', and
/// then any other items in braces. Clippy rejects a list that lacks a method.
#[macro_export]
macro_rules! forward {
    (
        impl $trait:ident for $type:ty, to |$value:ident| $part:expr;
        $(fn $plain:ident(&self $(, $plain_arg:ident: $plain_type:ty)*) -> $plain_result:ty;)*
        $(async fn $async:ident(&self $(, $async_arg:ident: $async_type:ty)*) -> $async_result:ty;)*
        $({ $($other:tt)* })?
    ) => {
        #[$crate::sandfan_core::async_trait]
        #[deny(clippy::missing_trait_methods)]
        impl $trait for $type {
            $(fn $plain(&self $(, $plain_arg: $plain_type)*) -> $plain_result {
                let $value = self;
                $trait::$plain($part $(, $plain_arg)*)
            })*

            $(async fn $async(&self $(, $async_arg: $async_type)*) -> $async_result {
                let $value = self;
                $trait::$async($part $(, $async_arg)*).await
            })*

            $($($other)*)?
        }
    };
}
