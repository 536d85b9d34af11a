//! Any program, from the user's config.

use sandfan_core::{Command, Error, Result};

use crate::agent::Adapter;
use crate::{Invocation, Request};

const PROMPT: &str = "{prompt}";
const PROMPT_FILE: &str = "{prompt_file}";

pub(crate) struct Plain {
    program: String,
    args: Vec<String>,
}

impl Plain {
    pub(crate) fn new(argv: Vec<String>) -> Result<Self> {
        match argv.split_first() {
            Some((program, args)) if !program.is_empty() => Ok(Self { program: program.clone(), args: args.into() }),
            _ => Err(Error::invalid("an agent's command needs a program, as in [\"my-agent\", \"{prompt}\"]")),
        }
    }

    fn mentions(&self, placeholder: &str) -> bool {
        self.args.iter().any(|arg| arg.contains(placeholder))
    }
}

impl Adapter for Plain {
    fn kind(&self) -> &'static str {
        "command"
    }

    fn invocation(&self, request: &Request<'_>) -> Invocation {
        let file = request.scratch.join("prompt.txt");
        // One pass, so that a placeholder inside the prompt stays text.
        let fill = |arg: &String| {
            let parts: Vec<_> =
                arg.split(PROMPT).map(|part| part.replace(PROMPT_FILE, &file.to_string_lossy())).collect();
            parts.join(request.prompt)
        };
        let command = Command::new(&self.program).args(self.args.iter().map(fill));
        let prompt = request.prompt.to_owned().into();
        match (self.mentions(PROMPT), self.mentions(PROMPT_FILE)) {
            (_, true) => Invocation { files: vec![(file, prompt)], command },
            (true, false) => Invocation { files: Vec::new(), command },
            (false, false) => Invocation { files: Vec::new(), command: command.input(prompt) },
        }
    }
}

#[cfg(test)]
mod tests {
    use sandfan_core::{ErrorKind, Stdin};

    use crate::{Agent, Request};

    #[test]
    fn the_prompt_stays_text() {
        let agent = Agent::command(["a", "--task={prompt}", "{prompt_file}"]).unwrap();
        let invocation = agent.invocation(&Request::new("$(x) {prompt_file} {prompt}", "/s".as_ref())).unwrap();
        assert_eq!(invocation.command.get_argv(), ["a", "--task=$(x) {prompt_file} {prompt}", "/s/prompt.txt"]);
        assert_eq!(invocation.files.len(), 1);
    }

    #[test]
    fn a_long_prompt_goes_on_stdin_or_is_refused() {
        let prompt = "a".repeat(150_000);
        let start = |argv: &[&str]| {
            Agent::command(argv.iter().copied()).unwrap().invocation(&Request::new(&prompt, "/".as_ref()))
        };
        assert!(matches!(start(&["a"]).unwrap().command.get_stdin(), Stdin::Bytes(bytes) if bytes.len() == 150_000));
        assert_eq!(start(&["a", "{prompt}"]).unwrap_err().kind(), ErrorKind::TooLarge);
    }
}
