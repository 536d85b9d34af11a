//! `run`.

use std::ffi::OsString;
use std::io::Read;
use std::path::Path;

use sandfan::agents::Limits;
use sandfan::runner::{Plan, PlannedTask, Run, RunControl, Runner, Task, TaskState, TaskStatus};
use sandfan::{Cancel, ConfigBuilder, Context, Error, Project, Repo, Result};

use crate::exit::{self, Exit, Failure};
use crate::hints::explain;
use crate::output::{Tone, note, print, print_json, print_table, warn};
use crate::signals::{Interrupts, give_up};
use crate::{args, background, display, project};

pub(super) async fn run(project: &Project, args: args::Run, json: bool) -> Exit {
    if std::env::var_os("SANDFAN_RUN").is_some_and(|run| !run.is_empty()) && !args.nested && !args.dry_run {
        let risk = "this is inside a task (SANDFAN_RUN is set), where runs could multiply without end";
        return Err(Error::invalid(format!("{risk}; if one is meant, add --nested")).into());
    }
    let (runner, plan) = load(project, &args).map_err(Failure::usage)?;
    if args.dry_run {
        for rev in [args.base.base.as_deref().unwrap_or("HEAD")].into_iter().chain(args.against.as_deref()) {
            project.repo()?.resolve(rev).await.map_err(Failure::usage)?;
        }
        preview(runner.preview(&plan), json);
        return Ok(exit::SUCCESS);
    }

    let mut interrupts = Interrupts::catch()?;
    let run = tokio::select! {
        started = runner.start(plan) => started.map_err(Failure::usage)?,
        _ = interrupts.next() => return Ok(exit::INTERRUPTED),
    };
    let is_good = |task: &TaskState| task.status == TaskStatus::Succeeded && (args.keep || task.workspace.is_none());
    attend(run, interrupts, args.detach, json, is_good).await
}

/// Stays with a run until it ends. It has gone well if each task `is_good`.
pub(super) async fn attend(
    mut run: Run,
    interrupts: Interrupts,
    detach: bool,
    json: bool,
    is_good: impl Fn(&TaskState) -> bool,
) -> Exit {
    let stored = run.stored().clone();
    let interrupted = Cancel::new();
    // In a task of its own, this works while the display is stuck on a full pipe.
    let stopping = tokio::spawn(stop_on_interrupt(interrupts, run.control(), interrupted.clone()));
    let state = if detach {
        display::first_notices(&mut run);
        if json {
            display::print_state(&stored, &run.control().state())
        } else {
            print(stored.id())
        }
        background::leave().unwrap_or_else(|error| warn(explain(&error)));
        run.wait().await
    } else {
        let state = display::watch(run).await;
        display::summarise(&stored, &state, json);
        state
    };
    // It holds the providers, which clean up when they are dropped.
    stopping.abort();
    stopping.await.ok();
    if interrupted.is_cancelled() { Ok(exit::INTERRUPTED) } else { exit::success_if(state.tasks.iter().all(is_good)) }
}

fn load(project: &Project, args: &args::Run) -> Result<(Runner, Plan)> {
    let repo = project.repo()?;
    let sources = with_limits(project::on_provider(project.sources(), args.provider.as_deref())?, &args.limits);
    let fix = "for prompts add `--agent claude`, and for commands `--shell`";
    let (sources, plan_file) = match &args.work[..] {
        _ if args.shell || args.agent.is_some() => (sources.typed_in(folder_in(repo)?), None),
        [name] if name == "-" => (sources.reader("<stdin>", std::io::stdin())?, None),
        [path] if Path::new(path).exists() => (sources.file(path)?, std::fs::canonicalize(path).ok()),
        [path] => return Err(Error::invalid(format!("there is no plan file {path:?}; {fix}"))),
        _ => return Err(Error::invalid(format!("a run takes one plan file; {fix}"))),
    };
    let config = sources.build()?;
    let mut runner = with_flags(project.runner(&config)?, args);
    if let Some(path) = plan_file.filter(|path| path.is_file()) {
        runner = runner.source(path);
    }

    let is_plan_file = |word: &OsString| word.as_encoded_bytes().ends_with(b".toml") && Path::new(word).is_file();
    if args.agent.is_some() && args.work.iter().any(is_plan_file) {
        return Err(Error::invalid("--agent takes prompts, not a plan file; in a plan, set `agent` under [defaults]"));
    }
    let plan = match &args.agent {
        Some(agent) => config.plan_for_prompts(&runner, agent, &typed_texts(&args.work)?)?,
        None if args.shell => config.plan_for_commands(&runner, &typed_texts(&args.work)?)?,
        None => config.plan(&runner)?,
    };
    Ok((runner, plan))
}

/// The current folder, from the root of the repository. It is empty outside the checkout.
fn folder_in(repo: &Repo) -> Result<String> {
    let current = project::current_folder()?;
    let inside = repo.work_tree().and_then(|root| current.strip_prefix(root).ok()).unwrap_or(Path::new(""));
    let not_text = format!("the name of the folder {} is not UTF-8: type this at the root", inside.display());
    inside.to_str().map(Into::into).ok_or_else(|| Error::invalid(not_text))
}

/// Reads a prompt, a command or a message. As in a plan file, a carriage return is not part of the text.
pub(super) fn read_stdin() -> Result<String> {
    let mut bytes = Vec::new();
    let mut stdin = std::io::stdin().take(Task::MAX_PROMPT_BYTES as u64 + 1);
    if stdin.read_to_end(&mut bytes).context(|| "cannot read stdin")? > Task::MAX_PROMPT_BYTES {
        return Err(Error::invalid("stdin is past the limit of 16 MiB"));
    }
    Ok(sandfan::text::decode("<stdin>", &bytes)?.replace("\r\n", "\n"))
}

/// The prompts or commands, of which one may come from stdin.
fn typed_texts(words: &[OsString]) -> Result<Vec<String>> {
    if words.iter().filter(|word| *word == "-").count() > 1 {
        return Err(Error::invalid("stdin can be read only once: give `-` once"));
    }
    let text = |word: &OsString| match word.to_str() {
        Some("-") => read_stdin(),
        Some(text) => Ok(text.to_owned()),
        None => Err(Error::invalid(format!("{word:?} is not UTF-8"))),
    };
    words.iter().map(text).collect()
}

fn with_limits(mut sources: ConfigBuilder, flags: &args::Limits) -> ConfigBuilder {
    let mut limits = Limits::default();
    limits.model = flags.model.clone();
    limits.max_turns = flags.max_turns.map(Into::into);
    if let Some(tools) = &flags.tools {
        limits.tools = Some(tools.iter().map(|tool| tool.trim().to_owned()).filter(|tool| !tool.is_empty()).collect());
    }
    if let Some(limit) = flags.timeout {
        sources = sources.timeout(limit);
    }
    if let Some(limit) = flags.idle_timeout {
        sources = sources.idle_timeout(limit);
    }
    sources.limits(limits)
}

fn with_flags(mut runner: Runner, args: &args::Run) -> Runner {
    if let Some(rev) = &args.against {
        runner = runner.against(rev);
    }
    if let Some(dollars) = args.limits.max_cost {
        runner = runner.max_cost(dollars);
    }
    if let Some(jobs) = args.jobs {
        runner = runner.parallel(jobs.get());
    }
    if let Some(rev) = &args.base.base {
        runner = runner.base(rev);
    } else if args.base.dirty {
        runner = runner.dirty();
    }
    runner.fail_fast(args.fail_fast).keep(args.keep)
}

fn preview(mut tasks: Vec<PlannedTask>, json: bool) {
    if json {
        return print_json(&serde_json::json!({ "run": null, "tasks": tasks }));
    }
    tasks.sort_by_key(|task| task.stage);
    let row = |task: PlannedTask| {
        let route = [vec![task.provider], task.fallback].concat().join(", then ");
        [task.stage.to_string(), task.id, task.agent, task.waits_for.join(", "), route, task.why]
    };
    print_table(["STAGE", "TASK", "AGENT", "WAITS FOR", "PROVIDER", "WHY"], tasks.into_iter().map(row));
}

async fn stop_on_interrupt(mut interrupts: Interrupts, run: RunControl, interrupted: Cancel) {
    let say = |text: &'static str| drop(tokio::task::spawn_blocking(move || note(Tone::Warning, "interrupted:", text)));
    interrupts.next().await;
    interrupted.cancel();
    run.cancel();
    say("stopping the tasks and saving their work; Ctrl-C again kills them");
    // Only Ctrl-C goes further: a terminal that closes, or a supervisor, may signal more than once.
    while interrupts.next().await != sandfan::Signal::Interrupt {}
    run.kill();
    say("killing the tasks and saving their work; Ctrl-C again gives up on saving");
    while interrupts.next().await != sandfan::Signal::Interrupt {}
    give_up();
}
