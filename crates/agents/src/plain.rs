//! Any program, from the user's config.

use sandfan_core::Command;

use crate::adapter::{Adapter, Facts};
use crate::{Invocation, Request};

const PROMPT: &str = "{prompt}";
const PROMPT_FILE: &str = "{prompt_file}";
const MODEL: &str = "{model}";

pub(crate) struct Plain<'a>(pub(crate) &'a [String]);

impl Plain<'_> {
    fn mentions(&self, placeholder: &str) -> bool {
        self.0.iter().skip(1).any(|arg| arg.contains(placeholder))
    }
}

impl Adapter for Plain<'_> {
    fn facts(&self) -> Facts {
        Facts { limits: if self.mentions(MODEL) { &["model"] } else { &[] }, ..Facts::UNKNOWN }
    }

    fn invocation(&self, request: &Request<'_>) -> Invocation {
        let message = request.message();
        let file = request.message_file();
        let path = file.0.to_string_lossy();
        let model = request.limits.model.as_deref().unwrap_or_default();
        // Splitting first and joining last keeps a placeholder inside a value from being filled too.
        let fill_rest =
            |part: &str| Vec::from_iter(part.split(MODEL).map(|part| part.replace(PROMPT_FILE, &path))).join(model);
        let fill = |arg: &String| Vec::from_iter(arg.split(PROMPT).map(fill_rest)).join(&message);
        let command = Command::new(self.0.first().cloned().unwrap_or_default()).args(self.0.iter().skip(1).map(fill));
        match (self.mentions(PROMPT), self.mentions(PROMPT_FILE)) {
            (_, true) => Invocation { files: vec![file], command },
            (true, false) => command.into(),
            (false, false) => command.input(message).into(),
        }
    }

    fn can_resume(&self) -> bool {
        false
    }
}

#[cfg(test)]
mod tests {
    use sandfan_core::{ErrorKind, Stdin};

    use crate::{Agent, Request};

    #[test]
    fn the_prompt_stays_text() {
        let agent = Agent::command(["a", "--task={prompt}", "{prompt_file}"]).unwrap();
        let invocation =
            agent.invocation(&Request::new("$(x) {prompt_file} {prompt}", "/".as_ref(), "/s".as_ref())).unwrap();
        assert_eq!(invocation.command.get_argv(), ["a", "--task=$(x) {prompt_file} {prompt}", "/s/prompt.txt"]);
        assert_eq!(invocation.files.len(), 1);
    }

    #[test]
    fn a_long_prompt_goes_on_stdin_or_is_refused() {
        let prompt = "a".repeat(150_000);
        let start = |argv: &[&str]| {
            Agent::command(argv.iter().copied()).unwrap().invocation(&Request::new(&prompt, "/".as_ref(), "/".as_ref()))
        };
        assert!(matches!(start(&["a"]).unwrap().command.get_stdin(), Stdin::Bytes(bytes) if bytes.len() == 150_000));
        assert_eq!(start(&["a", "{prompt}"]).unwrap_err().kind(), ErrorKind::TooLarge);
    }
}
