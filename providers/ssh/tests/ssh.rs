//! Against OpenSSH's server.
#![allow(clippy::unwrap_used)]

use std::time::Duration;

use futures::TryStreamExt;
use futures::future::try_join_all;
use sandfan_conformance::Suite;
use sandfan_core::{Chunk, Command, ErrorKind, JobEvent, Offsets, Provider, Source, Spec, Workspace};
use sandfan_ssh::{SshConfig, SshProvider, SshWorkspace};
use sandfan_testkit::{Relay, Row, Sshd, conform};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

fn provider(sshd: &Sshd, port: u16) -> SshProvider {
    let mut config = SshConfig::new("127.0.0.1");
    (config.port, config.ssh_config) = (Some(port), Some("/dev/null".into()));
    (config.identity_file, config.known_hosts) = (Some(sshd.file("key")), Some(sshd.file("known_hosts")));
    SshProvider::new(config).unwrap()
}

async fn workspace(sshd: &Sshd, port: u16) -> SshWorkspace {
    SshWorkspace::create(&provider(sshd, port), &Spec::new(Source::Empty)).await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn passes_the_suite() {
    let sshd = Sshd::start("");
    let suite = Suite::new(provider(&sshd, sshd.port)).parallel(8);
    conform(suite, "", &[], Some(Row { provider: "[ssh](docs/ssh.md)", against: "a real OpenSSH server" })).await;
    assert_eq!(sshd.workspaces(), 0);
}

/// A command that ends only once `count` of them run.
fn meeting(count: usize) -> Command {
    Command::shell(format!("echo >>gate{count}; until [ $(wc -l <gate{count}) -ge {count} ]; do sleep 0.2; done"))
        .timeout(Duration::from_secs(120))
}

#[tokio::test(flavor = "multi_thread")]
async fn sixty_four_commands_at_once_share_few_connections() {
    let sshd = Sshd::start("");
    let (workspace, command) = (workspace(&sshd, sshd.port).await, meeting(64));
    assert!(
        try_join_all((0..64).map(|_| workspace.exec(&command)))
            .await
            .unwrap()
            .iter()
            .all(|output| output.status.success())
    );
    assert!(sshd.read("log").matches("Accepted publickey").count() <= 10);

    let command = meeting(65);
    let streams = (0..65).map(|_| async { workspace.stream(&command).await?.wait().await });
    assert!(try_join_all(streams).await.unwrap().iter().all(|status| status.success()));
    workspace.destroy().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_that_allows_one_channel_is_enough() {
    let sshd = Sshd::start("MaxSessions 1");
    let (workspace, command) = (workspace(&sshd, sshd.port).await, meeting(12));
    assert!(
        try_join_all((0..12).map(|_| workspace.exec(&command)))
            .await
            .unwrap()
            .iter()
            .all(|output| output.status.success())
    );
    workspace.destroy().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stalled_reader_of_a_job_holds_up_nothing_and_loses_nothing() {
    let sshd = Sshd::start("");
    let workspace = workspace(&sshd, sshd.port).await;
    let job = workspace.jobs().start(&"count".parse().unwrap(), &Command::new("seq").arg("3000000")).await.unwrap();
    job.wait().await.unwrap();
    let (mut events, mut seen) = (job.follow(Offsets::default()), Vec::new());
    while let Some(JobEvent::Output(Chunk::Stdout(bytes))) = events.try_next().await.unwrap() {
        if seen.is_empty() {
            assert!(workspace.exec(&Command::new("sleep").arg("2")).await.unwrap().status.success());
        }
        seen.extend(bytes);
    }
    assert!(seen == (1..=3_000_000).map(|number| format!("{number}\n")).collect::<String>().into_bytes());
    workspace.destroy().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cut_stream_is_an_error_and_the_next_command_reconnects() {
    let sshd = Sshd::start("");
    let relay = Relay::to(sshd.port);
    let workspace = workspace(&sshd, relay.port).await;
    let process = workspace.stream(&Command::shell("echo ran >>tally; echo ready; sleep 600")).await;
    let mut process = process.unwrap();
    process.try_next().await.unwrap();
    relay.cut();
    assert_eq!(process.wait().await.unwrap_err().kind(), ErrorKind::Transport);
    assert_eq!(workspace.exec(&Command::new("cat").arg("tally")).await.unwrap().stdout, "ran\n");
    workspace.destroy().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cut_fails_a_write_that_waits_for_room() {
    let sshd = Sshd::start("");
    let relay = Relay::to(sshd.port);
    let workspace = workspace(&sshd, relay.port).await;
    let (mut stdin, _output, _handle) =
        workspace.stream(&Command::shell("sleep 600").piped_stdin()).await.unwrap().split();
    while let Ok(written) = timeout(Duration::from_secs(1), stdin.write(&[0; 1024])).await {
        written.unwrap();
    }
    relay.cut();
    assert!(timeout(Duration::from_secs(60), stdin.write_all(&vec![0; 8 << 20])).await.unwrap().is_err());
    workspace.destroy().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_tunnel_is_half_closed_with_its_port_and_closed_with_its_connection() {
    let sshd = Sshd::start("");
    let (relay, port) = (Relay::to(sshd.port), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let workspace = workspace(&sshd, relay.port).await;
    let endpoint = workspace.ports().unwrap().endpoint(port.local_addr().unwrap().port()).await.unwrap();
    let mut near = TcpStream::connect(endpoint.url.trim_start_matches("http://")).await.unwrap();
    let (mut far, mut greeting) = (port.accept().await.unwrap().0, String::new());
    far.write_all(b"hello").await.unwrap();
    far.shutdown().await.unwrap();
    near.read_to_string(&mut greeting).await.unwrap();
    near.write_u8(7).await.unwrap();
    assert_eq!((greeting.as_str(), far.read_u8().await.unwrap()), ("hello", 7));

    let block = vec![0; 1 << 20];
    while let Ok(written) = timeout(Duration::from_secs(1), near.write(&block)).await {
        written.unwrap();
    }
    relay.cut();
    timeout(Duration::from_secs(60), async { while near.write_all(&block).await.is_ok() {} }).await.unwrap();
    workspace.destroy().await.unwrap();
}

#[tokio::test]
async fn a_folder_that_is_not_ours_is_neither_used_nor_removed() {
    let sshd = Sshd::start("");
    let (provider, spec) = (provider(&sshd, sshd.port), Spec::new(Source::Empty));
    let theirs = sshd.file(&format!("home/.sandfan/{}/state/run", spec.get_id()));
    std::fs::create_dir_all(&theirs).unwrap();
    assert_eq!(provider.create(&spec).await.unwrap_err().kind(), ErrorKind::InvalidInput);
    provider.remove(spec.get_id()).await.unwrap();
    assert!(theirs.exists() && provider.list().await.unwrap().is_empty());
}

/// The pieces reach from the first greeting, through the login and the first channel, to the last script.
#[tokio::test(flavor = "multi_thread")]
async fn a_create_ends_whichever_piece_is_cut() {
    let sshd = Sshd::start("");
    for piece in 1..=20 {
        let relay = Relay::to(sshd.port);
        relay.cut_at(piece);
        let created = timeout(Duration::from_secs(60), workspace(&sshd, relay.port)).await;
        created.unwrap_or_else(|_| panic!("it hangs at piece {piece}")).destroy().await.unwrap();
    }
    assert_eq!(sshd.workspaces(), 0);
}
