use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use sandfan_core::{Chunk, Command, Workspace};
use tokio::io::AsyncWriteExt;

use super::Outcome;
use super::helpers::{pattern, read_until, scratch_word, sh};
use crate::context::Cx;

checks![
    output_arrives_while_the_command_runs,
    every_byte_value_is_delivered_at_once,
    a_split_character_and_all_bytes_are_unchanged,
    stream_and_exec_agree,
    both_streams_carry_megabytes_in_order,
    trickles_and_floods_in_turn_arrive_whole,
    a_slow_reader_loses_nothing,
    an_unread_stream_holds_back_its_command_and_no_other,
    the_parts_work_from_separate_tasks,
    dropping_stdin_ends_the_input,
    a_waiting_write_fails_when_the_command_ends,
    dropping_the_output_lets_the_command_finish,
    closing_its_output_does_not_end_a_command,
];

fn stdout_of(chunks: &[Chunk]) -> Vec<u8> {
    let stdout =
        chunks.iter().filter_map(|chunk| if let Chunk::Stdout(bytes) = chunk { Some(&bytes[..]) } else { None });
    stdout.collect::<Vec<_>>().concat()
}

async fn output_arrives_while_the_command_runs(cx: Cx) -> Outcome {
    let talk = Command::shell(r#"printf 'name? '; read -r name; echo "hello $name""#).piped_stdin();
    let mut process = cx.shared().await?.stream(&talk).await?;
    read_until(&mut process, "name? ").await?;
    process.stdin().write_all(b"you\n").await?;
    process.stdin().flush().await?;
    read_until(&mut process, "hello you\n").await?;
    ensure_eq!(process.wait().await?.code(), 0);
    Ok(())
}

async fn every_byte_value_is_delivered_at_once(cx: Cx) -> Outcome {
    let mut process = cx.shared().await?.stream(&Command::new("cat").piped_stdin()).await?;
    for byte in [0, b'\r', 0x04, 0x7f, 0xc3, 0xfe, 0xff] {
        process.stdin().write_all(&[byte]).await?;
        process.stdin().flush().await?;
        ensure_eq!(process.next().await.transpose()?, Some(Chunk::Stdout(vec![byte].into())));
    }
    Ok(())
}

async fn a_split_character_and_all_bytes_are_unchanged(cx: Cx) -> Outcome {
    let script = r"head -c 8191 /dev/zero | tr '\0' a; printf '\342\202'; sleep 1; printf '\254'; cat";
    let all: Vec<u8> = (0..=255).collect();
    let chunks: Vec<_> =
        cx.shared().await?.stream(&Command::shell(script).input(all.clone())).await?.try_collect().await?;
    ensure!(stdout_of(&chunks) == [&[b'a'; 8191], "€".as_bytes(), &all].concat(), "the bytes were changed");
    Ok(())
}

async fn stream_and_exec_agree(cx: Cx) -> Outcome {
    let workspace = cx.shared().await?;
    let command = Command::shell("cat <<EOF\n$0\nEOF\nprintf 'no newline' >&2; exit 7").arg("it's \"quoted\" #");
    let streamed = workspace.stream(&command).await?.wait_with_output(1000).await?;
    ensure_eq!(streamed, workspace.exec(&command).await?);
    ensure_eq!((streamed.stdout_text().as_ref(), streamed.status.code()), ("it's \"quoted\" #\n", 7));
    Ok(())
}

async fn both_streams_carry_megabytes_in_order(cx: Cx) -> Outcome {
    let input = pattern(4_000_000);
    let workspace = cx.shared().await?;
    let copy = Command::shell(format!("cat >{0}; cat {0} >&2 & cat {0}; wait; rm {0}", scratch_word(&workspace)));
    let output = workspace.stream(&copy.input(input.clone())).await?.wait_with_output(usize::MAX).await?;
    ensure!(output.stdout == input, "stdout has {} wrong bytes", output.stdout.len());
    ensure!(output.stderr == input, "stderr has {} wrong bytes", output.stderr.len());
    Ok(())
}

/// This is more than some transports keep of a command's output, in pieces of every size.
async fn trickles_and_floods_in_turn_arrive_whole(cx: Cx) -> Outcome {
    let round =
        "n=0; while [ $((n += 1)) -le 40 ]; do head -c $((n * 1000)) /dev/zero; done; head -c 3000000 /dev/zero";
    let script = format!("rounds() {{ for _ in 1 2 3; do {round}; done; }}; rounds >&2 & rounds; wait");
    let output = cx.shared().await?.stream(&Command::shell(script)).await?.wait_with_output(0).await?;
    ensure_eq!((output.stdout_dropped, output.stderr_dropped, output.status.code()), (11_460_000, 11_460_000, 0));
    Ok(())
}

/// The pause is longer than some transports keep the output of a command that has ended.
async fn a_slow_reader_loses_nothing(cx: Cx) -> Outcome {
    let workspace = cx.shared().await?;
    let read_late = async |length: usize, command: Command| {
        let process = workspace.stream(&command.args(["-c", &length.to_string(), "/dev/zero"])).await?;
        tokio::time::sleep(Duration::from_secs(4)).await;
        let output = process.wait_with_output(0).await?;
        ensure_eq!((output.stdout_dropped, output.status.code()), (length as u64, 0));
        Outcome::Ok(())
    };
    let commands = [Command::new("head"), Command::new("head").piped_stdin()];
    let sizes = [300_000, 1_200_000, 1_700_000, 2_500_000].into_iter().zip(commands.into_iter().cycle());
    futures::future::try_join_all(sizes.map(|(length, command)| read_late(length, command))).await.map(drop)
}

async fn an_unread_stream_holds_back_its_command_and_no_other(cx: Cx) -> Outcome {
    let workspace = cx.shared().await?;
    let done = scratch_word(&workspace);
    let flood = workspace.stream(&Command::shell(format!("head -c 100000000 /dev/zero; : >{done}"))).await?;
    tokio::time::sleep(Duration::from_secs(2)).await;
    ensure_eq!(sh(&workspace, format!("[ -e {done} ] && echo buffered || echo waiting")).await?, "waiting");
    ensure_eq!(flood.wait_with_output(0).await?.stdout_dropped, 100_000_000);
    Ok(())
}

async fn the_parts_work_from_separate_tasks(cx: Cx) -> Outcome {
    let (mut stdin, output, handle) = cx.shared().await?.stream(&Command::new("cat").piped_stdin()).await?.split();
    let input = pattern(2_000_000);
    let write = async {
        stdin.write_all(&input).await?;
        stdin.shutdown().await
    };
    let (written, chunks, status) = tokio::join!(write, output.try_collect::<Vec<_>>(), handle.wait());
    written?;
    ensure!(stdout_of(&chunks?) == input, "the bytes were changed");
    ensure_eq!(status?, handle.clone().wait().await?);
    Ok(())
}

async fn dropping_stdin_ends_the_input(cx: Cx) -> Outcome {
    let (stdin, mut output, _) =
        cx.shared().await?.stream(&Command::shell("cat; echo end").piped_stdin()).await?.split();
    drop(stdin);
    read_until(&mut output, "end").await.map(drop)
}

async fn a_waiting_write_fails_when_the_command_ends(cx: Cx) -> Outcome {
    let deaf = Command::shell("sleep 2; exit 6").piped_stdin();
    let (mut stdin, output, handle) = cx.shared().await?.stream(&deaf).await?.split();
    drop(output);
    let flood = async {
        while stdin.write_all(&[b'a'; 64 * 1024]).await.is_ok() {
            tokio::task::yield_now().await;
        }
    };
    let patience = async {
        handle.wait().await.ok();
        tokio::time::sleep(Duration::from_secs(20)).await;
    };
    let has_failed = tokio::select! { () = flood => true, () = patience => false };
    ensure!(has_failed, "a write to stdin did not fail, although the command had ended");
    ensure_eq!(handle.wait().await?.code(), 6);
    Ok(())
}

async fn dropping_the_output_lets_the_command_finish(cx: Cx) -> Outcome {
    let noisy = Command::shell("head -c 20000000 /dev/zero && exit 5");
    let (_, output, handle) = cx.shared().await?.stream(&noisy).await?.split();
    drop(output);
    ensure_eq!(handle.wait().await?.code(), 5);
    Ok(())
}

async fn closing_its_output_does_not_end_a_command(cx: Cx) -> Outcome {
    let process = cx.shared().await?.stream(&Command::shell("exec >&- 2>&-; sleep 1; exit 9")).await?;
    ensure_eq!(process.wait().await?.code(), 9);
    Ok(())
}
