//! Reaching a host as its user does: their config, their agent, their known hosts.

mod certificates;

use std::process::Stdio;

use sandfan_testkit::{Project, Ran, Relay, Sshd, wait_until};

use crate::{Sandfan, finish};

const TASK: &str = "[[task]]\nid = 't'\nprovider = 'lab'\nrun = 'echo x >x'\n";
const BY_ALIAS: &str = "[providers.lab]\nkind = 'ssh'\nhost = 'lab'\n";

/// Writes `~/.ssh/config`, in which `lab` is the server.
fn configure(project: &Project, sshd: &Sshd, more: &str) {
    project.write(
        "../home/.ssh/config",
        format!("Include {}/.ssh/more\nHost lab\nHostName 127.0.0.1\nPort {}\n", project.home().display(), sshd.port),
    );
    project.write("../home/.ssh/more", format!("Host lab\n{more}\n"));
    project.write("../home/.ssh/known_hosts", sshd.read("known_hosts"));
    project.write("../plan.toml", format!("{BY_ALIAS}{TASK}"));
}

fn with_key(sshd: &Sshd) -> String {
    format!("IdentityFile {}\n", sshd.file("key").display())
}

fn run(project: &Project) -> Ran {
    project.run(&["run", "../plan.toml"])
}

#[test]
fn cutting_the_connection_loses_no_byte_and_reruns_nothing() {
    let (sshd, project) = (Sshd::start(""), Project::new());
    let (relay, done) = (Relay::to(sshd.port), project.top().join("done"));
    let count = format!(
        "echo ran >>tally; n=0; until [ -e {done:?} ]; do seq $((n + 1)) $((n += 5000)); sleep 0.05; done; echo $n >last; exit 3"
    );
    project.write(
        "../plan.toml",
        format!("{}[[task]]\nid = 't'\nprovider = 'lab'\nrun = '{count}'", sshd.table(relay.port)),
    );
    let runner =
        project.cli(&["run", "../plan.toml", "--json"]).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut length = 0;
    for cuts in 0..5 {
        let before = length;
        wait_until("more output has come", || {
            length = project.run(&["logs", "t", "--raw"]).0.stdout.len();
            length > before + 50_000 && sshd.read("log").matches("Accepted publickey").count() > cuts
        });
        relay.cut();
    }
    project.write("../done", "");
    assert_eq!(finish(runner).exits(1).tasks("exit_code")[0], 3);
    let last: u32 = project.sh("git show agent/shell/t:last").parse().unwrap();
    assert!(
        project.run(&["logs", "t", "--raw"]).stdout()
            == (1..=last).map(|number| format!("{number}\n")).collect::<String>()
    );
    assert_eq!((project.sh("git show agent/shell/t:tally").as_str(), sshd.workspaces()), ("ran", 0));
}

#[test]
fn cuts_at_any_moment_cost_nothing() {
    let (sshd, project) = (Sshd::start(""), Project::new());
    let (relay, tally) = (Relay::to(sshd.port), project.top().join("tally"));
    let task = |n| format!("[[task]]\nid = 't{n}'\nprovider = 'lab'\nrun = 'echo {n} | tee -a {tally:?} x'\n");
    project.write("../plan.toml", sshd.table(relay.port) + &(0..12).map(task).collect::<String>());
    let mut runner = project.spawn(&["run", "../plan.toml", "-j", "2"]);
    wait_until("the run has begun", || project.root().join(".git/sandfan/runs").exists());
    let logins = || sshd.read("log").matches("Accepted publickey").count();
    for pause in (1..).map(|round| 100 + 23 * round) {
        std::thread::sleep(std::time::Duration::from_millis(pause));
        let before = logins();
        relay.cut();
        // A host on which no login ever gets through counts as down, and a busy machine logs in slowly.
        wait_until("it logs in again, or ends", || logins() > before || runner.try_wait().unwrap().is_some());
        if runner.try_wait().unwrap().is_some() {
            break;
        }
    }
    finish(runner).exits(0);
    assert_eq!((project.sh("wc -l <../tally").as_str(), project.branches().len(), sshd.workspaces()), ("12", 12, 0));
}

#[test]
fn jump_hosts_and_proxy_commands_come_from_the_users_config() {
    let (sshd, jump, project) = (Sshd::start(""), Sshd::start(""), Project::new());
    let known = format!("jump {}{}", jump.read("host_key.pub"), sshd.read("known_hosts"));
    let gate = format!("Host gate\nHostName 127.0.0.1\nPort {}\nHostKeyAlias jump\n{}", jump.port, with_key(&jump));
    let through_ssh = "ProxyCommand ssh -F %d/.ssh/config -o UserKnownHostsFile=%d/.ssh/known_hosts -W %h:%p gate";
    for (way, logins) in [("ProxyJump gate", 1), ("ProxyJump gate,gate", 3), (through_ssh, 4)] {
        configure(
            &project,
            &sshd,
            &format!("{}{}\n{gate}", with_key(&sshd), way.replace("%d", project.home().to_str().unwrap())),
        );
        project.write("../home/.ssh/known_hosts", &known);
        run(&project).exits(0);
        assert_eq!(jump.read("log").matches("Accepted publickey").count(), logins, "{way}");
    }
    project.write("../home/.ssh/known_hosts", sshd.read("known_hosts"));
    configure(&project, &sshd, &format!("{}ProxyJump gate\n{gate}", with_key(&sshd)));
    run(&project).exits(2).says(["host key of jump is unknown"]);
    configure(&project, &sshd, "ProxyCommand sh -c 'echo no such codespace >&2'");
    run(&project).exits(2).says(["ProxyCommand says: no such codespace"]);
}

#[test]
fn a_key_with_a_passphrase_works_through_the_agent() {
    let (sshd, project) = (Sshd::start(""), Project::new());
    configure(&project, &sshd, "");
    let authorized = sshd.file("authorized_keys");
    project.sh(&format!("cd ~/.ssh; ssh-keygen -q -t rsa -b 2048 -N '' -f plain; cp plain.pub {authorized:?}; cp plain id_rsa; ssh-keygen -q -p -N phrase -f id_rsa"));
    run(&project).exits(2).says(["refused the login", "id_rsa (it has a passphrase)", "ssh-add"]);
    // More keys than the server allows tries, with the right one last.
    let load = "cd ~/.ssh; for n in 1 2 3 4 5 6 7; do ssh-keygen -q -t ed25519 -N '' -f k$n; ssh-add -q k$n; done; ssh-add -q plain";
    let script = format!("({load}); {} run ../plan.toml", crate::SANDFAN);
    Ran::from(project.command("ssh-agent").args(["sh", "-ec", &script])).exits(0);
    // The server hangs up after too many tries, which is a refusal too.
    project.sh("rm ~/.ssh/id_rsa ~/.ssh/k?");
    Ran::from(project.command("ssh-agent").args(["sh", "-ec", &script])).exits(2).says(["refused the login"]);
}

#[test]
fn host_keys_are_strict() {
    let (sshd, project) = (Sshd::start(""), Project::new());
    configure(&project, &sshd, &with_key(&sshd));
    let (host, key, other) = (format!("[127.0.0.1]:{}", sshd.port), sshd.read("host_key.pub"), sshd.read("key.pub"));
    let with = |known: String| {
        project.write("../home/.ssh/known_hosts", known);
        run(&project)
    };
    with(String::new()).exits(2).says(["is unknown", "SHA256:", "ssh lab"]);
    with(format!("# note\n{host} {other}")).exits(2).says(["has changed", "known_hosts:2", "ssh-keygen -R"]);
    with(format!("{host} {key}@revoked * {key}")).exits(2).says(["is revoked"]);
    configure(&project, &sshd, &format!("{}RevokedHostKeys {}", with_key(&sshd), sshd.file("host_key.pub").display()));
    run(&project).exits(2).says(["is revoked in"]);
    configure(&project, &sshd, &with_key(&sshd));
    project
        .plan(&format!("{BY_ALIAS}host_keys = 'accept-new'\n{TASK}"), &[])
        .exits(2)
        .says(["plan.toml:4:1", "your own"]);
    assert!(!sshd.read("log").contains("Accepted") && !project.root().join(".git/sandfan").exists());

    project.write("../plan.toml", format!("{BY_ALIAS}{TASK}"));
    with(format!("{host} {other}{host}\t{key}")).exits(0);
    with(format!("127.0.0.1 {key}")).exits(0);
    with(format!("127.0.0.1 {key}{host} {other}")).exits(2).says(["has changed"]);
    with(format!("\u{feff}@revoked 127.0.0.1 {key}{host} {key}")).exits(2).says(["is revoked"]);
    with(format!("{host} {}", sshd.read("host_rsa.pub"))).exits(0);
    project.sh("ssh-keygen -q -H -f ~/.ssh/known_hosts");
    run(&project).exits(0);

    project.write("../home/.config/sandfan/config.toml", "[providers.lab]\nhost_keys = 'accept-new'");
    let ecdsa = project.sh("ssh-keygen -q -t ecdsa -N '' -f ../ecdsa; cat ../ecdsa.pub");
    with(format!("{host} {ecdsa}")).exits(2).says(["has changed"]);
    with("# no newline".into()).exits(0);
    assert_eq!(project.sh(&format!("ssh-keygen -F '{host}' -f ~/.ssh/known_hosts | grep -c ssh-ed25519")), "1");
}

#[test]
fn each_way_to_fail_has_its_own_message_and_leaves_nothing() {
    let (sshd, project) = (Sshd::start(""), Project::new());
    let plan = |table: String| project.plan(&(table + TASK), &[]).exits(2);
    plan(sshd.table(sshd.port).replace("/key", "/host_key")).says(["refused the login", "host_key"]);
    assert_eq!(sshd.read("log").matches("authenticating user").count(), 1, "a refused login is not repeated");
    plan(sshd.table(sshd.port).replace("/key", "/missing")).says(["cannot read `identity_file`"]);
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    plan(sshd.table(closed)).says(["cannot reach 127.0.0.1", "refused"]);
    plan(BY_ALIAS.replace("'lab'", "'-oProxyCommand=x'")).says(["plan.toml:1:1", "not a host or user name"]);
    project
        .run(&["run", "--provider", "ssh", "--shell", "true"])
        .exits(2)
        .says(["needs a [providers.ssh] table", "`host`"]);
    assert_eq!(sshd.workspaces(), 0);
    project.assert_tidy();
}
