//! An agent as `.claude/agents/*.md` defines it: YAML between two `---` lines, then its system prompt.

use std::collections::HashMap;

use sandfan_core::text::{one_line, suggest};
use sandfan_core::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use yaml_rust2::scanner::{Scanner, TokenType};
use yaml_rust2::{Yaml, YamlLoader};

use crate::Limits;
use crate::adapter::unsupported;

const MODES: [&str; 7] = ["default", "manual", "acceptEdits", "auto", "dontAsk", "plan", "bypassPermissions"];
const MAIN_TOOLS: [&str; 11] =
    ["Agent", "Bash", "Edit", "Glob", "Grep", "NotebookEdit", "Read", "Task", "WebFetch", "WebSearch", "Write"];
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
    /// As the key `hooks` of Claude Code's settings.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) hooks: Option<Value>,
    pub(crate) unapplied: Vec<String>,
}

/// `Bash` for `Bash(git diff:*)`.
pub(crate) fn tool_name(tool: &str) -> &str {
    tool.split('(').next().unwrap_or(tool)
}

/// Whether Claude Code could have such a tool. On its command line, `default` stands for them all.
fn is_tool(tool: &str) -> bool {
    let name = tool_name(tool);
    !["", "default"].contains(&name) && name.chars().all(|char| char.is_ascii_alphanumeric() || "_-*.".contains(char))
}

pub(crate) fn check_tool(tool: &str) -> Result<()> {
    let name = tool_name(tool);
    if !is_tool(tool) {
        return Err(Error::invalid(format!(
            "{tool:?} is not one tool: write a list, as in [\"Read\", \"Bash(git diff:*)\"]"
        )));
    }
    // These run with no permission, so no rule about their arguments is consulted.
    if name != tool && ["Agent", "Task"].contains(&name) {
        return Err(unsupported(format!("`{tool}` cannot be enforced: write `{name}`, or leave it out")));
    }
    Ok(())
}

fn to_json(yaml: Yaml) -> Option<Value> {
    Some(match yaml {
        Yaml::Null => Value::Null,
        Yaml::Boolean(value) => value.into(),
        Yaml::Integer(number) => number.into(),
        Yaml::Real(_) => yaml.as_f64()?.into(),
        Yaml::String(text) => text.into(),
        Yaml::Array(items) => items.into_iter().map(to_json).collect::<Option<_>>()?,
        Yaml::Hash(pairs) => {
            pairs.into_iter().map(|(key, value)| Some((key.into_string()?, to_json(value)?))).collect::<Option<_>>()?
        }
        Yaml::Alias(_) | Yaml::BadValue => return None,
    })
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

    /// As in Claude Code, tabs may indent, and one line that is not valid YAML is text.
    fn value(&self) -> Result<Yaml> {
        let untabbed = |line: &str| {
            let rest = line.trim_start_matches('\t');
            format!("{}{rest}\n", "  ".repeat(line.len() - rest.len()))
        };
        let text: String = self.text.lines().map(untabbed).collect();
        // Aliases can make a few lines fill the memory.
        let has_anchor = Scanner::new(text.chars()).any(|token| matches!(token.1, TokenType::Anchor(_)));
        let parsed = || Some(YamlLoader::load_from_str(&text).ok()?.first()?.as_hash()?.values().next()?.clone());
        let as_text = || {
            let line = text.split_once(':')?.1.trim();
            (!line.contains('\n')).then(|| Yaml::String(line.into()))
        };
        let value = if has_anchor { None } else { parsed().or_else(as_text) };
        value.ok_or_else(|| self.fault("is not plain YAML: put its value in quotes"))
    }

    fn is_blank(&self) -> bool {
        match self.value() {
            Ok(Yaml::Null) => true,
            Ok(Yaml::String(text)) => text.trim().is_empty(),
            Ok(Yaml::Array(items)) => items.is_empty(),
            Ok(Yaml::Hash(pairs)) => pairs.is_empty(),
            _ => false,
        }
    }

    fn string(&self) -> Result<String> {
        match self.value()? {
            Yaml::String(text) => Ok(text),
            Yaml::Integer(number) => Ok(number.to_string()),
            _ => Err(self.fault("must be text: put it in quotes")),
        }
    }

    fn count(&self) -> Result<u32> {
        let value = self.value()?;
        let number = value.as_i64().or_else(|| value.as_str()?.parse().ok());
        match number.map(u32::try_from) {
            Some(Ok(count @ 1..)) => Ok(count),
            _ => Err(self.fault("must be a whole number from 1 up")),
        }
    }

    /// Claude Code passes over settings that are malformed, and a hook may be what restricts the agent.
    fn hooks(&self) -> Result<Value> {
        let is_list_of = |value: &Value, is_item: &dyn Fn(&Value) -> bool| {
            value.as_array().is_some_and(|items| items.iter().all(is_item))
        };
        let is_hook =
            |hook: &Value| hook["type"].is_string() && (hook["type"] != "command" || hook["command"].is_string());
        let is_group = |group: &Value| is_list_of(&group["hooks"], &is_hook);
        let is_whole = |hooks: &Value| {
            hooks.as_object().is_some_and(|events| events.values().all(|groups| is_list_of(groups, &is_group)))
        };
        let shape = "must give each event a list, as in `PreToolUse: [{matcher: Bash, hooks: [{type: command, command: ./check}]}]`";
        to_json(self.value()?).filter(is_whole).ok_or_else(|| self.fault(shape))
    }

    /// Claude Code takes the whole tool away, whatever pattern follows its name. A misspelt name would deny nothing.
    fn denied_tools(&self) -> Result<Vec<String>> {
        let names = Vec::from_iter(self.tools()?.iter().map(|tool| tool_name(tool).to_owned()));
        for name in names.iter().filter(|name| !MAIN_TOOLS.contains(&name.as_str())) {
            let shown = one_line(name, 70);
            let is_meant = |tool: &&str| strsim::damerau_levenshtein(&tool.to_lowercase(), &shown.to_lowercase()) <= 1;
            if let Some(meant) = MAIN_TOOLS.into_iter().find(is_meant) {
                return Err(self.fault(&format!("has `{shown}`, which denies nothing: write `{meant}`")));
            }
        }
        Ok(names)
    }

    /// A YAML list, or names with commas between them.
    fn tools(&self) -> Result<Vec<String>> {
        // Commas and spaces inside a tool's pattern, as in `Bash(git log:*)`, separate nothing.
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
        // A damaged list of denied tools must not come to deny less.
        if joined.starts_with(['[', '"', '\'']) {
            return Err(self.fault("has a bracket or a quote out of place: write it as in `Read, Grep`"));
        }
        Ok(joined.split(&mut is_gap).filter(|tool| !tool.is_empty()).map(Into::into).collect())
    }
}

impl Definition {
    pub(crate) fn parse(text: &str) -> Option<(String, Result<Self>)> {
        let mut lines = text.lines().enumerate().skip_while(|(_, line)| line.trim().is_empty());
        lines.next().filter(|(_, line)| line.trim_end() == "---")?;
        let mut fields: Vec<Field> = Vec::new();
        let mut is_closed = false;
        for (index, line) in lines.by_ref() {
            if line.trim_end() == "---" {
                is_closed = true;
                break;
            }
            let text = format!("{line}\n");
            if let Some((key, _)) = line.split_once(':')
                && !line.starts_with([' ', '\t', '-', '#'])
            {
                fields.push(Field { key: key.trim().trim_matches(['"', '\'']), line: index + 1, text });
            } else if let Some(field) = fields.last_mut() {
                field.text += &text;
            }
        }
        let name = fields.iter().rfind(|field| field.key == "name")?.string().ok()?.trim().to_owned();
        let body = Vec::from_iter(lines.map(|(_, line)| line)).join("\n").trim().to_owned();
        let unclosed = || Error::invalid("its fields have no `---` line after them");
        Some((name, if is_closed { Self::from_fields(&fields, body) } else { Err(unclosed()) }))
    }

    fn from_fields(fields: &[Field], body: String) -> Result<Self> {
        let mut definition = Self { body, ..Self::default() };
        // Of two fields with one key, the last counts.
        let last: HashMap<_, _> = fields.iter().map(|field| (field.key, field.line)).collect();
        for field in fields.iter().filter(|field| last[field.key] == field.line) {
            definition.take(field)?;
        }
        Ok(definition)
    }

    fn take(&mut self, field: &Field) -> Result<()> {
        match field.key {
            "tools" => self.take_tools(field)?,
            _ if field.is_blank() => {}
            "disallowedTools" => self.denied = field.denied_tools()?,
            "model" => self.limits.model = Some(field.string()?).filter(|model| !model.eq_ignore_ascii_case("inherit")),
            "effort" => self.effort = Some(field.string()?),
            "initialPrompt" => self.initial_prompt = Some(field.string()?),
            "maxTurns" => self.limits.max_turns = Some(field.count()?),
            "permissionMode" => match field.string()?.as_str() {
                "bypassPermissions" => {}
                "default" => self.mode = Some("manual".into()),
                mode if MODES.contains(&mode) => self.mode = Some(mode.into()),
                mode => return Err(field.fault(&format!("is unknown; {}", suggest(mode, MODES)))),
            },
            "hooks" => self.hooks = Some(field.hooks()?),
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

    /// An empty list allows no tool. Files that are shared with other products also name the tools of those.
    fn take_tools(&mut self, field: &Field) -> Result<()> {
        let listed = field.tools()?;
        if listed.iter().any(|tool| tool == "*") {
            return Ok(());
        }
        let (tools, foreign): (Vec<_>, Vec<_>) = listed.into_iter().partition(|tool| is_tool(tool));
        if tools.is_empty() && !foreign.is_empty() {
            return Err(field.fault("names no tool of Claude Code: add some, as in `Read, Grep`"));
        }
        for tool in &tools {
            check_tool(tool).map_err(|error| field.fault(&format!("is refused: {}", error.message())))?;
        }
        self.unapplied.extend(foreign.iter().map(|tool| format!("{} in tools", one_line(tool, 70))));
        self.limits.tools = Some(tools);
        Ok(())
    }

    /// A task may take tools away, but not add any.
    pub(crate) fn check_within(&self, limits: &Limits) -> Result<()> {
        let (Some(asked), Some(own)) = (&limits.tools, &self.limits.tools) else { return Ok(()) };
        for tool in asked {
            if !own.iter().any(|own| own == tool || own == tool_name(tool)) {
                let message = format!("its agent's definition does not allow `{tool}`: take it out of `tools`");
                return Err(Error::invalid(message));
            }
        }
        Ok(())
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
            "\n\t- Read\n\t- Bash(git log:*)",
            "Edit\ntools:Read, Bash(git log:*)",
            "['Read', 'editor/open', 'tracker/*', 'library:find', default, 'Bash(git log:*)']",
            ">\n  Read,\n  Bash(git log:*)",
        ] {
            let definition = parse(&format!("tools: {form}\ncolor: red")).unwrap();
            assert_eq!(
                (definition.limits.tools.unwrap().join("|"), definition.body),
                ("Read|Bash(git log:*)".into(), "Be strict.".into()),
                "{form}"
            );
        }
        for none in ["tools: []", "tools:", "tools: ''"] {
            assert_eq!(parse(none).unwrap().limits.tools, Some(vec![]), "{none}");
        }
        for all in ["tools: *", "tools: '*'", "tools: *, Read", "tools: Read, *"] {
            assert_eq!(parse(all).unwrap().limits.tools, None, "{all}");
        }
    }

    #[test]
    fn blank_fields_and_loose_text_are_accepted() {
        let definition = parse("model:\nmaxTurns:\nhooks: {}\neffort: 3\ninitialPrompt: First: read R&D &c").unwrap();
        let (effort, initial_prompt) = (Some("3".into()), Some("First: read R&D &c".into()));
        assert_eq!(definition, Definition { body: "Be strict.".into(), effort, initial_prompt, ..Default::default() });
        for name in ["[draft] one", "@me", "QA (web) & more"] {
            assert_eq!(Definition::parse(&format!("---\nname: {name}\n---\n")).unwrap().0, name);
        }
    }

    #[test]
    fn a_restriction_is_never_passed_over() {
        let cases = [
            "hooks:\n  PreToolUse: ./check",
            "disallowedTools: bash",
            "disallowedTools: Read, Wirte",
            "tools: Agent(helper)",
            "tools: [Read",
            "disallowedTools: [Bash",
            "tools: 7",
            "tools: editor/open",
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
        assert!(Definition::parse("# Notes").is_none());
    }
}
