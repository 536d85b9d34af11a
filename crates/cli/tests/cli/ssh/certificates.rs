//! Hosts that prove who they are with a certificate.

use sandfan_testkit::{Project, Ran, Sshd};

use super::{configure, with_key};
use crate::Sandfan;

/// A server with the host key `../host`, which the keys `../ca` and `../other` can sign.
struct Host {
    project: Project,
    sshd: Sshd,
}

impl Host {
    fn start(key_type: &str) -> Self {
        let project = Project::new();
        project.sh(&format!("for key in host ca other; do ssh-keygen -q -t {key_type} -N '' -f ../$key; done"));
        project.sh("ssh-keygen -q -h -I test -s ../ca ../host.pub");
        let top = project.top().display();
        let sshd = Sshd::start(&format!("HostKey {top}/host\nHostCertificate {top}/host-cert.pub"));
        configure(&project, &sshd, &with_key(&sshd));
        Self { project, sshd }
    }

    /// The server reads its certificate again for each connection.
    fn certify(&self, options: &str) {
        self.project.sh(&format!("ssh-keygen -q -h -I test {options} ../host.pub"));
    }

    fn public(&self, key: &str) -> String {
        self.project.sh(&format!("cat ../{key}.pub")) + "\n"
    }

    fn connect(&self, known_hosts: &str) -> Ran {
        self.project.write("../home/.ssh/known_hosts", known_hosts);
        self.project.write("../home/.config/sandfan/config.toml", super::BY_ALIAS);
        self.project.run(&["ws", "ls", "--provider", "lab"])
    }
}

#[test]
fn a_certificate_from_a_known_authority_is_enough() {
    for key_type in ["ed25519", "ecdsa", "rsa -b 2048"] {
        let host = Host::start(key_type);
        let ca = host.public("ca");
        for options in ["", "-n elsewhere,127.0.0.1 -V -1h:+1h", "-n '127.0.0.*'"] {
            host.certify(&format!("-s ../ca {options}"));
            host.connect(&format!("@cert-authority [127.0.0.1]:{} {ca}", host.sshd.port)).exits(0);
        }
        host.connect(&format!("@cert-authority 127.0.0.* {ca}")).exits(0);

        configure(&host.project, &host.sshd, &format!("{}HostKeyAlias gpu.lab", with_key(&host.sshd)));
        host.certify("-s ../ca -n gpu.lab");
        host.connect(&format!("@cert-authority *.lab {ca}")).exits(0);
    }
}

#[test]
fn a_certificate_must_be_for_this_host_in_date_and_from_its_authority() {
    let host = Host::start("rsa -b 2048");
    let (ca, key) = (host.public("ca"), host.public("host"));
    let trusted = format!("@cert-authority * {ca}");
    host.connect(&format!("@cert-authority *.example {ca}")).exits(1).says(["is unknown"]);
    host.connect(&format!("* {ca}")).exits(1).says(["has changed"]);
    host.certify("-s ../other");
    host.connect(&trusted).exits(1).says(["is unknown", "no @cert-authority line"]);

    // Not even a user who takes new hosts on trust gets past these.
    configure(&host.project, &host.sshd, &format!("{}StrictHostKeyChecking accept-new", with_key(&host.sshd)));
    let faults = [
        ("-n elsewhere", "is for elsewhere, not 127.0.0.1"),
        ("-V -2d:-1d", "has expired"),
        ("-V +1d:+2d", "is not valid yet"),
        ("-O critical:unknown@example.com", "critical options"),
        ("-t ssh-rsa", "SHA-1"),
    ];
    for (options, complaint) in faults {
        host.certify(&format!("-s ../ca {options}"));
        host.connect(&trusted).exits(1).says([complaint]);
    }
    assert!(!host.sshd.read("log").contains("Accepted"));
    host.connect(&format!("{trusted}* {key}")).exits(0);
}

#[test]
fn a_revoked_key_or_authority_is_refused_whatever_else_vouches_for_the_host() {
    let host = Host::start("ed25519");
    let trusted = format!("@cert-authority * {}* {}", host.public("ca"), host.public("host"));
    for (key, role) in [("host", "the host key"), ("host-cert", "the host key"), ("ca", "the certificate authority")] {
        configure(&host.project, &host.sshd, &with_key(&host.sshd));
        let revoked = format!("{trusted}@revoked * {}", host.public(key));
        host.connect(&revoked).exits(1).says([role, "is revoked at", "known_hosts:3"]);

        let list = format!("RevokedHostKeys {}/{key}.pub", host.project.top().display());
        configure(&host.project, &host.sshd, &(with_key(&host.sshd) + &list));
        host.connect(&trusted).exits(1).says([role, "is revoked in"]);
    }
    assert!(!host.sshd.read("log").contains("Accepted"));
    configure(&host.project, &host.sshd, &with_key(&host.sshd));
    host.connect(&format!("{trusted}@revoked * {}", host.public("other"))).exits(0);
}
