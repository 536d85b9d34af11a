//! `init`, `doctor`, `completions` and `schema`.

use std::io::Write;

use clap::CommandFactory;
use sandfan::doctor::{Finding, Health};
use sandfan::{Config, ConfigBuilder, Context, Error, Project};
use serde_json::json;

use crate::args::Args;
use crate::exit::{self, Exit, Failure};
use crate::hints::hinted;
use crate::output::{Tone, next, note, print, print_json, print_result, write_data};
use crate::project;

pub(super) async fn init(project: &Project, is_dry_run: bool, json: bool) -> Exit {
    let repo = project.repo()?;
    let root = repo.work_tree().ok_or_else(|| Error::invalid("a bare repository has no place for sandfan.toml"))?;
    let path = root.join("sandfan.toml");
    let config = sandfan::starter_config(repo).await?;
    if !is_dry_run {
        let written = std::fs::File::create_new(&path).and_then(|mut file| file.write_all(config.as_bytes()));
        if written.as_ref().is_err_and(|error| error.kind() == std::io::ErrorKind::AlreadyExists) {
            let fix = "`sandfan init --dry-run` prints what a new one would hold";
            return Err(Error::invalid(format!("{} exists, and is left as it is; {fix}", path.display())).into());
        }
        written.context(|| format!("cannot write {}", path.display()))?;
    }
    let document = json!({ "path": path.to_string_lossy(), "config": config, "written": !is_dry_run });
    print_result(json, &document, config.trim_end());
    if !is_dry_run {
        note(Tone::Good, "wrote", path.display().to_string());
        next("sandfan doctor");
    }
    Ok(exit::SUCCESS)
}

pub(super) async fn doctor(provider: Option<&str>, json: bool) -> Exit {
    let folder = project::current_folder().map_err(Failure::usage)?;
    let sources = match project::open().await {
        Ok(project) => project.sources(),
        // What is wrong with the repository becomes a finding.
        Err(_) => project::standard_sources(Config::builder(&folder)),
    };
    let config = project::on_provider(sources, provider).and_then(ConfigBuilder::build);
    let mut findings = sandfan::doctor::examine(folder, config.as_ref().map_err(Error::clone)).await;
    for finding in &mut findings {
        let text = finding.fix.as_mut().unwrap_or(&mut finding.detail);
        *text = hinted(text, finding.hint.as_ref());
    }
    if json {
        print_json(&json!({ "checks": findings }));
    } else {
        show(&findings);
    }
    exit::success_if(findings.iter().all(|finding| finding.status != Health::Failed))
}

fn show(findings: &[Finding]) {
    let width = findings.iter().map(|finding| finding.name.len()).max().unwrap_or(0);
    for Finding { name, status, detail, fix, .. } in findings {
        print(format!("{status:<7}  {name:<width$}  {}", sandfan::text::one_line(detail, 2000)));
        // What nobody has asked for gets one line.
        if let Some(fix) = fix
            && *status != Health::Unused
        {
            print(format!("{:<7}  {:<width$}  fix: {fix}", "", ""));
        }
    }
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
