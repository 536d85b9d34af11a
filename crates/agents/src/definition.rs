//! An agent as `.claude/agents/*.md` defines it: YAML between two `---` lines, then its system prompt.

use sandfan_core::text::{one_line, suggest};
use sandfan_core::{Error, Result};
use serde::{Deserialize, Serialize};
use yaml_rust2::{Yaml, YamlLoader};

use crate::Limits;
use crate::adapter::refuse;

const MODES: [&str; 7] = ["default", "manual", "acceptEdits", "auto", "dontAsk", "plan", "bypassPermissions"];
const RESTRICTING: [&str; 5] = ["tools", "disallowedTools", "permissionMode", "maxTurns", "hooks"];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Definition {
    pub(crate) body: String,
    limits: Limits,
    pub(crate) denied: Vec<String>,
    /// `None` leaves the permissions to us.
    pub(crate) mode: Option<String>,
    pub(crate) effort: Option<String>,
    pub(crate) initial_prompt: Option<String>,
    pub(crate) unapplied: Vec<String>,
}

/// `Bash` for `Bash(git diff:*)`.
pub(crate) fn tool_name(tool: &str) -> &str {
    tool.split('(').next().unwrap_or(tool)
}

pub(crate) fn check_tool(tool: &str) -> Result<()> {
    let name = tool_name(tool);
    if name.is_empty()
        || name == "default"
        || !name.chars().all(|char| char.is_ascii_alphanumeric() || "_-*.".contains(char))
    {
        return Err(Error::invalid(format!(
            "{tool:?} is not one tool: write a list, as in [\"Read\", \"Bash(git diff:*)\"]"
        )));
    }
    // These run with no permission, so no rule about their arguments is consulted.
    match name != tool && ["Agent", "Task"].contains(&name) {
        true => refuse(format!("`{tool}` cannot be enforced: write `{name}`, or leave it out")),
        false => Ok(()),
    }
}

/// One top-level field. Each is parsed alone, since many real files have a description that is not valid YAML.
struct Field<'a> {
    key: &'a str,
    line: usize,
    text: String,
}

impl Field<'_> {
    fn fault(&self, problem: &str) -> Error {
        Error::invalid(format!("line {}: `{}` {problem}", self.line, one_line(self.key, 70)))
    }

    fn value(&self) -> Result<Yaml> {
        // Aliases can make a few lines fill the memory.
        let has_alias =
            self.text.split([' ', '[', ',', '\n']).any(|word| word.len() > 1 && word.starts_with('&') && word != "&&");
        let parsed = (!has_alias).then(|| YamlLoader::load_from_str(&self.text).ok()).flatten();
        parsed
            .and_then(|documents| Some(documents.first()?[self.key].clone()))
            .ok_or_else(|| self.fault("is not plain YAML: put its value in quotes"))
    }

    fn string(&self) -> Result<String> {
        self.value()?.into_string().ok_or_else(|| self.fault("must be text"))
    }

    /// A YAML list, or names with commas between them.
    fn tools(&self) -> Result<Vec<String>> {
        let mut depth = 0u32;
        let mut is_gap = |char: char| {
            depth = if char == ')' { depth.saturating_sub(1) } else { depth + u32::from(char == '(') };
            depth == 0 && (char == ',' || char.is_whitespace())
        };
        let texts = match self.value()? {
            Yaml::Array(items) => items.into_iter().map(Yaml::into_string).collect::<Option<Vec<_>>>(),
            Yaml::Null => Some(Vec::new()),
            other => other.into_string().map(|text| vec![text]),
        };
        let joined = texts.ok_or_else(|| self.fault("must be a list of tools"))?.join(",");
        Ok(joined.split(&mut is_gap).filter(|tool| !tool.is_empty()).map(Into::into).collect())
    }
}

impl Definition {
    pub(crate) fn parse(text: &str) -> Option<(String, Result<Self>)> {
        let mut lines =
            text.trim_start_matches('\u{feff}').lines().enumerate().skip_while(|(_, line)| line.trim().is_empty());
        lines.next().filter(|(_, line)| line.trim_end() == "---")?;
        let (mut fields, mut is_closed) = (Vec::<Field>::new(), false);
        for (index, line) in lines.by_ref() {
            is_closed = line.trim_end() == "---";
            match line.split_once(':').filter(|_| !line.starts_with([' ', '\t', '-', '#'])) {
                _ if is_closed => break,
                Some((key, _)) => fields.push(Field {
                    key: key.trim().trim_matches(['"', '\'']),
                    line: index + 1,
                    text: format!("{line}\n"),
                }),
                None => fields.last_mut().into_iter().for_each(|field| field.text += &format!("{line}\n")),
            }
        }
        let name = fields.iter().find(|field| field.key == "name")?.string().ok()?;
        let body = Vec::from_iter(lines.map(|(_, line)| line)).join("\n").trim().to_owned();
        let unclosed = || Error::invalid("its fields have no `---` line after them");
        Some((name, if is_closed { Self::from_fields(&fields, body) } else { Err(unclosed()) }))
    }

    fn from_fields(fields: &[Field], body: String) -> Result<Self> {
        let mut definition = Self { body, ..Self::default() };
        let mut seen = std::collections::HashSet::new();
        for field in fields {
            if !seen.insert(field.key) {
                return Err(field.fault("comes twice: keep one"));
            }
            definition.take(field)?;
        }
        Ok(definition)
    }

    fn take(&mut self, field: &Field) -> Result<()> {
        match field.key {
            "tools" if field.text.trim_end().ends_with(": *") || field.value()?.is_null() => {}
            "tools" => {
                let tools = field.tools()?;
                tools
                    .iter()
                    .try_for_each(|tool| check_tool(tool))
                    .map_err(|error| field.fault(&format!("is refused: {}", error.message())))?;
                self.limits.tools = Some(tools).filter(|tools| tools != &["*"]);
            }
            "disallowedTools" => self.denied = field.tools()?,
            "model" => self.limits.model = Some(field.string()?).filter(|model| model != "inherit"),
            "effort" => self.effort = Some(field.string()?),
            "initialPrompt" => self.initial_prompt = Some(field.string()?),
            "maxTurns" => {
                let value = field.value()?;
                let turns =
                    value.as_i64().or_else(|| value.as_str()?.parse().ok()).and_then(|turns| turns.try_into().ok());
                self.limits.max_turns = Some(
                    turns.filter(|&turns| turns > 0).ok_or_else(|| field.fault("must be a whole number from 1 up"))?,
                );
            }
            "permissionMode" => match field.string()?.as_str() {
                "bypassPermissions" => {}
                mode if MODES.contains(&mode) => {
                    self.mode = Some(if mode == "default" { "manual" } else { mode }.into())
                }
                mode => return Err(field.fault(&format!("is unknown; {}", suggest(mode, MODES)))),
            },
            "hooks" => {
                return refuse(
                    field
                        .fault("may restrict the agent, and cannot be applied: move them to .claude/settings.json")
                        .message()
                        .into(),
                );
            }
            "name" | "description" | "color" | "background" | "isolation" => {}
            key => {
                // A misspelt restriction must not pass for a field that we do not know.
                let fold =
                    |key: &str| key.replace(['-', '_'], "").to_lowercase().trim_start_matches("allowed").to_owned();
                let folded = fold(&one_line(key, 70));
                let is_meant = |known: &&str| strsim::damerau_levenshtein(&fold(known), &folded) <= 1 + known.len() / 8;
                if let Some(meant) = RESTRICTING.into_iter().find(is_meant) {
                    return Err(field.fault(&format!("would be ignored: write `{meant}`")));
                }
                self.unapplied.push(one_line(key, 70));
            }
        }
        Ok(())
    }

    /// A task may take tools away, but not add any.
    pub(crate) fn check_within(&self, limits: &Limits) -> Result<()> {
        let Some((asked, own)) = limits.tools.as_ref().zip(self.limits.tools.as_ref()) else { return Ok(()) };
        match asked.iter().find(|tool| !own.iter().any(|own| own == *tool || own == tool_name(tool))) {
            Some(tool) => {
                Err(Error::invalid(format!("its agent's definition does not allow `{tool}`: take it out of `tools`")))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn narrow(&self, asked: &Limits) -> Limits {
        let own = self.limits.clone();
        let max_turns = asked.max_turns.into_iter().chain(own.max_turns).min();
        Limits {
            model: asked.model.clone().or(own.model),
            tools: asked.tools.clone().or(own.tools),
            max_turns,
            max_cost: asked.max_cost,
        }
    }

    pub(crate) fn allows_shell(&self) -> bool {
        self.mode.as_deref() != Some("plan") && self.denied.iter().all(|tool| tool != "Bash")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(fields: &str) -> Result<Definition> {
        Definition::parse(&format!("---\nname: lens\ndescription: Use when: anything\n{fields}\n---\n\nBe strict.\n"))
            .unwrap()
            .1
    }

    #[test]
    fn tools_are_the_same_however_they_are_written() {
        for form in [
            "Read, Bash(git log:*)",
            "[Read, 'Bash(git log:*)']",
            "\n  - Read\n  - Bash(git log:*) # why",
            "\n- Read\r\n- Bash(git log:*)\r",
            ">\n  Read,\n  Bash(git log:*)",
        ] {
            let definition = parse(&format!("tools: {form}\ncolor: red")).unwrap();
            assert_eq!(
                (definition.limits.tools.unwrap().join("|"), definition.body),
                ("Read|Bash(git log:*)".into(), "Be strict.".into()),
                "{form}"
            );
        }
        assert_eq!(parse("tools: []").unwrap().limits.tools, Some(vec![]));
        assert_eq!(parse("tools: *").unwrap().limits.tools, None);
    }

    #[test]
    fn a_restriction_is_never_passed_over() {
        let cases = [
            "hooks:\n  PreToolUse: []",
            "tools: Agent(helper)",
            "tools: [Read",
            "tools: 7",
            "maxTurns: few",
            "maxTurns: 0",
            "permissionMode: careful",
            "max_turns: 3",
            "maxTurn: 3",
            "tool: Read",
            "disalowedTools: Bash",
            "allowed-tools: Read",
            "disallowed-tools: Bash",
            "tools: &a [Read]",
        ];
        for fields in cases {
            assert!(parse(fields).unwrap_err().message().starts_with("line 4: "), "{fields}");
        }
        assert!(parse("tools: Read\ntools: Bash").is_err() && Definition::parse("# Notes").is_none());
    }
}
