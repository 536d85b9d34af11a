use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use sandfan_core::{
    AnyWorkspace, Chunk, Command, DiffOptions, ErrorKind, ExitStatus, Job, JobEnd, JobEvent, JobId, Offsets, Provider,
    Workspace, random_token,
};

use sandfan_process::reports;

use super::helpers::{FOREVER, kind, living, paths, pattern, read_until, scratch_word, sh};
use super::stop::stubborn_tree;
use super::{Outcome, Stop};
use crate::context::Cx;

checks![
    output_and_status_can_be_read_any_number_of_times,
    reading_resumes_at_any_offset,
    a_job_outlives_its_handles_and_its_reader,
    starting_one_id_many_times_runs_it_once,
    a_refused_job_leaves_its_id_free,
    each_message_arrives_once_and_in_order,
    input_ends_by_itself_after_the_last_line,
    a_job_enforces_its_own_timeout,
    a_long_timeout_does_not_delay_the_end,
    stop_ends_the_whole_tree,
    stop_gives_time_to_clean_up,
    stop_straight_after_start_is_not_missed,
    a_background_child_does_not_delay_the_end,
    reopening_stdout_loses_nothing,
    a_job_can_be_interrupted_and_has_no_stray_descriptor,
    a_job_that_dies_without_a_status_is_lost_and_not_rerun,
    each_report_arrives_once_and_in_order: 1,
    a_save_stops_its_own_job_first_and_no_other: 1,
];

fn new_id() -> Outcome<JobId> {
    Ok(random_token(6).parse()?)
}

async fn start(workspace: &AnyWorkspace, command: &Command) -> Outcome<Job> {
    Ok(run(workspace, &new_id()?, command).await?)
}

/// Starts a job on a connection that also follows it, and drops that connection.
async fn run(workspace: &AnyWorkspace, id: &JobId, command: &Command) -> sandfan_core::Result<Job> {
    Ok(workspace.jobs().run(id, command, Offsets::default(), 0).await?.0)
}

struct Followed {
    stdout: Vec<u8>,
    stderr: Vec<u8>,
    end: JobEnd,
}

impl Followed {
    fn status(&self) -> Outcome<ExitStatus> {
        match self.end {
            JobEnd::Exited(status) => Ok(status),
            other => Err(Stop::failed(format!("the job ended as {other:?}"))),
        }
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }
}

async fn follow(job: &Job, from: Offsets) -> Outcome<Followed> {
    let (mut stdout, mut stderr, mut events) = (Vec::new(), Vec::new(), job.follow(from));
    loop {
        match events.try_next().await? {
            Some(JobEvent::Output(Chunk::Stdout(bytes))) => stdout.extend(bytes),
            Some(JobEvent::Output(Chunk::Stderr(bytes))) => stderr.extend(bytes),
            Some(JobEvent::End(end)) => {
                ensure!(events.next().await.is_none(), "an event came after the end");
                return Ok(Followed { stdout, stderr, end });
            }
            other => return Err(Stop::failed(format!("the job's events gave {other:?} before the end"))),
        }
    }
}

async fn follow_all(job: &Job) -> Outcome<Followed> {
    follow(job, Offsets::default()).await
}

async fn follow_until(job: &Job, wanted: &str) -> Outcome<String> {
    let output = |event| async move { Ok(if let JobEvent::Output(chunk) = event { Some(chunk) } else { None }) };
    read_until(&mut job.follow(Offsets::default()).try_filter_map(output).boxed(), wanted).await
}

async fn output_and_status_can_be_read_any_number_of_times(cx: Cx) -> Outcome {
    let script = r#"printf %s "$VALUE" "$0"; cat main.rs; printf 'err\377' >&2; exit 4"#;
    let job =
        start(&cx.shared().await?, &Command::shell(script).arg("'arg'").env("VALUE", "$value").cwd("src")).await?;
    for _ in 0..2 {
        let followed = follow_all(&job).await?;
        ensure_eq!((followed.text(), &followed.stderr[..]), ("$value'arg'fn main() {}\n".into(), &b"err\xff"[..]));
        ensure_eq!((followed.status()?.code(), job.wait().await?), (4, followed.end));
    }
    Ok(())
}

async fn reading_resumes_at_any_offset(cx: Cx) -> Outcome {
    let input = pattern(2_000_000);
    let job =
        start(&cx.shared().await?, &Command::shell("cat; sleep 1; printf abcdef >&2").input(input.clone())).await?;
    for offset in [0, 1, 1_234_567, input.len()] {
        let followed = follow(&job, Offsets { stdout: offset as u64, stderr: 4 }).await?;
        ensure!(followed.stdout == input[offset..], "from {offset}, {} wrong bytes came", followed.stdout.len());
        ensure_eq!(followed.stderr, b"ef");
    }
    Ok(())
}

async fn a_job_outlives_its_handles_and_its_reader(cx: Cx) -> Outcome {
    let (workspace, id) = (cx.shared().await?, new_id()?);
    let script = Command::shell(r#"echo one; read -r word; echo "$word""#).piped_stdin();
    follow_until(&workspace.jobs().start(&id, &script).await?, "one\n").await?;
    let job = cx.provider().attach(workspace.id()).await?.jobs().attach(&id);
    let (rest, ()) =
        tokio::try_join!(follow(&job, Offsets { stdout: 4, stderr: 0 }), async { Ok(job.send(0, "two\n").await?) })?;
    ensure_eq!((rest.text(), rest.status()?.code()), ("two\n".into(), 0));
    Ok(())
}

async fn starting_one_id_many_times_runs_it_once(cx: Cx) -> Outcome {
    let (workspace, id) = (cx.shared().await?, new_id()?);
    let tally = scratch_word(&workspace);
    let command = Command::shell(format!("echo ran >>{tally}"));
    let jobs = futures::future::try_join_all((0..6).map(|_| run(&workspace, &id, &command))).await?;
    futures::future::try_join_all(jobs.iter().map(Job::wait)).await?;
    workspace.jobs().start(&id, &command).await?.wait().await?;
    ensure_eq!(sh(&workspace, format!("cat {tally}")).await?, "ran");
    Ok(())
}

async fn a_refused_job_leaves_its_id_free(cx: Cx) -> Outcome {
    let (workspace, id) = (cx.shared().await?, new_id()?);
    let refusal = kind(run(&workspace, &id, &Command::new("sandfan-no-such-program")).await);
    ensure_eq!(refusal, Some(ErrorKind::ProgramNotFound));
    ensure_eq!(kind(workspace.jobs().attach(&id).wait().await), Some(ErrorKind::NotFound));
    let job = workspace.jobs().start(&id, &Command::new("cat")).await?;
    ensure_eq!(follow_all(&job).await?.status()?.code(), 0);
    Ok(())
}

async fn each_message_arrives_once_and_in_order(cx: Cx) -> Outcome {
    let job = start(&cx.shared().await?, &Command::new("cat").piped_stdin()).await?;
    for (number, message) in [(1, "b"), (0, "a"), (0, "a"), (2, ""), (3, "c\0")] {
        job.send(number, message).await?;
    }
    job.close_stdin(4).await?;
    ensure_eq!(follow_all(&job).await?.text(), "abc\0");
    job.close_stdin(4).await?;
    Ok(job.send(5, "too late").await?)
}

async fn input_ends_by_itself_after_the_last_line(cx: Cx) -> Outcome {
    let job =
        start(&cx.shared().await?, &Command::shell("cat; echo closed").piped_stdin_until("^(last|final)$")).await?;
    job.send(0, "not last\nlast\n").await?;
    ensure_eq!(follow_all(&job).await?.text(), "not last\nlast\nclosed\n");
    Ok(())
}

async fn a_job_enforces_its_own_timeout(cx: Cx) -> Outcome {
    let workspace = cx.shared().await?;
    let job = start(&workspace, &stubborn_tree().timeout(Duration::from_secs(3))).await?;
    let followed = follow_all(&job).await?;
    ensure!(followed.status()?.timed_out() && followed.text().ends_with("ready\n"), "it ended as {:?}", followed.end);
    ensure_eq!(living(&workspace, &followed.text()).await?, "");
    Ok(())
}

async fn a_long_timeout_does_not_delay_the_end(cx: Cx) -> Outcome {
    let job = start(&cx.shared().await?, &Command::new("true").timeout(Duration::MAX)).await?;
    ensure!(follow_all(&job).await?.status()?.success(), "the job did not succeed");
    Ok(())
}

async fn stop_ends_the_whole_tree(cx: Cx) -> Outcome {
    let workspace = cx.shared().await?;
    let job = start(&workspace, &stubborn_tree()).await?;
    let pids = follow_until(&job, "ready").await?;
    job.stop(Duration::from_millis(300)).await?;
    ensure_eq!(living(&workspace, &pids).await?, "");
    let status = follow_all(&job).await?.status()?;
    ensure_eq!((status.code(), status.timed_out()), (137, false));
    Ok(())
}

async fn stop_gives_time_to_clean_up(cx: Cx) -> Outcome {
    let script = format!("trap 'sleep 1; echo cleaned; exit 2' TERM; sleep {FOREVER} & echo ready; wait");
    let job = start(&cx.shared().await?, &Command::shell(script)).await?;
    follow_until(&job, "ready").await?;
    job.stop(Duration::from_secs(60)).await?;
    let followed = follow_all(&job).await?;
    ensure_eq!((followed.text(), followed.status()?.code()), ("ready\ncleaned\n".into(), 2));
    Ok(())
}

async fn stop_straight_after_start_is_not_missed(cx: Cx) -> Outcome {
    let job = start(&cx.shared().await?, &Command::new("sleep").arg(FOREVER)).await?;
    job.stop(Duration::ZERO).await?;
    ensure!(!follow_all(&job).await?.status()?.success(), "the job succeeded");
    Ok(())
}

async fn a_background_child_does_not_delay_the_end(cx: Cx) -> Outcome {
    let workspace = cx.shared().await?;
    let job = start(&workspace, &Command::shell(format!("sleep {FOREVER} & echo $!"))).await?;
    job.wait().await?;
    let pid = follow_all(&job).await?.text();
    ensure_eq!(living(&workspace, &pid).await?, pid.trim());
    job.stop(Duration::ZERO).await?;
    ensure_eq!(living(&workspace, &pid).await?, "");
    Ok(())
}

async fn reopening_stdout_loses_nothing(cx: Cx) -> Outcome {
    let job = start(&cx.shared().await?, &Command::shell("echo one; echo two >/dev/stdout; echo three")).await?;
    ensure_eq!(follow_all(&job).await?.text(), "one\ntwo\nthree\n");
    Ok(())
}

async fn a_job_can_be_interrupted_and_has_no_stray_descriptor(cx: Cx) -> Outcome {
    let script = "for fd in 3 4 5 6 7 8 9; do if (true >&$fd) 2>/dev/null; then echo open $fd; fi; done; kill -INT $$";
    let command = Command::shell(script).piped_stdin().timeout(Duration::from_secs(600));
    let followed = follow_all(&start(&cx.shared().await?, &command).await?).await?;
    ensure_eq!((followed.text(), followed.status()?.code()), (String::new(), 130));
    Ok(())
}

/// Killing the job's whole group takes its supervisor too, as a reboot would.
async fn a_job_that_dies_without_a_status_is_lost_and_not_rerun(cx: Cx) -> Outcome {
    let (workspace, id) = (cx.shared().await?, new_id()?);
    let tally = scratch_word(&workspace);
    let command = Command::shell(format!("echo ran >>{tally}; echo so far; read -r _; kill -KILL 0")).piped_stdin();
    let job = workspace.jobs().start(&id, &command).await?;
    follow_until(&job, "so far\n").await?;
    job.send(0, "\n").await?;
    let followed = follow_all(&job).await?;
    ensure!(!followed.status().is_ok_and(|status| status.code() != 137), "it ended as {:?}", followed.end);
    ensure_eq!(followed.text(), "so far\n");
    ensure_eq!(workspace.jobs().start(&id, &command).await?.wait().await?, followed.end);
    ensure_eq!(sh(&workspace, format!("cat {tally}")).await?, "ran");
    Ok(())
}

async fn each_report_arrives_once_and_in_order(cx: Cx) -> Outcome {
    let (workspace, id) = (cx.fresh().await?, new_id()?);
    let path = reports::install(&workspace).await?;
    ensure_eq!(path.to_string_lossy(), sh(&workspace, r#"echo "$PATH""#).await?);
    let script = |line| reports::with_tools(workspace.files(), &path, Command::shell(line));
    workspace.exec(&script("sandfan-report done --summary 0; sandfan-report done --summary 1")).await?;
    let command =
        script("echo ready; read -r _; sandfan-report done --summary 2; read -r _; sandfan-report done --summary 3");
    let (job, mut events) = workspace.jobs().run(&id, &command.piped_stdin(), Offsets::default(), 1).await?;
    let mut heard = Vec::new();
    while let Some(event) = events.try_next().await? {
        match event {
            JobEvent::Report(report) => heard.push(report),
            JobEvent::Output(_) => job.send(0, "\n").await?,
            _ => continue,
        }
        // A provider that streams reports at all must bring the next one while the job waits.
        if heard.len() != 1 {
            job.send(1, "\n").await?;
        }
    }
    let seen = 1 + heard.len() as u64;
    match workspace.stop_and_fetch(&id, Duration::ZERO, seen, &DiffOptions::default()).await? {
        (_, Some(rest)) => heard.extend(rest),
        (_, None) => heard.extend(reports::read(&workspace, seen).await?),
    }
    ensure_eq!(heard, ["done 31", "done 32", "done 33"]);
    Ok(())
}

async fn a_save_stops_its_own_job_first_and_no_other(cx: Cx) -> Outcome {
    let (workspace, id) = (cx.fresh().await?, new_id()?);
    let server = start(&workspace, &Command::shell(format!("sleep {FOREVER} & echo $!"))).await?;
    let server = follow_all(&server).await?.text();
    let leftover = format!("(trap 'echo >last-words; exit' TERM; sleep {FOREVER} & echo ready; wait) & read -r _");
    let job = run(&workspace, &id, &Command::shell(leftover).piped_stdin()).await?;
    follow_until(&job, "ready").await?;
    job.close_stdin(0).await?;
    job.wait().await?;
    let (diff, _) = workspace.stop_and_fetch(&id, Duration::from_secs(60), 0, &DiffOptions::default()).await?;
    ensure_eq!(paths(&diff), ["last-words"]);
    ensure_eq!(living(&workspace, &server).await?, server.trim());
    Ok(())
}
