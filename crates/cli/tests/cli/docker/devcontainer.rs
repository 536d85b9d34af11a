//! Workspaces that a `devcontainer.json` describes.

use sandfan::digest;
use sandfan_testkit::{BUSYBOX_IMAGE, GNU_IMAGE, Project, Ran, docker};
use serde_json::json;

use super::{TASK, Variant, assert_engine_tidy, project_on};
use crate::Sandfan;

const FILE: &str = ".devcontainer/devcontainer.json";

/// A project whose tasks run in its dev container, and the image that is built for it.
fn project() -> (Project, Variant) {
    let project = project_on("unused");
    configure(&project, "");
    let id = digest(project.root().join(FILE).to_str().unwrap(), 8);
    (project, Variant(format!("sandfan-devcontainer:{}", digest(id, 8))))
}

fn configure(project: &Project, keys: &str) {
    project.write(
        "sandfan.toml",
        format!("[defaults]\nprovider = 'docker'\n[providers.docker]\ndevcontainer = true\n{keys}"),
    );
}

/// Commits the project, and runs a task that echoes `words`. Returns what it echoed.
#[track_caller]
fn echo(project: &Project, words: &str) -> (String, Ran) {
    project.sh("echo change >>changes; commit_all devcontainer");
    let ran = project.plan(&crate::task("t", &format!("echo {words} >seen")), &[]).exits(0);
    let branch = ran.tasks("branch")[0].as_str().unwrap().to_owned();
    assert_eq!(project.changed(&branch), ["seen"]);
    (project.sh(&format!("git show {branch}:seen")), ran)
}

/// An image with this `devcontainer.metadata` label.
fn labelled(project: &Project, metadata: serde_json::Value) -> Variant {
    let image = Variant(format!("sandfan-test:{}", sandfan::random_token(6)));
    project.write("../label", metadata.to_string());
    docker(&format!(
        "id=$(docker create --label \"devcontainer.metadata=$(cat {:?})\" {GNU_IMAGE} true); docker commit $id {}; docker rm $id",
        project.top().join("label"),
        image.0
    ));
    image
}

#[test]
fn a_devcontainer_gives_the_image_the_user_the_variables_and_the_hooks() {
    let (project, _built) = project();
    project.plan(TASK, &[]).exits(2).says(["has no .devcontainer/devcontainer.json"]);
    let definition = r#"{
        // Comments and trailing commas are allowed.
        "build": { "dockerfile": "Dockerfile", "context": "..", "args": { "WORD": "built" } },
        "remoteUser": "dev",
        "containerEnv": { "ONE": "one", "STOLEN": "${localEnv:HOME}" },
        "remoteEnv": { "PATH": "${containerEnv:PATH}:${containerWorkspaceFolder}/bin" },
        "initializeCommand": "touch initialized",
        "onCreateCommand": ["sh", "-c", "echo ${containerEnv:ONE} >>hooks"],
        "postCreateCommand": { "a": "echo second >>hooks", "b": ["true"] },
        "mounts": ["source=/,target=/host,type=bind"],
        "privileged": true,
    }"#;
    project.write(FILE, definition);
    project.write(
        ".devcontainer/Dockerfile",
        format!(
            "FROM {GNU_IMAGE}\nUSER root\nARG WORD\nCOPY . /context\nRUN mkdir /workspace; echo $WORD >/workspace/word"
        ),
    );
    project.sh("echo sandfan.toml >.dockerignore; echo secret >.env; commit_all devcontainer");
    let look = "[[task]]\nid = 't'\nrun = 'echo $(id -un) $ONE [$STOLEN] ${PATH##*:} $(cat word hooks) $(ls -A /context /host) >seen'";
    let ran = project.plan(look, &[]);
    ran.exits(0).says(["not honoured: initializeCommand, mounts, privileged, ${localEnv"]);
    let expected = "dev one [] /workspace/bin built one second /context: .devcontainer .dockerignore .gitignore README";
    assert_eq!(
        project.sh("git show agent/shell/t:seen; test ! -e initialized").replace(" .sandfan.Dockerfile", ""),
        expected
    );
    assert_eq!(project.changed("agent/shell/t"), ["seen"]);

    let fails = |definition: String, complaint| {
        project.write(FILE, definition);
        assert!(!project.plan(TASK, &[]).says([complaint]).0.status.success());
    };
    fails(
        format!(r#"{{"image": "{BUSYBOX_IMAGE}", "postCreateCommand": "echo no luck; exit 3"}}"#),
        "failed: exit code 3: no luck",
    );
    fails(r#"{"build": {"dockerfile": "Dockerfile", "context": "../.."}}"#.into(), "outside the repository");
    fails("{\n\"image\": }".into(), "line 2");
    fails(
        format!(
            r#"{{"image": "{BUSYBOX_IMAGE}", "onCreateCommand": "echo 'sudo: The \"no new privileges\" flag is set' >&2; false"}}"#
        ),
        "set allow_sudo = true",
    );
    project.write(".devcontainer/Dockerfile", format!("FROM {BUSYBOX_IMAGE}\nRUN echo went wrong; false"));
    fails(r#"{"build": {"dockerfile": "Dockerfile"}}"#.into(), "| went wrong");
    assert_engine_tidy(&project);
}

#[test]
fn an_images_label_lies_beneath_the_file() {
    let (project, _) = project();
    let image = labelled(
        &project,
        json!([
            { "id": "a/feature", "postCreateCommand": "echo feature >>hooks", "entrypoint": "/init", "remoteUser": "root" },
            { "remoteUser": "1234", "containerEnv": { "ONE": "label", "TWO": "label" }, "postStartCommand": "echo last >>hooks" },
        ]),
    );
    let mut file = json!({
        "image": image.0,
        "containerEnv": { "TWO": "file" },
        "onCreateCommand": "echo first >>hooks",
        "postCreateCommand": "echo file >>hooks",
    });
    project.write(FILE, file.to_string());
    let (seen, ran) = echo(&project, "$(id -u) $ONE $TWO $(cat hooks)");
    assert_eq!(seen, "1234 label file first feature file last");
    ran.says(["not honoured: the image's entrypoint"]);

    file["remoteUser"] = "dev".into();
    project.write(FILE, file.to_string());
    assert_eq!(echo(&project, "$(id -un)").0, "dev");
    assert_engine_tidy(&project);
}

#[test]
fn the_older_keys_build_too_and_with_the_arguments_of_buildkit() {
    let (project, _built) = project();
    let steps = "ARG NAME\nARG TARGETOS\nCOPY README /$NAME-$TARGETOS.txt";
    project.write(".devcontainer/Dockerfile", format!("FROM {BUSYBOX_IMAGE}\n{steps}"));
    project.write(FILE, r#"{"dockerFile": "Dockerfile", "context": "..", "build": {"args": {"NAME": 22}}}"#);
    assert_eq!(echo(&project, "/*.txt").0, "/22-linux.txt");
}

#[test]
fn commands_get_the_variables_of_the_users_profile() {
    let (project, _built) = project();
    let profile = "echo 'echo Hello; export PATH=/tools:$PATH EARLY=profile FIXED=profile' >>/home/dev/.profile";
    project.write(".devcontainer/Dockerfile", format!("FROM {GNU_IMAGE}\nENV PATH=/image:$PATH\nRUN {profile}"));
    let mut file = json!({
        "build": { "dockerfile": "Dockerfile" },
        "remoteEnv": { "FIXED": "file" },
        "postCreateCommand": "echo export LATE=after-$EARLY >>~/.profile",
    });
    project.write(FILE, file.to_string());
    // The first folder of a task's `PATH` is our own.
    let words = "$EARLY $LATE $FIXED $(echo $PATH | cut -d : -f 2,3)";
    assert_eq!(echo(&project, words).0, "profile after-profile file /tools:/image");

    file["userEnvProbe"] = "none".into();
    project.write(FILE, file.to_string());
    assert_eq!(echo(&project, words).0, "file /image:/usr/local/bin");
}

#[test]
fn a_feature_is_refused_unless_it_is_prebuilt_or_given_up() {
    let (project, _) = project();
    let (node, hook) = ("registry.example/features/node:1", "echo ran >>hooks");
    let features = json!({ node: {}, "./fish": {} });
    project.write(FILE, json!({ "image": GNU_IMAGE, "features": features, "onCreateCommand": hook }).to_string());
    project.plan(TASK, &[]).exits(2).says([
        node,
        r#"["fish", "node"] to `devcontainer_without`"#,
        "devcontainer build",
    ]);
    project.sh("test ! -e .git/sandfan");

    configure(&project, "devcontainer_without = ['node', 'fish']");
    assert_eq!(echo(&project, "$(cat hooks)").0, "ran");

    // The specification's own tool puts each feature, and then the file, into the label.
    let image =
        labelled(&project, json!([{ "id": node, "remoteEnv": { "NODE": "there" } }, { "onCreateCommand": hook }]));
    configure(&project, &format!("image = '{}'", image.0));
    project.plan(TASK, &[]).exits(1).says(["was built without the features fish"]);
    configure(&project, &format!("image = '{}'\ndevcontainer_without = ['fish']", image.0));
    assert_eq!(echo(&project, "$NODE $(cat hooks)").0, "there ran");
}

#[test]
fn one_compose_service_is_honoured_and_others_are_refused() {
    let (project, _built) = project();
    project.write(FILE, r#"{"dockerComposeFile": ["../compose.yml", "more.yml"], "service": "app"}"#);
    project.write("app/Dockerfile", format!("FROM {BUSYBOX_IMAGE}\nARG WORD\nENV WORD=$WORD"));
    let app = "app: {build: app, user: 77, environment: [ONE=one, 'STOLEN=${HOME:-unset}'], volumes: ['/:/host']}";
    project.write("compose.yml", format!("services:\n  {app}\n  debug: {{image: x, profiles: [debug]}}"));
    project.write(".devcontainer/more.yml", "services: {app: {build: {args: {WORD: built}}}}");
    let (seen, ran) = echo(&project, "$(id -u) $WORD $ONE $STOLEN /hos*");
    assert_eq!(seen, "77 built one unset /hos*");
    ran.says(["not honoured: services.app.volumes, ${...} in Compose"]);

    let app = "app: {build: {args: [WORD=built]}, depends_on: [debug], env_file: .env}";
    project.write(".devcontainer/more.yml", format!("services: {{{app}, db: {{image: x}}}}"));
    project.plan(TASK, &[]).exits(2).says(["service `db`", r#"["env_file", "db", "debug"] to `devcontainer_without`"#]);
    configure(&project, "devcontainer_without = ['env_file', 'db', 'debug']");
    assert_eq!(echo(&project, "$ONE").0, "one");

    project.write("../compose.yml", "services: {}");
    project.write(FILE, r#"{"dockerComposeFile": "../../compose.yml", "service": "app"}"#);
    project.plan(TASK, &[]).exits(2).says(["outside the repository"]);
}

#[test]
fn a_file_in_a_folder_of_its_own_is_found_and_one_of_several_is_chosen() {
    let (project, _) = project();
    let add = |name: &str| {
        let file = json!({ "image": BUSYBOX_IMAGE, "containerEnv": { "WHICH": name } });
        project.write(&format!(".devcontainer/{name}/devcontainer.json"), file.to_string());
    };
    add("cpu");
    assert_eq!(echo(&project, "$WHICH").0, "cpu");
    add("gpu");
    project.plan(TASK, &[]).exits(2).says(["set `devcontainer_file` to one of .devcontainer/cpu/devcontainer.json, "]);
    configure(&project, "devcontainer_file = '.devcontainer/gpu/devcontainer.json'");
    assert_eq!(echo(&project, "$WHICH").0, "gpu");
}
