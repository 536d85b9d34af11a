//! `init`, `doctor`, `completions` and `schema`.

use std::io::Write;

use clap::CommandFactory;
use sandfan::doctor::{Finding, Health};
use sandfan::{ConfigBuilder, Context, Error};
use serde_json::json;

use crate::args::Args;
use crate::exit::{self, Exit};
use crate::output::{Tone, note, print, print_json, write_data};
use crate::project;

pub(super) async fn init(is_dry_run: bool, json: bool) -> Exit {
    let repo = project::repo().await?;
    let path = repo
        .work_tree()
        .ok_or_else(|| Error::invalid("a bare repository has no place for sandfan.toml"))?
        .join("sandfan.toml");
    let config = sandfan::starter_config(&repo).await?;
    if !is_dry_run {
        let written = std::fs::File::create_new(&path).and_then(|mut file| file.write_all(config.as_bytes()));
        if written.as_ref().is_err_and(|error| error.kind() == std::io::ErrorKind::AlreadyExists) {
            let fix = "`sandfan init --dry-run` prints what a new one would hold";
            return Err(Error::invalid(format!("{} exists, and is left as it is; {fix}", path.display())).into());
        }
        written.context(|| format!("cannot write {}", path.display()))?;
    }
    match json {
        true => print_json(&json!({ "path": path.to_string_lossy(), "config": config, "written": !is_dry_run })),
        false => print(config.trim_end()),
    }
    if !is_dry_run {
        note(Tone::Good, "wrote", path.display().to_string());
        note(Tone::Plain, "next:", "sandfan doctor");
    }
    Ok(exit::SUCCESS)
}

pub(super) async fn doctor(provider: Option<String>, json: bool) -> Exit {
    let repo = project::repo_if_any().await.ok().flatten();
    let config = project::sources(repo.as_ref(), provider).and_then(ConfigBuilder::build);
    let findings = sandfan::doctor::examine(project::current_folder()?, config.as_ref().map_err(Error::clone)).await;
    let width = findings.iter().map(|finding| finding.name.len()).max().unwrap_or(0);
    let show = |Finding { name, status, detail, fix, .. }: &Finding| {
        print(format!("{status:<7}  {name:<width$}  {}", sandfan::text::one_line(detail, 2000)));
        // What nobody has asked for gets one line.
        fix.iter()
            .filter(|_| *status != Health::Unused)
            .for_each(|fix| print(format!("{:<7}  {:<width$}  fix: {fix}", "", "")));
    };
    match json {
        true => print_json(&json!({ "checks": findings })),
        false => findings.iter().for_each(show),
    }
    Ok(if findings.iter().any(|finding| finding.status == Health::Failed) { exit::FAILED } else { exit::SUCCESS })
}

pub(super) fn completions(shell: clap_complete::Shell) -> Exit {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Args::command(), "sandfan", &mut script);
    write_data(&mut std::io::stdout(), &script)?;
    Ok(exit::SUCCESS)
}

pub(super) fn schema() -> Exit {
    write_data(&mut std::io::stdout(), (project::registry().json_schema() + "\n").as_bytes())?;
    Ok(exit::SUCCESS)
}
