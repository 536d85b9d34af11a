//! Pulls images, with the user's registry logins.

use std::collections::HashMap;
use std::time::Duration;

use bollard::Docker;
use bollard::auth::DockerCredentials;
use bollard::errors::Error as DockerError;
use bollard::query_parameters::CreateImageOptions;
use docker_credential::DockerCredential;
use futures::{Stream, StreamExt};
use sandfan_core::text::one_line;
use sandfan_core::{Error, ErrorKind, Progress, Result, Spec};
use sandfan_process::check_image;

use crate::errors::{Purpose, answer, failed};
use crate::platform::Platform;

/// The key under which `docker login` keeps Docker Hub's login.
const HUB: &str = "https://index.docker.io/v1/";
/// A credential helper may wait for a keychain that nobody will unlock.
const HELPER_TIME: Duration = Duration::from_secs(30);
/// How long a pull may go with no news.
const PULL_SILENCE: Duration = Duration::from_secs(600);

pub(crate) fn registry(image: &str) -> &str {
    match image.split_once('/') {
        Some(("docker.io" | "index.docker.io", _)) => HUB,
        Some((host, _)) if host.contains(['.', ':']) || host == "localhost" => host,
        _ => HUB,
    }
}

/// With no tag, the daemon would pull every one.
fn with_tag(image: &str) -> String {
    let has_tag = image.rsplit('/').next().is_some_and(|name| name.contains([':', '@']));
    if has_tag { image.into() } else { format!("{image}:latest") }
}

pub(crate) async fn login(registry: &str) -> Option<DockerCredentials> {
    let server = registry.to_owned();
    let look_up = tokio::task::spawn_blocking(move || {
        docker_credential::get_credential(&server).or_else(|_| docker_credential::get_podman_credential(&server))
    });
    let login = DockerCredentials { serveraddress: Some(registry.into()), ..Default::default() };
    Some(match tokio::time::timeout(HELPER_TIME, look_up).await.ok()?.ok()?.ok()? {
        DockerCredential::IdentityToken(token) => DockerCredentials { identitytoken: Some(token), ..login },
        DockerCredential::UsernamePassword(user, password) => {
            DockerCredentials { username: Some(user), password: Some(password), ..login }
        }
    })
}

/// The next item of a stream from the daemon, which has no time limit of its own.
pub(crate) async fn next_within<T>(
    limit: Duration,
    what: &str,
    stream: &mut (impl Stream<Item = T> + Unpin),
) -> Result<Option<T>> {
    let stalled =
        |_| Error::new(ErrorKind::Timeout, format!("cannot {what}: the daemon has been silent for {limit:?}"));
    tokio::time::timeout(limit, stream.next()).await.map_err(stalled)
}

/// Pulls `image` unless the daemon has it for this platform.
pub(crate) async fn ensure(client: &Docker, image: &str, platform: Option<&Platform>, spec: &Spec) -> Result<()> {
    check_image(image)?;
    match client.inspect_image(image).await.if_there("look for the image")? {
        None => pull(client, image, platform, spec).await,
        Some(_) => replace_if_foreign(client, image, platform, spec).await,
    }
}

/// Pulls `image` again if the daemon has it for another platform.
pub(crate) async fn replace_if_foreign(
    client: &Docker,
    image: &str,
    platform: Option<&Platform>,
    spec: &Spec,
) -> Result<()> {
    let Some(platform) = platform else { return Ok(()) };
    let at_hand = client.inspect_image(image).await.if_there("look for the image")?;
    let Some(foreign) = at_hand.filter(|at_hand| !platform.fits(at_hand)) else { return Ok(()) };
    pull(client, image, Some(platform), spec).await.map_err(|error| {
        let architecture = one_line(foreign.architecture.unwrap_or_default(), 70);
        Error::new(error.kind(), format!("the daemon has {image} for {architecture}, not {platform}; {error:#}"))
    })
}

async fn pull(client: &Docker, image: &str, platform: Option<&Platform>, spec: &Spec) -> Result<()> {
    spec.report(Progress::Step(format!("pulling {image}")));
    let platform = Platform::parameter(platform);
    let options = CreateImageOptions { from_image: Some(with_tag(image)), platform, ..Default::default() };
    let mut pull = client.create_image(Some(options), None, login(registry(image)).await).boxed();
    let mut layers = HashMap::new();
    while let Some(news) = next_within(PULL_SILENCE, &format!("pull {image}"), &mut pull).await? {
        let news = news.map_err(|error| pull_error(image, error))?;
        if let (Some("Downloading"), Some(layer), Some(detail)) =
            (news.status.as_deref(), news.id, news.progress_detail)
        {
            layers.insert(layer, [detail.current, detail.total].map(Option::unwrap_or_default));
            let [done, total] = [0, 1].map(|which| layers.values().map(|bytes| bytes[which] as f64 / 1e6).sum::<f64>());
            spec.report(Progress::Step(format!("pulling {image}: {done:.0} of {total:.0} MB")));
        }
    }
    Ok(())
}

/// The daemon passes on the registry's refusal as text, with much the same status for all.
fn pull_error(image: &str, error: DockerError) -> Error {
    let said = one_line(answer(&error).unwrap_or_default(), 400);
    let mentions = |words: &[&str]| words.iter().any(|word| said.to_lowercase().contains(word));
    let login =
        if registry(image) == HUB { "docker login".into() } else { format!("docker login {}", registry(image)) };
    let (kind, message) = if mentions(&["no matching manifest", "no image found in", "no match for platform"]) {
        (ErrorKind::NotFound, format!("{image} is not made for this platform: set `platform` to one that it has"))
    } else if mentions(&["not found", "manifest unknown", "does not exist", "name unknown"]) {
        (ErrorKind::NotFound, format!("there is no image {image}: check its name, or run `{login}` if it is private"))
    } else if mentions(&["unauthorized", "no basic auth", "denied", "authentication required"]) {
        (ErrorKind::Auth, format!("the registry refused the login for {image}: run `{login}`"))
    } else if mentions(&["toomanyrequests"]) {
        (ErrorKind::RateLimited, format!("the registry limits pulls of {image}: wait, or run `{login}`"))
    } else {
        return failed(&format!("pull the image {image}, which is not on this machine"), error);
    };
    Error::new(kind, format!("{message} ({said})"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_get_a_tag_and_a_registry() {
        let cases = [
            ("node", "node:latest", HUB),
            ("team/app:1", "team/app:1", HUB),
            ("localhost:5000/app", "localhost:5000/app:latest", "localhost:5000"),
            ("registry.example/a/b@sha256:00", "registry.example/a/b@sha256:00", "registry.example"),
        ];
        for (name, tagged, host) in cases {
            assert_eq!((with_tag(name).as_str(), registry(name), check_image(name).is_ok()), (tagged, host, true));
        }
        assert!(["", "../containers/x", "a?b", "a b", "-a"].iter().all(|name| check_image(name).is_err()));
    }
}
