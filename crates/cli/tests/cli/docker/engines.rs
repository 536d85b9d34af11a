//! Platforms and engines other than the machine's own.

use sandfan_testkit::{BUSYBOX_IMAGE, GNU_IMAGE, Project, Ran, Registry, docker, with_podman};

use super::{TASK, Variant, project_on};
use crate::{SANDFAN, Sandfan};

#[test]
fn the_platform_chooses_among_an_images_forms() {
    let (project, registry) = (project_on("unused"), Registry::start());
    let image = Variant(registry.add_image_for(&["amd64", "386"]));
    project.write("../home/.docker/config.json", registry.login());
    let run = |keys: &str, by_default: &str| {
        project
            .write("../plan.toml", format!("[providers.docker]\n{keys}\n{}", TASK.replace("echo x", "echo $MADE_FOR")));
        Ran::from(project.cli(&["run", "../plan.toml", "--json"]).env("DOCKER_DEFAULT_PLATFORM", by_default))
    };
    let made_for = |ran: Ran| project.sh(&format!("git show {}:x", ran.exits(0).tasks("branch")[0]));
    let named = format!("image = '{}'", image.0);
    assert_eq!(made_for(run(&named, "linux/386")), "386");
    let by_id = || Variant(docker(&format!("docker inspect --format {{{{.Id}}}} {}", image.0)));
    let _displaced = by_id();
    assert_eq!(made_for(run(&format!("{named}\nplatform = 'linux/amd64'"), "linux/386")), "amd64");
    let _displaced = by_id();
    run(&named, "linux/s390x").exits(1).says(["for amd64, not linux/s390x", "is not made for this platform"]);
    run(&named, "linux amd64").exits(2).says(["DOCKER_DEFAULT_PLATFORM", "not a platform"]);

    project.write("sandfan.toml", "[defaults]\nprovider = 'docker'");
    let file = project.root().join(".devcontainer.json");
    let id = sandfan::digest(file.to_str().unwrap(), 8);
    let _built = Variant(format!("sandfan-devcontainer:{}", sandfan::digest(id + "linux/386", 8)));
    project.write(".devcontainer.json", r#"{"dockerFile": "Dockerfile", "runArgs": ["--platform=linux/386"]}"#);
    project.write("Dockerfile", format!("FROM {}\nARG TARGETARCH\nENV MADE_FOR=$MADE_FOR-$TARGETARCH", image.0));
    assert_eq!(made_for(run("devcontainer = true", "")), "386-386");
}

/// Runs sandfan against a new Podman, which only `DOCKER_HOST` names.
fn on_podman(project: &Project, args: &[&str]) -> Ran {
    project.sh("rm -r ~/.config");
    Ran::from(project.command(with_podman()).arg(SANDFAN).args(args))
}

#[test]
#[ignore = "long: scripts/test-long runs it"]
fn podman_passes_the_suite() {
    let project = project_on(GNU_IMAGE);
    let ran = on_podman(&project, &["conformance", "--provider", "docker"]);
    ran.exits(0).says(["capability/snapshot"]);
}

#[test]
fn podman_builds_a_dev_container_and_starts_a_stopped_one_again() {
    let project = project_on(GNU_IMAGE);
    project.write("sandfan.toml", "[providers.docker]\ndevcontainer = true");
    project.write(".devcontainer.json", r#"{"dockerFile": "Dockerfile", "onCreateCommand": "touch /tmp/hooked"}"#);
    project.write("Dockerfile", format!("FROM {BUSYBOX_IMAGE}\nRUN touch /built"));
    let stop = "ls /built /run/.containerenv /tmp/hooked >seen; kill -KILL -1; sleep 600";
    let ran = on_podman(&project, &["run", "--provider", "docker", "--shell", stop, "--json"]);
    let ran = ran.exits(1);
    assert!(!ran.stdout().contains("running containers"), "{}", ran.stdout());
    let seen = project.sh(&format!("git show {}:seen", ran.tasks("branch")[0]));
    assert_eq!(seen, "/built\n/run/.containerenv\n/tmp/hooked");
}
