//! The example programs are in `src/bin`. This crate's doctests are the Rust code in the manual.

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/embedding.md")]
#[doc = include_str!("../../docs/conformance.md")]
#[doc = include_str!("../../docs/writing-a-provider.md")]
struct Manual;
