//! Nous Research's Hermes Agent. The Agent Client Protocol is its only structured output.

use sandfan_core::Command;

use crate::acp::{self, Client};
use crate::adapter::{ANY_SERVICE, Adapter, Facts};
use crate::install::Package;
use crate::parser::Parser;
use crate::{Invocation, Request};

pub(crate) struct Hermes;

impl Adapter for Hermes {
    fn facts(&self) -> Facts {
        Facts {
            kind: "hermes",
            credentials: ANY_SERVICE,
            package: Some(Package::Python("hermes-agent[acp]==0.19.0")),
            ..acp::FACTS
        }
    }

    fn invocation(&self, _: &Request<'_>) -> Invocation {
        Command::new("hermes").arg("acp").piped_stdin_until(crate::acp::LAST_LINE).into()
    }

    fn parser(&self, request: Option<&Request<'_>>) -> Option<Box<dyn Parser>> {
        // It gives an error of its model's service as an ordinary answer, which then has no usage.
        let is_error = |said: &str| {
            ["HTTP 4", "HTTP 5", "Error", "API call failed"].iter().any(|start| said.starts_with(start))
                || said.is_empty()
        };
        Some(Box::new(Client::new(request, is_error)))
    }
}
