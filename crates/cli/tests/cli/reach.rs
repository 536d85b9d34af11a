//! `ws shell`, `ws cp` and `ws url`, on every provider that has what they need.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};

use pty_process::Size;
use sandfan_testkit::{GNU_IMAGE, Project, Sshd, wait_until};

use crate::{SANDFAN, Sandfan, finish, signal};

/// Removes the workspace `w`, also after a failed assertion.
struct Discard<'a>(&'a Project);

impl Drop for Discard<'_> {
    fn drop(&mut self) {
        self.0.run(&["ws", "destroy", "w", "--discard"]);
    }
}

fn exercise(project: &Project, provider: &str) {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
    project.run(&["ws", "create", "--provider", provider, "--name", "w", "--port", &port]).exits(0);
    let _discard = Discard(project);
    shell(project);
    copy(project);
    url(project, &port, if provider == "docker" { "0.0.0.0" } else { "127.0.0.1" });
}

fn shell(project: &Project) {
    project.run(&["ws", "shell", "w"]).exits(125).says(["not a terminal"]);
    let (terminal, device) = pty_process::blocking::open().unwrap();
    terminal.resize(Size::new(30, 90)).unwrap();
    let mut shell = project.on_terminal(&["ws", "shell", "w"]).spawn(device).unwrap();
    let type_and_await = |keys: &str, wanted: &str| {
        (&terminal).write_all(keys.as_bytes()).unwrap();
        let (mut screen, mut buffer) = (String::new(), [0; 4096]);
        while !screen.contains(wanted) {
            let length = (&terminal).read(&mut buffer).unwrap_or_else(|_| panic!("no {wanted:?} in {screen:?}"));
            screen += &String::from_utf8_lossy(&buffer[..length]);
        }
    };
    type_and_await("echo $(cat README) $(stty size)\n", "hello 30 90");
    terminal.resize(Size::new(40, 120)).unwrap();
    type_and_await(
        "until [ \"$(stty size)\" = '40 120' ]; do sleep 0.1; done; sh -c 'echo resi\"\"zed; exec sleep 600'\r",
        "resized",
    );
    type_and_await("\x03", "^C");
    (&terminal).write_all(b"exit 7\r").unwrap();
    assert_eq!(shell.wait().unwrap().code(), Some(7));
}

fn copy(project: &Project) {
    project.sh("mkdir -p ../data/deep ../back; printf 'a\\0' >../data/deep/file; echo : >../data/tool; chmod +x ../data/tool; ln -s deep ../data/link");
    for (from, to) in [
        ("../data", "w:"),
        ("../data/tool", "w:new/"),
        ("../data/deep/file", "w:-renamed"),
        ("w:data", "../back"),
        ("w:new/tool", "../back"),
        ("w:-renamed", "../back/x"),
    ] {
        project.run(&["ws", "cp", from, to]).exits(0);
    }
    project.sh("cd ..; diff -r data back/data; test -L back/data/link; test -x back/data/tool; test -x back/tool; cmp back/x data/deep/file");
    project.sh("echo secret >.env; chmod 600 .env");
    project.run(&["ws", "cp", "../repo/.", "w:data"]).exits(0).says(["left out: ../repo/./.git"]);
    project.run(&["ws", "cp", "w:data/.env", "../back"]).exits(0);
    assert_eq!(project.sh("ls -l ../back/.env | cut -c 1-10"), "-rw-------");
    project.run(&["ws", "cp", "w:", "../whole"]).exits(0).says(["left out: ./.git"]);
    project.run(&["ws", "cp", "w:missing", "../back"]).exits(1).says(["no file"]);
    project.run(&["ws", "cp", "a", "b"]).exits(2).says(["ID:PATH"]);
}

fn url(project: &Project, port: &str, address: &str) {
    project.sh(&format!("{SANDFAN} ws exec w -- sh -c 'python3 -m http.server -b {address} {port} >/dev/null 2>&1 &'"));
    let mut url = project.spawn(&["ws", "url", "w", port]);
    let line = BufReader::new(url.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let get = || {
        let (mut connection, mut reply) = (TcpStream::connect(line.strip_prefix("http://").unwrap())?, String::new());
        connection.write_all(b"GET /README HTTP/1.0\r\n\r\n")?;
        connection.read_to_string(&mut reply).map(|_| reply)
    };
    wait_until("the server answers", || get().is_ok_and(|reply| reply.ends_with("hello\n")));
    if url.try_wait().unwrap().is_none() {
        signal(&url, rustix::process::Signal::INT);
    }
    finish(url).exits(0);
}

#[test]
fn on_a_worktree() {
    exercise(&Project::new(), "worktree");
}

#[test]
fn in_a_container() {
    exercise(&crate::docker::project_on(GNU_IMAGE), "docker");
}

#[test]
fn over_ssh() {
    let (sshd, project) = (Sshd::start(""), Project::new());
    project.write("sandfan.toml", sshd.table(sshd.port));
    exercise(&project, "lab");
}

#[cfg(target_os = "linux")]
#[test]
fn an_ssh_tunnel_outlasts_a_shortage_of_descriptors() {
    let (sshd, project) = (Sshd::start(""), Project::new());
    project.write("sandfan.toml", sshd.table(sshd.port));
    project.run(&["ws", "create", "--provider", "lab", "--name", "w"]).exits(0);
    let _discard = Discard(&project);
    let mut limited = project.command("sh");
    limited.args(["-c", r#"ulimit -n 32; exec "$0" -vv ws url w "$1" 2>../log"#, SANDFAN, &sshd.port.to_string()]);
    let mut url = limited.stdout(std::process::Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(url.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let connect = || TcpStream::connect(line.strip_prefix("http://").unwrap());
    let crowd = Vec::from_iter((0..32).flat_map(|_| connect()));
    wait_until("it has run out", || project.sh("cat ../log").contains("cannot accept"));
    drop(crowd);
    let greeting = || BufReader::new(connect().ok()?).lines().next()?.ok();
    wait_until("it leads to the server again", || greeting().is_some_and(|line| line.starts_with("SSH-2.0")));
    url.kill().and_then(|()| url.wait()).unwrap();
}

#[test]
fn a_provider_without_the_capability_says_so() {
    let project = Project::new();
    project.run(&["ws", "create", "--provider", "reference", "--name", "w"]).exits(0);
    let _discard = Discard(&project);
    project.run(&["ws", "shell", "w"]).exits(125).says(["no terminals"]);
    project.run(&["ws", "url", "w", "80"]).exits(2).says(["cannot expose ports"]);
    copy(&project);
}
