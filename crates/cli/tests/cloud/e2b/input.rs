//! A command's input, when the requests that carry it go wrong.

use std::time::Duration;

use sandfan::{AnyWorkspace, Command, ErrorKind, Workspace};
use sandfan_emulators::Vendor::E2b;
use sandfan_emulators::{Fault, Recorded};
use tokio::io::AsyncWriteExt;

use crate::{Rig, fails, quirk, rig, sh};

/// Any call that writes to a process.
const INPUT: &str = "Process/*Input";
const HANG: Duration = Duration::from_secs(60);

/// Types `text` into a file. `meddle` runs once the command has started.
async fn type_into_file(workspace: &AnyWorkspace, text: &str, meddle: impl FnOnce()) -> sandfan::Result<()> {
    sh(workspace, "rm -f typed; : >typed").await;
    let mut process = workspace.stream(&Command::shell("cat >>typed").piped_stdin()).await.unwrap();
    meddle();
    process.stdin().write_all(text.as_bytes()).await.unwrap();
    process.stdin().shutdown().await.ok();
    let output = tokio::time::timeout(HANG, process.wait_with_output(0)).await.expect("the command hangs")?;
    assert!(output.status.success());
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn input_arrives_once_or_its_command_fails() {
    let rig = rig!(E2b);
    let workspace = rig.workspace("").await;
    for fault in [Fault::RateLimited, Fault::Cut(1), Fault::Stalled(1)] {
        type_into_file(&workspace, "once", || rig.cloud.inject(INPUT, fault)).await.unwrap();
        assert_eq!(sh(&workspace, "cat typed").await, "once", "{fault:?}");
    }
    let in_doubt = [
        Fault::LostReply,
        Fault::BadGateway,
        Fault::Unavailable,
        Fault::Cut(0),
        Fault::Shortened(0),
        Fault::Stalled(0),
    ];
    for fault in in_doubt {
        fails(type_into_file(&workspace, "once", || rig.cloud.inject(INPUT, fault)).await, ErrorKind::Transport, &[]);
        assert!(matches!(sh(&workspace, "cat typed").await.as_str(), "" | "once"), "{fault:?}");
    }
    assert_eq!(rig.cloud.faults_pending(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn input_is_not_sent_again_when_the_proxy_says_that_the_port_is_closed() {
    let rig = rig!(E2b, quirk("dropped-input-reply"));
    let workspace = rig.workspace("").await;
    fails(type_into_file(&workspace, "drop the reply", || ()).await, ErrorKind::Transport, &["port is not open"]);
    assert_eq!(sh(&workspace, "until [ -s typed ]; do sleep 0.1; done; cat typed").await, "drop the reply");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_command_that_stops_reading_keeps_its_exit_status() {
    let rig = rig!(E2b);
    let workspace = rig.workspace("").await;
    // The child holds the output open, so envd still knows the process when its stdin has no reader.
    let deaf = Command::shell("sleep 60 & head -c 300000 /dev/zero; exit 3").piped_stdin();
    let mut process = workspace.stream(&deaf).await.unwrap();
    while process.stdin().write_all(&[b'y'; 65536]).await.is_ok() {}
    let output = process.wait_with_output(usize::MAX).await.unwrap();
    assert_eq!((output.status.code(), output.stdout.len()), (3, 300_000));
}

/// Makes a recorded request again.
fn replay(rig: &Rig, request: &Recorded) {
    let headers: String = request.headers.iter().map(|(name, value)| format!("{name}: {value}\n")).collect();
    rig.project.write("../headers", headers);
    rig.project.write("../body", &request.body);
    rig.project.sh(&format!(
        "curl -sf -o /dev/null -H @../headers --data-binary @../body {}{}",
        rig.cloud.url(),
        request.path
    ));
}

/// On a busy machine, a shell can take its input later than the try that replaces it.
#[tokio::test(flavor = "multi_thread")]
async fn a_checkout_that_starts_late_does_not_undo_the_one_that_replaced_it() {
    let rig = rig!(E2b, |options| options.record = true);
    rig.cloud.inject(INPUT, Fault::Unavailable);
    // The first shell goes on waiting for its input.
    (0..9).for_each(|_| rig.cloud.inject("CloseStdin", Fault::Unavailable));
    rig.project.write(".env", "hunter2");
    let workspace = rig.workspace("include = ['.env']").await;
    replay(&rig, rig.cloud.requests().iter().find(|request| request.path.ends_with("Input")).unwrap());
    // A checkout begins by removing this list, which keeps included files out of every diff.
    let look = "until [ $(pgrep -c -P 1) = 1 ]; do ls ../state/included || exit; sleep 0.2; done; ls ../state/included";
    assert!(workspace.exec(&Command::shell(look).timeout(HANG)).await.unwrap().status.success());
}
