//! One check for each capability: it works if the provider declares it, and is refused if not.

use std::time::{Duration, SystemTime};

use sandfan_core::{
    AnyWorkspace, Capability, Command, ErrorKind, ExitCause, JobEnd, Network, Process, Provider, Spec, TerminalSize,
    Workspace, WorkspaceStatus, random_token,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::helpers::{eventually, is_listed, kind, paths, read_until, sh};
use super::{Outcome, Stop};
use crate::context::Cx;

checks![
    isolation: 0 or 1 with Isolation,
    gpu: 0 or 1 with Gpu,
    limits: 0 or 1 with Limits,
    pty,
    ports: 0 or 1 with Ports,
    preview_url: 0 or 1 with PreviewUrl,
    network_policy: 0 or 2 with NetworkPolicy,
    persistent,
    snapshot: 0 or 2 with Snapshot,
    checkpoint: 0 or 1 with Checkpoint,
    pause: 0 or 1 with Pause,
];

fn has(cx: &Cx, capability: Capability) -> bool {
    cx.provider().capabilities().has(capability)
}

/// Creates the workspace, or else checks that the spec is refused and ends the check.
async fn create_with(cx: &Cx, capability: Capability, spec: Spec) -> Outcome<AnyWorkspace> {
    if has(cx, capability) {
        cx.provider()
            .validate(&spec)
            .map_err(|error| Stop::failed(format!("`{capability}` is declared, but: {error}")))?;
        return Ok(cx.create(&spec).await?);
    }
    ensure_eq!(kind(cx.provider().validate(&spec)), Some(ErrorKind::Unsupported));
    ensure_eq!(kind(cx.create(&spec).await), Some(ErrorKind::Unsupported));
    ensure!(!is_listed(cx, spec.get_id()).await?, "a refused workspace is listed");
    Err(Stop::Unsupported)
}

/// Ends the check as unsupported unless the provider declares the capability.
fn require(cx: &Cx, capability: Capability) -> Outcome {
    if has(cx, capability) { Ok(()) } else { Err(Stop::Unsupported) }
}

/// Returns the feature, after checking that it is there exactly if it is declared.
fn feature<T>(cx: &Cx, capability: Capability, accessor: Option<T>) -> Outcome<T> {
    ensure!(accessor.is_some() == has(cx, capability), "the accessor and the `{capability}` capability disagree");
    accessor.ok_or(Stop::Unsupported)
}

/// A port that is unlikely to be in use, below those that systems hand out.
fn some_port() -> u16 {
    20_000 + u16::from_str_radix(&random_token(2), 16).unwrap_or(0) % 10_000
}

/// Serves `word` over HTTP with whatever the workspace has.
async fn serve(cx: &Cx, workspace: &AnyWorkspace, port: u16, word: &str) -> Outcome<Process> {
    let address = if has(cx, Capability::Isolation) { "0.0.0.0" } else { "127.0.0.1" };
    let perl = r#"$s = IO::Socket::INET->new(LocalAddr => shift, Listen => 9) or die;
        while ($c = $s->accept) { $SIG{PIPE} = "IGNORE"; sysread $c, $_, 9999; print $c "HTTP/1.0 200 OK\r\n\r\n", `cat index.html`; close $c }"#;
    let script = format!(
        "mkdir -p build && cd build && echo {word} >index.html
        if command -v python3 >/dev/null; then echo serving; exec python3 -m http.server -b {address} {port}
        elif command -v perl >/dev/null; then echo serving; exec perl -MIO::Socket::INET -e '{perl}' {address}:{port}
        elif command -v httpd >/dev/null; then echo serving; exec httpd -f -p {address}:{port}; fi"
    );
    let mut server = workspace.stream(&Command::shell(script)).await?;
    let none = |_| Stop::Skipped("the workspace has no python3, perl or httpd to serve with".into());
    read_until(&mut server, "serving").await.map_err(none)?;
    Ok(server)
}

async fn answers(cx: &Cx, url: &str, word: &str) -> Outcome<bool> {
    let Some(rest) = url.strip_prefix("http://") else {
        // The URL may be a secret, so it goes to curl on stdin.
        let fetch = r#"command -v curl >/dev/null || { echo no curl; exit; }
            printf 'url = "%s"\n' "$1" | curl -sgm 10 --max-filesize 65536 -K - || :"#;
        return match cx.standard_repo().await?.sh_with(fetch, url).await? {
            reply if reply == "no curl" => Err(Stop::Skipped("this machine has no curl to fetch an https URL".into())),
            reply => Ok(reply.contains(word)),
        };
    };
    let (host, path) = rest.split_once('/').unwrap_or((rest, ""));
    // Every name under `localhost` is loopback, but not every resolver knows.
    let address = host.rsplit_once(".localhost:").map_or(host.into(), |(_, port)| format!("127.0.0.1:{port}"));
    let get = async {
        let (mut connection, mut reply) = (TcpStream::connect(address).await?, String::new());
        connection.write_all(format!("GET /{path} HTTP/1.0\r\nHost: {host}\r\n\r\n").as_bytes()).await?;
        connection.take(64 * 1024).read_to_string(&mut reply).await.map(|_| reply)
    };
    Ok(get.await.is_ok_and(|reply| reply.contains(word)))
}

async fn isolation(cx: Cx) -> Outcome {
    require(&cx, Capability::Isolation)?;
    let workspace = cx.shared().await?;
    let on_host = Command::new("test").arg("-e").arg(cx.standard_repo().await?.path());
    ensure!(!workspace.exec(&on_host).await?.status.success(), "the host's repository is visible");
    let other = cx.fresh().await?;
    let private = other.files().scratch().join(random_token(6));
    other.files().write(&private, "private").await?;
    ensure_eq!(kind(workspace.files().read(&private).await), Some(ErrorKind::NotFound));
    Ok(())
}

async fn gpu(cx: Cx) -> Outcome {
    let request = match cx.gpu() {
        Some(gpu) => gpu.clone(),
        None if has(&cx, Capability::Gpu) => return Err(Stop::Skipped("no GPU was named to try".into())),
        None => "1".parse()?,
    };
    let count = request.count.to_string();
    let workspace = create_with(&cx, Capability::Gpu, cx.standard_spec().await?.gpu(request)).await?;
    ensure_eq!(sh(&workspace, r#"nvidia-smi --query-gpu=name --format=csv,noheader ${CUDA_VISIBLE_DEVICES:+-i "$CUDA_VISIBLE_DEVICES"} | grep -c ."#).await?, count);
    Ok(())
}

async fn limits(cx: Cx) -> Outcome {
    let spec = async |memory| Ok::<_, Stop>(cx.standard_spec().await?.cpus(1.0).memory(memory));
    if !has(&cx, Capability::Limits) {
        return create_with(&cx, Capability::Limits, spec(256 << 20).await?).await.map(drop);
    }
    // Some vendors have no machine as small as the first.
    let (workspace, too_much) = match cx.create(&spec(256 << 20).await?).await {
        Err(error) if error.kind() == ErrorKind::Unsupported => (cx.create(&spec(1 << 30).await?).await?, "bs=1900M"),
        small => (small?, "bs=768M"),
    };
    let greedy = Command::new("dd").args(["if=/dev/zero", "of=/dev/null", too_much, "count=1"]);
    let killed = async || Ok::<_, Stop>(workspace.exec(&Command::shell("kill -KILL $$")).await?.status.cause());
    ensure_eq!(killed().await?, ExitCause::Exited);
    match workspace.exec(&greedy).await {
        // Some vendors end the whole sandbox.
        Err(error) if error.kind() == ErrorKind::WorkspaceLost && error.message().contains("memory") => {}
        output => ensure_eq!((output?.status.cause(), killed().await?), (ExitCause::OutOfMemory, ExitCause::Exited)),
    }
    Ok(())
}

async fn pty(cx: Cx) -> Outcome {
    let workspace = cx.shared().await?;
    let pty = feature(&cx, Capability::Pty, workspace.pty())?;
    let script = r#"[ -t 0 ] && [ -t 2 ] && echo "$TERM $VALUE $(stty size)" >&2
        read -r line; until [ "$(stty size)" = "30 100" ]; do sleep 1; done; echo "typed $line"; exec cat"#;
    let size = TerminalSize { columns: 80, rows: 24 };
    let mut process = pty.open(&Command::shell(script).env("VALUE", "set"), size).await?;
    ensure_eq!(read_until(&mut process, "\n").await?, "xterm-256color set 24 80\r\n");
    process.handle().resize(TerminalSize { columns: 100, rows: 30 }).await?;
    process.stdin().write_all(b"hello\r").await?;
    process.stdin().flush().await?;
    read_until(&mut process, "typed hello").await?;
    process.stdin().write_all(b"\x03").await?;
    process.stdin().flush().await?;
    ensure_eq!(process.handle().wait().await?.code(), 130);
    ensure_eq!(kind(pty.open(&Command::new("sandfan-no-such-program"), size).await), Some(ErrorKind::ProgramNotFound));
    Ok(())
}

async fn ports(cx: Cx) -> Outcome {
    let (port, word) = (some_port(), random_token(8));
    let workspace = create_with(&cx, Capability::Ports, cx.standard_spec().await?.port(port)).await?;
    let _server = serve(&cx, &workspace, port, &word).await?;
    let endpoint = feature(&cx, Capability::Ports, workspace.ports())?.endpoint(port).await?;
    eventually("the server answers", || answers(&cx, &endpoint.url, &word)).await
}

async fn preview_url(cx: Cx) -> Outcome {
    require(&cx, Capability::PreviewUrl)?;
    let port = some_port();
    let workspace = cx.create(&cx.standard_spec().await?.port(port)).await?;
    let endpoint = feature(&cx, Capability::Ports, workspace.ports())?.endpoint(port).await?;
    ensure!(!endpoint.tunnelled, "the URL works only while this process runs");
    Ok(())
}

/// The only addresses that this connects to are the user's URL, or that of another workspace of ours.
async fn network_policy(cx: Cx) -> Outcome {
    let closed = create_with(&cx, Capability::NetworkPolicy, cx.standard_spec().await?.network(Network::None)).await?;
    let no_target = || Stop::Skipped("workspaces cannot reach one another: name a URL that they can".into());
    let (target, _server) = match cx.reachable() {
        Some(url) => (url.to_owned(), None),
        None => {
            let (peer, port) = (cx.fresh().await?, some_port());
            let address = sh(&peer, "hostname -i | tr ' ' '\\n' | grep -v -e : -e '^127' | head -n 1").await?;
            let address: std::net::Ipv4Addr = address.parse().map_err(|_| no_target())?;
            (format!("git://{address}:{port}/"), Some(serve(&cx, &peer, port, "peer").await?))
        }
    };
    // Git is the one client that every workspace has. It traces its own request, or a server's answer.
    let probe = Command::new("git").args(["ls-remote", "--", &target]).env("GIT_TERMINAL_PROMPT", "0");
    let probe = probe.env("GIT_TRACE_PACKET", "1").env("GIT_TRACE_CURL", "1").timeout(Duration::from_secs(3));
    let sign = if target.starts_with("git:") { "git-upload-pack" } else { "Recv header: HTTP" };
    let connects = async |workspace: &AnyWorkspace| Ok(workspace.exec(&probe).await?.stderr_text().contains(sign));
    let open = cx.shared().await?;
    let reached = eventually("a workspace with a network gets an answer", || connects(&open)).await;
    reached.map_err(|failure| if cx.reachable().is_some() { failure } else { no_target() })?;
    ensure!(!connects(&closed).await?, "a workspace with no network got an answer");
    Ok(())
}

async fn persistent(cx: Cx) -> Outcome {
    require(&cx, Capability::Persistent)?;
    let workspace = cx.shared().await?;
    let year = Duration::from_secs(365 * 24 * 3600);
    cx.provider().validate(&cx.standard_spec().await?.lifetime(year))?;
    Ok(workspace.keep_alive(SystemTime::now() + year).await?)
}

async fn snapshot(cx: Cx) -> Outcome {
    if !has(&cx, Capability::Snapshot) {
        ensure!(cx.shared().await?.snapshot().is_none() && cx.provider().snapshots().is_none(), "it has the accessors");
        return create_with(&cx, Capability::Snapshot, cx.standard_spec().await?.snapshot("any")).await.map(drop);
    }
    let (repo, store) = (cx.repo("").await?, feature(&cx, Capability::Snapshot, cx.provider().snapshots())?);
    let first = cx.start(repo.head()).await?;
    let edits =
        r#"mkdir build; echo built >build/out; echo tool >"$HOME/tool"; echo stray >stray; echo edit >notes.txt"#;
    sh(&first, edits).await?;
    first.files().write(first.files().scratch().join("private"), "private").await?;
    let tag = cx.snapshot_tag()?;
    let name = feature(&cx, Capability::Snapshot, first.snapshot())?.take_tagged(&tag).await?;
    cx.remove_later(&name);
    ensure!(name.contains(tag.as_str()), "the name {name} lacks the tag {tag}");
    ensure_eq!(store.origin(&cx.spec(repo.head())).await?, store.origin(&cx.spec(repo.head())).await?);
    ensure_eq!(paths(&first.fetch_diff().await?), ["notes.txt", "stray"]);
    first.destroy().await?;
    ensure!(store.list().await?.contains(&name), "the snapshot is not listed");

    repo.sh("echo fourth >version; git rm -q crlf.txt; commit_all fourth").await?;
    let second = cx.create(&cx.spec(repo.head()).snapshot(&name)).await?;
    let look = r#"cat build/out "$HOME/tool" version; ls stray crlf.txt 2>/dev/null || :; git status --porcelain"#;
    ensure_eq!(sh(&second, look).await?, "built\ntool\nfourth");
    ensure_eq!(kind(second.files().read(second.files().scratch().join("private")).await), Some(ErrorKind::NotFound));
    ensure!(second.fetch_diff().await?.is_empty(), "the new workspace starts with changes");
    second.destroy().await?;
    store.remove(&name).await?;
    ensure!(!store.list().await?.contains(&name), "a removed snapshot is listed");
    ensure_eq!(kind(cx.create(&cx.spec(repo.head()).snapshot(&name)).await), Some(ErrorKind::NotFound));
    Ok(())
}

async fn checkpoint(cx: Cx) -> Outcome {
    feature(&cx, Capability::Checkpoint, cx.shared().await?.checkpoints())?;
    let workspace = cx.fresh().await?;
    let checkpoints = feature(&cx, Capability::Checkpoint, workspace.checkpoints())?;
    sh(&workspace, "echo before >before.txt").await?;
    let name = checkpoints.create().await?;
    sh(&workspace, "rm before.txt notes.txt; echo after >after.txt").await?;
    checkpoints.restore(&name).await?;
    ensure_eq!(paths(&workspace.fetch_diff().await?), ["before.txt"]);
    Ok(())
}

async fn pause(cx: Cx) -> Outcome {
    feature(&cx, Capability::Pause, cx.shared().await?.pause())?;
    let workspace = cx.fresh().await?;
    let sleeper = feature(&cx, Capability::Pause, workspace.pause())?;
    let waiter = Command::shell("read -r word; echo $word >woken.txt").piped_stdin();
    let job = workspace.jobs().start(&"waiter".parse()?, &waiter).await?;
    let is_stopped = || async {
        let listing = cx.provider().list().await?;
        Ok(listing.iter().any(|info| info.id == *workspace.id() && info.status == WorkspaceStatus::Stopped))
    };
    sleeper.pause().await?;
    sleeper.pause().await?;
    eventually("it is listed as stopped", is_stopped).await?;
    ensure_eq!(sh(&cx.provider().attach(workspace.id()).await?, "cat version").await?, "third");
    sleeper.pause().await?;
    job.send(0, "awake\n").await?;
    ensure!(matches!(job.wait().await?, JobEnd::Exited(status) if status.success()), "the job did not carry on");
    ensure_eq!(sh(&workspace, "cat woken.txt").await?, "awake");
    Ok(())
}
