//! Against the real engine.
#![allow(clippy::unwrap_used)]

use sandfan_conformance::Suite;
use sandfan_core::{
    Command, ErrorKind, JobEnd, Provider, Snapshot, Snapshots, Source, Spec, Workspace, WorkspaceStatus,
};
use sandfan_docker::{DockerConfig, DockerProvider, DockerWorkspace};
use sandfan_testkit::{BUSYBOX_IMAGE, GNU_IMAGE, Project, Row, conform, docker, require_docker};

fn provider(image: &str, adjust: impl FnOnce(&mut DockerConfig)) -> DockerProvider {
    require_docker();
    let mut config = DockerConfig::default();
    config.image = Some(image.into());
    adjust(&mut config);
    DockerProvider::new(".", config).unwrap()
}

async fn passes_the_suite(image: &str) {
    let provider = provider(image, |_| {});
    let row =
        (image == GNU_IMAGE).then_some(Row { provider: "[docker](docs/docker.md)", against: "a real Docker engine" });
    conform(Suite::new(provider), "", &["capability/gpu"], row).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn passes_the_suite_on_gnu_tools_as_a_user() {
    passes_the_suite(GNU_IMAGE).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: scripts/test-long runs it"]
async fn passes_the_suite_on_busybox_as_root() {
    passes_the_suite(BUSYBOX_IMAGE).await;
}

/// Runs `test`, and destroys the workspace even if it panics.
async fn with_workspace<F>(provider: &DockerProvider, spec: Spec, test: impl FnOnce(DockerWorkspace) -> F)
where
    F: Future<Output = ()> + Send + 'static,
{
    let workspace = DockerWorkspace::create(provider, &spec).await.unwrap();
    let outcome = tokio::spawn(test(workspace.clone())).await;
    workspace.destroy().await.unwrap();
    outcome.unwrap();
    let label = format!("--filter label=sandfan.workspace={}", spec.get_id());
    assert_eq!(docker(&format!("docker ps -aq {label}; docker volume ls -q {label}")), "");
}

async fn sh(workspace: &DockerWorkspace, line: &str) -> String {
    let output = workspace.exec(&Command::shell(line)).await.unwrap();
    assert!(output.status.success(), "{}", output.stderr_text());
    output.stdout_text().trim().into()
}

#[tokio::test]
async fn a_container_has_its_limits_and_nothing_of_the_hosts() {
    let provider = provider(GNU_IMAGE, |config| config.pids = 100);
    with_workspace(&provider, Spec::new(Source::Empty).cpus(0.5).memory(128 << 20).port(3000), |workspace| async move {
        let fields = "{{.HostConfig.NanoCpus}} {{.HostConfig.MemorySwap}} {{.HostConfig.PidsLimit}} {{.HostConfig.Privileged}}";
        let rest = "{{range .Mounts}}{{.Type}}{{end}} {{range .NetworkSettings.Ports}}{{range .}}{{.HostIp}}{{end}}{{end}}";
        let seen = docker(&format!("docker inspect --format '{fields} {rest}' {}", workspace.id()));
        assert_eq!(seen, "500000000 134217728 100 false volume 127.0.0.1");
        assert_eq!(sh(&workspace, "grep NoNewPrivs /proc/self/status; ! test -e /var/run/docker.sock").await, "NoNewPrivs:\t1");
    })
    .await;
}

#[tokio::test]
async fn a_user_whom_the_image_does_not_know_has_a_home_and_can_commit() {
    let provider = provider(BUSYBOX_IMAGE, |config| config.user = Some("4242:4243".into()));
    with_workspace(&provider, Spec::new(Source::Empty), |workspace| async move {
        assert_eq!(sh(&workspace, "touch ~/x x && git add x && git commit -qm x && id -u").await, "4242");
        assert_eq!(workspace.fetch_diff().await.unwrap().files.len(), 1);
    })
    .await;
}

#[tokio::test]
async fn a_stopped_container_keeps_its_work_and_its_job_is_lost() {
    let provider = provider(BUSYBOX_IMAGE, |_| {});
    let lister = provider.clone();
    with_workspace(&provider, Spec::new(Source::Empty), |workspace| async move {
        sh(&workspace, "echo work >work").await;
        let job = workspace.jobs().start(&"long".parse().unwrap(), &Command::new("sleep").arg("600")).await.unwrap();
        docker(&format!("docker kill {0}; docker wait {0}", workspace.id()));
        let listed = Provider::list(&lister).await.unwrap().into_iter().find(|info| info.id == *workspace.id());
        assert_eq!(listed.unwrap().status, WorkspaceStatus::Stopped);
        assert_eq!(job.wait().await.unwrap(), JobEnd::Lost);
        assert_eq!(workspace.fetch_diff().await.unwrap().files.len(), 1);
    })
    .await;
}

#[tokio::test]
async fn a_snapshot_holds_no_included_file_and_no_variable() {
    let provider = provider(GNU_IMAGE, |config| config.include = vec![".env".into()]);
    let (project, store) = (Project::new(), provider.clone());
    project.write("deep/.env", "included-secret");
    with_workspace(&provider, Spec::new(Source::head(project.root())), |workspace| async move {
        let print = Command::shell("echo $PASSED").env("PASSED", "passed-secret");
        workspace.jobs().start(&"print".parse().unwrap(), &print).await.unwrap().wait().await.unwrap();
        let name = workspace.take().await.unwrap();
        let search = "grep -r -e -secret /workspace /sandfan /tmp; cat /workspace/README";
        let seen = docker(&format!(
            "docker inspect {name} | grep -e -secret || :; docker run --rm --entrypoint sh {name} -c '{search}'"
        ));
        Snapshots::remove(&store, &name).await.unwrap();
        assert_eq!((seen.as_str(), sh(&workspace, "cat deep/.env").await.as_str()), ("hello", "included-secret"));
    })
    .await;
}

#[tokio::test]
async fn a_terminal_carries_the_bytes_that_frames_begin_with() {
    let provider = provider(BUSYBOX_IMAGE, |_| {});
    with_workspace(&provider, Spec::new(Source::Empty), |workspace| async move {
        let size = sandfan_core::TerminalSize { columns: 80, rows: 24 };
        let process = workspace
            .pty()
            .unwrap()
            .open(&Command::shell(r"sleep 1; printf '\001\000\002binary!!'"), size)
            .await
            .unwrap();
        let (_input, output, _) = process.split();
        assert_eq!(output.collect_up_to(100).await.unwrap().stdout, &b"\x01\x00\x02binary!!"[..]);
    })
    .await;
}

#[tokio::test]
async fn a_gpu_that_the_daemon_cannot_give_is_unsupported_and_leaves_nothing() {
    let provider = provider(BUSYBOX_IMAGE, |_| {});
    let spec = Spec::new(Source::Empty).gpu("NoSuchModel".parse().unwrap());
    assert_eq!(provider.create(&spec).await.unwrap_err().kind(), ErrorKind::Unsupported);
    assert!(Provider::list(&provider).await.unwrap().iter().all(|info| info.id != *spec.get_id()));
}
