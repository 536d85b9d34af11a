//! Lists and inspects containers. Podman has states that Docker lacks, for which bollard refuses the whole reply.

use bollard::Docker;
use bollard::errors::Error as DockerError;
use bollard::models::{ContainerInspectResponse, ContainerSummary};
use bollard::query_parameters::ListContainersOptions;
use serde::de::DeserializeOwned;
use serde_json::Value;

type Reply<T> = Result<T, DockerError>;

pub(crate) async fn list(client: &Docker, options: ListContainersOptions) -> Reply<Vec<ContainerSummary>> {
    client.list_containers(Some(options)).await.or_else(read_again)
}

pub(crate) async fn inspect(client: &Docker, container: &str) -> Reply<ContainerInspectResponse> {
    client.inspect_container(container, None).await.or_else(read_again)
}

/// Reads a refused reply with Docker's names for the states.
fn read_again<T: DeserializeOwned>(error: DockerError) -> Reply<T> {
    let DockerError::JsonDataError { contents, .. } = &error else { return Err(error) };
    let mut reply: Value = serde_json::from_str(contents)?;
    if let Some(summaries) = reply.as_array_mut() {
        summaries.iter_mut().filter_map(|summary| summary.get_mut("State")).for_each(rename);
    } else if let Some(state) = reply.pointer_mut("/State/Status") {
        rename(state);
    }
    Ok(serde_json::from_value(reply)?)
}

fn rename(state: &mut Value) {
    *state = match state.as_str() {
        Some("configured" | "initialized") => "created".into(),
        Some("stopped") => "exited".into(),
        Some("unknown") => "".into(),
        _ => return,
    };
}

#[cfg(test)]
mod tests {
    use bollard::models::{ContainerStateStatusEnum as Status, ContainerSummaryStateEnum as State};

    use super::*;

    fn refused(contents: &str) -> DockerError {
        DockerError::JsonDataError { message: String::new(), contents: contents.into(), column: 0 }
    }

    #[test]
    fn podmans_states_get_dockers_names() {
        let list = r#"[{"State": "stopped"}, {"State": "initialized"}, {"State": "running"}]"#;
        let list: Vec<ContainerSummary> = read_again(refused(list)).unwrap();
        let states = Vec::from_iter(list.into_iter().filter_map(|summary| summary.state));
        assert_eq!(states, [State::EXITED, State::CREATED, State::RUNNING]);
        let details: ContainerInspectResponse = read_again(refused(r#"{"State": {"Status": "stopped"}}"#)).unwrap();
        assert_eq!(details.state.unwrap().status, Some(Status::EXITED));
    }
}
