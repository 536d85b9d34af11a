//! OpenSSH's own client, with what `sandfan ws ssh-config --json` printed.

use serde_json::Value;

use crate::{Project, Ran};

/// Asserts that `ssh` and `scp` reach the workspace as `user`, and that both of its keys are checked.
pub fn check_ssh_login(project: &Project, access: &Value, user: &str, env: &[(&str, String)]) {
    let [host, path, config] = ["host", "path", "config"].map(|field| access[field].as_str().unwrap());
    project.write("../ssh_config", config);
    let client = |program: &str, args: &[&str]| {
        Ran::from(
            project.command(program).args(["-F", "../ssh_config", "-o", "BatchMode=yes"]).args(args).envs(env.to_vec()),
        )
    };
    assert_eq!(
        client("ssh", &[host, &format!("id -un; cat {path}/README")]).exits(0).stdout(),
        format!("{user}\nhello\n")
    );
    project.write("../sent", vec![0xff; 300_000]);
    client("scp", &["../sent", &format!("{host}:{path}/sent")]).exits(0);
    assert_eq!(client("ssh", &["sandfan-try", &format!("wc -c <{path}/sent; exit 7")]).exits(7).stdout(), "300000\n");

    project.sh(&format!("ssh-keygen -qt ed25519 -N '' -f ../other; echo {host} $(cat ../other.pub) >../other_hosts"));
    client("ssh", &["-o", "UserKnownHostsFile=../other_hosts", host, "true"])
        .exits(255)
        .says(["Host key verification failed"]);
    let lines: Vec<_> = config.lines().filter(|line| !line.contains("IdentityFile")).collect();
    project.write("../ssh_config", lines.join("\n"));
    client("ssh", &["-i", "../other", host, "true"]).exits(255).says(["Permission denied (publickey)"]);
}
