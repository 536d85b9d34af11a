//! Repositories as people really have them.

use sandfan::{Progress, Source, Spec};
use sandfan_testkit::{Project, Ran, require};
use serde_json::json;

use crate::Sandfan;
use crate::agents::{stand_in, with_own_programs};

const PROVIDERS: [&str; 2] = ["worktree", "reference"];

/// Runs one task from `folder` on both providers, and returns what it printed there.
#[track_caller]
fn edit_from(project: &Project, folder: &str, look: &str) -> String {
    let outputs = PROVIDERS.map(|provider| {
        let at = |args: &[&str]| Ran::from(project.cli(args).current_dir(project.root().join(folder))).exits(0);
        let ran = at(&[
            "run",
            "--json",
            "--provider",
            provider,
            "--shell",
            &format!("set -e; {look}; echo x >new; git add new; git commit -qm new"),
        ]);
        assert_eq!(ran.tasks("files"), json!([1]), "{provider}");
        at(&["logs", ran.tasks("id")[0].as_str().unwrap(), "--raw"]).stdout()
    });
    assert_eq!(outputs[0], outputs[1]);
    outputs[0].trim().into()
}

#[test]
fn any_layout_works() {
    let layouts = [
        ("mkdir -p deep/er; cp README deep/er; commit_all deep", "deep/er"),
        ("git worktree add -q ../linked", "../linked"),
        ("git clone -q --bare . ../bare.git", "../bare.git"),
        ("git clone -q --bare . ../bare.git; git -C ../bare.git worktree add -q ../tree", "../tree"),
        ("git init -q --separate-git-dir ../elsewhere", "."),
        ("git checkout -q --detach", "."),
        ("git clone -q . \"../it's a \\$(repo):é\n\"; ln -s $TOP/it* ../link", "../link"),
        (
            "git config uploadpack.allowFilter true; commit_all two; git clone -q --filter=blob:none file://$PWD ../partial",
            "../partial",
        ),
        ("git clone -q . ../inner; git -c protocol.file.allow=always submodule add -q ../inner sub", "sub"),
        ("git update-index --split-index; git config index.version 4; git config core.untrackedCache true", "."),
        ("git clone -q --ref-format=reftable . ../reftable || git clone -q . ../reftable", "../reftable"),
    ];
    for (set_up, folder) in layouts {
        let project = Project::new();
        project.sh(set_up);
        assert_eq!(edit_from(&project, folder, "cat README"), "hello", "{set_up}");
    }
}

#[tokio::test]
async fn a_dirty_base_names_the_submodules_whose_changes_it_lacks() {
    let project = Project::new();
    project.sh("git clone -q . ../inner; for name in 'an edit' untracked moved untouched; do
          git -c protocol.file.allow=always submodule add -q ../inner \"$name\"
        done; commit_all submodules; git config diff.ignoreSubmodules all; (cd moved; touch x; commit_all x)");
    assert!(!project.run(&["run", "--dirty", "--shell", "test -e moved/x"]).exits(0).stderr().contains("submodule"));

    project.sh("echo edit >'an edit/README'; touch untracked/new");
    let warning = "uncommitted changes inside a submodule are left out (an edit, untracked): commit them there first";
    project.run(&["run", "--dirty", "--shell", "true"]).exits(0).says([warning]);
    project.run(&["ws", "create", "--dirty", "--name", "w"]).exits(0).says([warning]);
    project.run(&["ws", "destroy", "w"]).exits(0);

    let (heard, news) = std::sync::mpsc::channel();
    let spec = Spec::new(Source::Dirty(project.root())).on_progress(move |progress| drop(heard.send(progress)));
    sandfan_git::CodeIn::new().pack(&spec).await.unwrap();
    assert!(news.try_iter().any(|progress| matches!(progress, Progress::Warning(text) if text == warning)));
    project.assert_tidy();
}

#[test]
fn unusual_git_settings_change_nothing() {
    let project = Project::new();
    let settings = "[color]\nui = always\ngrep = always\n[diff]\nnoprefix = true\nexternal = false\nrenames = copies\norderFile = /dev/null
        [grep]\nlineNumber = true\n[core]\nquotePath = false\nsafecrlf = true\nabbrev = 4\n[user]\nuseConfigOnly = true
        [submodule]\nrecurse = true\n[status]\nshowUntrackedFiles = no\n[safe]\nbareRepository = explicit\n[init]\ndefaultObjectFormat = sha256";
    project.write("../home/.gitconfig", settings);
    assert_eq!(edit_from(&project, ".", "git log -1 --format=%s"), "first");
    assert!(project.run(&["diff", "set-e-git-log-1-format"]).stdout().starts_with("diff --git a/new b/new\n"));
}

#[test]
fn without_an_identity_the_agent_gets_the_stated_one() {
    let project = Project::new();
    assert_eq!(edit_from(&project, ".", "git var GIT_AUTHOR_IDENT | cut -d '>' -f 1"), "sandfan <sandfan@localhost");
    assert_eq!(project.sh("git config user.name || :"), "");
}

#[test]
fn started_from_a_hook_it_leaves_the_users_index_alone() {
    let project = Project::new();
    let before = project.sh("cksum .git/index");
    let mut run = project.cli(&["run", "--shell", "echo x >x; git add x"]);
    Ran::from(run.env("GIT_DIR", project.root().join(".git")).env("GIT_INDEX_FILE", project.root().join(".git/index")))
        .exits(0);
    assert_eq!(
        (project.sh("cksum .git/index"), project.changed("agent/shell/echo-x-x-git-add-x")),
        (before, vec!["x".into()])
    );
}

#[test]
fn worktreeinclude_is_for_worktrees_and_include_for_the_others() {
    let project = Project::new();
    project.sh("printf '.env\\nlocal/\\nREADME\\nloose\\n' >.worktreeinclude; commit_all include; echo local/ >>.git/info/exclude
        mkdir -p local/a sub; echo top >.env; echo deep >sub/.env; chmod 600 .env; echo local >'local/a/[x] y'; echo no >loose; echo edit >README");
    let look = "[[task]]\nid = 't'\nrun = 'cat .env sub/.env local/a/* README loose; ls -l .env | cut -c1-10; echo !.env >.gitignore'";
    let everything = "top\ndeep\nlocal\nhello\n-rw-------\n";
    let asked = "[providers.reference]\ninclude = ['.env', 'local/']\n";
    for (provider, config, expected) in
        [("worktree", "", everything), ("reference", "", "hello\n"), ("reference", asked, everything)]
    {
        let ran = project.plan(&format!("{config}{look}"), &["--provider", provider]).exits(0);
        assert_eq!(project.run(&["logs", "t", "--raw"]).stdout(), expected);
        assert_eq!(project.changed(ran.tasks("branch")[0].as_str().unwrap()), [".gitignore"]);
    }
}

#[test]
fn a_committed_included_file_is_flagged_and_not_passed_on() {
    let project = Project::new();
    project.sh("echo .env >.worktreeinclude; echo secret >.env");
    let plan = "[[task]]\nid = 'a'\nrun = 'git add -f .env; git commit -qm oops'\n[[task]]\nid = 'b'\nrun = 'true'\nafter = 'a'";
    let ran = project.plan(plan, &[]).exits(1).says(["holds a secret or an included file"]);
    assert_eq!(
        (ran.tasks("committed_secrets"), ran.tasks("status")),
        (json!([[".env"], []]), json!(["succeeded", "failed"]))
    );
    assert_eq!(project.changed("agent/shell/a"), [""; 0]);
}

#[test]
fn a_filter_that_cannot_travel_earns_a_warning() {
    let project = Project::new();
    project.sh("git config filter.crypt.clean cat; echo '*.key filter=crypt' >.gitattributes; commit_all filter");
    project.run(&["run", "--shell", "true", "--provider", "reference"]).exits(0).says(["filter `crypt` does not run"]);
    assert!(!project.run(&["run", "--shell", "true"]).exits(0).stderr().contains("crypt"));
}

#[test]
fn lfs_content_arrives_unless_turned_off_or_the_program_is_missing() {
    let project = Project::new();
    require(!project.sh("command -v git-lfs || :").is_empty(), "git-lfs");
    project.sh(
        "git lfs install --skip-repo; git lfs track '*.big'; echo content >a.big; commit_all lfs; rm -r .git/hooks",
    );
    let before = project.sh("cat .git/config");
    assert_eq!(edit_from(&project, ".", "cat a.big; git -c core.hooksPath=/dev/null status --porcelain"), "content");

    let plan = "[[task]]\nid = 't'\nrun = 'head -c 7 a.big; touch a.big; echo x >x'";
    project.plan(&format!("[providers.worktree]\nlfs = false\n{plan}"), &[]).exits(0);
    assert_eq!(
        (project.run(&["logs", "t", "--raw"]).stdout(), project.changed("agent/shell/t")),
        ("version".into(), vec!["x".into()])
    );

    project.write("../plan.toml", plan);
    let path = crate::conformance::path_without(&project, &["git-lfs"]);
    for (provider, expected) in [("worktree", "version"), ("reference", "content")] {
        let ran = Ran::from(project.cli(&["run", "../plan.toml", "--json", "--provider", provider]).env("PATH", &path))
            .exits(0);
        assert_eq!((project.run(&["logs", "t", "--raw"]).stdout(), ran.tasks("files")), (expected.into(), json!([1])));
        assert_eq!(ran.stderr().contains("arrive as pointers"), expected == "version");
    }
    assert_eq!(project.sh("cat .git/config"), before);
}

#[test]
fn little_history_travels_unless_more_is_asked_for() {
    let project = Project::new();
    project.sh("for n in 2 3 4 5 6; do echo $n >README; commit_all $n; done");
    let count = "[[task]]\nid = 't'\nprovider = 'reference'\nrun = 'git fsck 2>&1; git rev-list --count HEAD'";
    for (setting, commits) in [("", "2\n"), ("history = 1", "1\n"), ("history = 4", "4\n"), ("history = 'all'", "6\n")]
    {
        project.plan(&format!("[providers.reference]\n{setting}\n{count}"), &[]).exits(0);
        assert_eq!(project.run(&["logs", "t", "--raw"]).stdout(), commits);
    }
    project.plan(&format!("[providers.reference]\nhistory = 0\n{count}"), &[]).exits(2).says([":2:11:", "from 1 up"]);
}

#[test]
#[ignore = "long: scripts/test-long runs it"]
fn a_small_pack_that_holds_a_huge_file_is_refused() {
    let project = Project::new();
    let bomb =
        "head -c 1100000000 /dev/zero >big; git -c core.compression=1 add big; git commit -qm big; git rm -q big";
    let before = project.sh("git count-objects -v");
    project.run(&["run", "--provider", "reference", "--shell", bomb]).exits(1).says(["1 GiB or more", "is kept"]);
    assert_eq!((project.sh("git count-objects -v"), project.branches()), (before, vec![]));
}

/// Makes `$git` behave as version 2.33 does. That adds files anywhere, and misses one that has appeared where it expects none.
const GIT_2_33: &str = r#"
    case " $* " in
      *' version ') echo 'git version 2.33.0'; exit ;;
      *' --sparse '*) echo "error: unknown option 'sparse'" >&2; exit 129 ;;
      *' add -A ' | *' add -u ') set -- "$@" --sparse ;;
    esac
    exec "$git" -c sparse.expectFilesOutsideOfPatterns=true "$@""#;

#[test]
fn a_sparse_checkout_is_captured_by_new_and_old_git() {
    let project = Project::new();
    project.sh("mkdir in out; echo old | tee in/file in/deleted out/é out/absent; commit_all folders
        git sparse-checkout init --cone; git sparse-checkout set in
        mkdir out; echo new | tee in/file out/é out/added; rm in/deleted");
    let check = |name: &str| {
        project.write("../plan.toml", format!("[[task]]\nid = '{name}'\nrun = 'grep . in/* out/a* out/é'"));
        Ran::from(&mut with_own_programs(&project, &["run", "../plan.toml", "--dirty"])).exits(0);
        let seen = project.run(&["logs", name, "--raw"]).stdout();
        assert_eq!(seen, "in/file:new\nout/absent:old\nout/added:new\nout/é:new\n", "{name}");
    };
    check("new");
    stand_in(&project, "git", &format!("git='{}'{GIT_2_33}", project.sh("command -v git")));
    check("old");
}
