//! Checkpoints. Their calls answer 200 at once, and say how they ended in a stream of JSON lines.

use std::time::Duration;

use sandfan_cloud::Machine;
use sandfan_core::{Checkpoints, Error, ErrorKind, Result, async_trait, random_token};
use sandfan_http::{Failure, Request};
use sandfan_process::{Script, Shell};
use serde_json::{Value, json};

use crate::KIND;
use crate::machine::SpriteMachine;

const MAX_TIME: Duration = Duration::from_secs(600);
const TRIES: u32 = 4;
const PAUSE: Duration = Duration::from_millis(500);

fn is_version(word: &str) -> bool {
    word.strip_prefix('v').is_some_and(|number| !number.is_empty() && number.bytes().all(|byte| byte.is_ascii_digit()))
}

impl SpriteMachine {
    /// Returns the words of the `complete` line. Without one, the call has not succeeded.
    async fn complete(&self, request: Request<'_>) -> Result<String, Failure> {
        let answer = request.deadline(Some(MAX_TIME)).send().await?;
        let lines: Vec<Value> = answer.text().lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
        let of_type = |wanted| lines.iter().find(|line| line["type"] == wanted);
        if let Some(line) = of_type("error") {
            let why = self.sprite.service().quote(line["error"].as_str().unwrap_or("it gave no reason"));
            let kind = if why.contains("not found") { ErrorKind::NotFound } else { ErrorKind::Other };
            return Err(Error::new(kind, format!("Sprites failed: {why}")).into());
        }
        let cut =
            || Failure::in_doubt(Error::new(ErrorKind::Transport, "Sprites ended its report before it was complete"));
        of_type("complete").map(|line| line["data"].as_str().unwrap_or_default().to_owned()).ok_or_else(cut)
    }

    /// What the comments of this workspace's checkpoints start with.
    pub(crate) fn comment(&self) -> String {
        format!("sandfan {}", self.layout().work().display())
    }

    /// The name of a checkpoint whose comment starts with `comment`.
    pub(crate) async fn find_checkpoint(&self, comment: &str) -> Result<Option<String>> {
        let answer = self.sprite.service().get(&[&self.sprite.name, "checkpoints"]).send_if_there().await?;
        let listed: Vec<Value> = answer.map(|answer| answer.json()).transpose()?.unwrap_or_default();
        let ours =
            listed.iter().filter(|entry| entry["comment"].as_str().is_some_and(|text| text.starts_with(comment)));
        Ok(ours.filter_map(|entry| entry["id"].as_str()).find(|id| is_version(id)).map(Into::into))
    }

    /// The answer has the checkpoint's name only inside a sentence. If that fails, or the answer is lost, the
    /// checkpoint is found by its unique comment.
    async fn checkpoint(&self) -> Result<String> {
        let sprite = &self.sprite;
        let comment = format!("{} {}", self.comment(), random_token(8));
        for tries in 1..=TRIES {
            let create = sprite.service().post(&[&sprite.name, "checkpoint"]).json(&json!({ "comment": comment }));
            match self.complete(create).await {
                Ok(words) => {
                    let mut words = words.split(|char: char| !char.is_ascii_alphanumeric());
                    if let Some(name) = words.find(|word| is_version(word)) {
                        return Ok(name.into());
                    }
                }
                Err(failure) if failure.in_doubt && tries < TRIES => tokio::time::sleep(PAUSE * tries).await,
                Err(failure) => return Err(sprite.diagnose(failure).await),
            }
            if let Some(name) = self.find_checkpoint(&comment).await? {
                return Ok(name);
            }
        }
        Err(Error::new(ErrorKind::Corrupt, "Sprites made a checkpoint, but does not say which"))
    }

    /// The sprite restarts some time after the answer. A marker file, made just before, is gone once it has.
    async fn roll_back(&self, name: &str) -> Result<()> {
        let sprite = &self.sprite;
        let shell = Shell::new(self.clone());
        let mark = self.layout().state().with_file_name(format!("restoring.{}", random_token(8)));
        let about_mark = |code| Script::new(code).var("mark", &mark);
        // A sprite that is too damaged for this must still be restored.
        let marking = about_mark(r#"mkdir -p "${mark%/*}" && : >"$mark""#);
        tokio::time::timeout(MAX_TIME / 20, shell.run(&marking)).await.ok();
        for tries in 1.. {
            match self.complete(sprite.service().post(&[&sprite.name, "checkpoints", name, "restore"])).await {
                Ok(_) => break,
                Err(failure) if failure.in_doubt && tries < TRIES => tokio::time::sleep(PAUSE * tries).await,
                Err(failure) => {
                    shell.run(&about_mark(r#"rm -f "$mark""#)).await.ok();
                    return Err(match sprite.diagnose(failure.clone()).await {
                        error if error.kind() == ErrorKind::WorkspaceLost => error,
                        _ => failure.error,
                    });
                }
            }
        }
        let restarted = async {
            loop {
                match shell.run(&about_mark(r#"[ ! -e "$mark" ]"#)).await {
                    Err(error) if error.kind() != ErrorKind::WorkspaceLost => tokio::time::sleep(PAUSE).await,
                    result => return result.map(drop),
                }
            }
        };
        let late = |_| Error::new(ErrorKind::Timeout, "the sprite has not come back in ten minutes");
        tokio::time::timeout(MAX_TIME, restarted).await.map_err(late)?
    }
}

#[async_trait]
impl Checkpoints for SpriteMachine {
    async fn create(&self) -> Result<String> {
        self.checkpoint().await.map_err(|error| error.during(KIND, "checkpoint"))
    }

    async fn restore(&self, name: &str) -> Result<()> {
        self.roll_back(name).await.map_err(|error| error.during(KIND, "restore"))
    }
}
