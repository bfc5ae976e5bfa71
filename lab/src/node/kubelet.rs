//! A kubelet's streaming endpoints, with no container behind them.

use std::process::{Command, Stdio};
use std::sync::Arc;

use aws_lc_rs::digest;
use base64::prelude::*;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use percent_encoding::percent_decode_str;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc::UnboundedReceiver;

use super::spdy::{self, Stream};
use crate::sandbox::{self, Sandbox};
use crate::sim::{self, Answer, Seen};

/// Answers a request to the kubelet. Attach runs `cat`, every forwarded port echoes, and the container's log
/// follows the sandbox's `app.log`.
pub fn answer(mut seen: Seen, sandbox: &Arc<Sandbox>) -> Answer {
    let mut answer = match (seen.path().split('/').nth(1).unwrap(), seen.header("upgrade")) {
        _ if !seen.certified => sim::text(401, "only the apiserver may call"),
        ("containerLogs", _) => follow_log(sandbox.clone()),
        // An apiserver translates only the newest WebSocket protocol into SPDY, so this older one arrives as it is.
        ("exec", Some("websocket")) if seen.header("sec-websocket-protocol") == Some("v4.channel.k8s.io") => {
            exec_over_websocket(seen, sandbox)
        }
        (_, upgrade) if upgrade != Some("SPDY/3.1") => sim::text(400, "only SPDY is spoken here"),
        ("exec", _) if seen.query("command") == Some("refuse") => {
            sim::text(418, "this container takes no visitors")
        }
        (endpoint, _) => {
            let (forwards, sandbox) = (endpoint == "portForward", sandbox.clone());
            let upgrade = seen.head.extensions.remove::<OnUpgrade>().unwrap();
            let protocol = if forwards { "portforward.k8s.io" } else { "v4.channel.k8s.io" };
            // Go does not split a header at commas, so each offered protocol has to arrive on its own header line.
            assert!(
                seen.head.headers.get_all("x-stream-protocol-version").iter().any(|offer| offer == protocol)
            );
            tokio::spawn(async move {
                let streams = spdy::accept(upgrade.await.ok()?);
                if forwards { echo_ports(streams).await } else { run(&seen, &sandbox, streams).await }
            });
            switch(&[("upgrade", "SPDY/3.1"), ("x-stream-protocol-version", protocol)])
        }
    };
    answer.headers_mut().remove("audit-id");
    sim::early(answer)
}

fn switch(headers: &[(&'static str, &str)]) -> Answer {
    let mut answer = sim::text(101, "");
    for (name, value) in headers.iter().chain(&[("connection", "Upgrade")]) {
        answer.headers_mut().insert(*name, value.parse().unwrap());
    }
    answer
}

fn command(seen: &Seen, sandbox: &Sandbox) -> Command {
    let words = seen.head.uri.query().unwrap().split('&').filter_map(|pair| pair.strip_prefix("command="));
    let mut words =
        words.map(|word| percent_decode_str(&word.replace('+', " ")).decode_utf8_lossy().into_owned());
    let mut command = sandbox.command(words.next().unwrap_or("cat".into()));
    command.args(words);
    command
}

/// Serves an exec over WebSocket. It supports only commands that have no input and a short output.
fn exec_over_websocket(mut seen: Seen, sandbox: &Sandbox) -> Answer {
    let key = format!("{}258EAFA5-E914-47DA-95CA-C5AB0DC85B11", seen.header("sec-websocket-key").unwrap());
    let accept = BASE64_STANDARD.encode(digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, key.as_bytes()));
    let (upgrade, command) = (seen.head.extensions.remove::<OnUpgrade>().unwrap(), command(&seen, sandbox));
    tokio::spawn(async move {
        let message =
            |channel: u8, text: &str| [&[0x82, text.len() as u8 + 1, channel], text.as_bytes()].concat();
        let frames = [
            message(1, &sandbox::run(command).await.ok()),
            message(3, r#"{"status":"Success"}"#),
            vec![0x88, 0],
        ];
        let mut socket = TokioIo::new(upgrade.await.ok()?);
        socket.write_all(&frames.concat()).await.ok()?;
        socket.shutdown().await.ok()
    });
    switch(&[
        ("upgrade", "websocket"),
        ("sec-websocket-accept", &accept),
        ("sec-websocket-protocol", "v4.channel.k8s.io"),
    ])
}

fn follow_log(sandbox: Arc<Sandbox>) -> Answer {
    let (answer, feed) = sim::feed("text/plain");
    tokio::spawn(async move {
        let mut command = sandbox.command("tail");
        command.args(["-c", "+1", "-s", "0.1", "-F", "app.log"]).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut tail = tokio::process::Command::from(command).kill_on_drop(true).spawn().unwrap();
        let (mut log, mut buffer) = (tail.stdout.take().unwrap(), vec![0; 32 * 1024]);
        let pass_on = async {
            while let Ok(length @ 1..) = log.read(&mut buffer).await {
                feed.send(buffer[..length].to_vec()).await;
            }
        };
        tokio::select! {
            () = pass_on => {}
            () = feed.closed() => {}
        }
    });
    answer
}

/// Echoes the data of each forwarded connection. The client opens an error stream and then a data stream for each.
async fn echo_ports(mut streams: UnboundedReceiver<Stream>) -> Option<()> {
    loop {
        let (errors, data) = (streams.recv().await?, streams.recv().await?);
        let (near, far) = tokio::io::duplex(64 * 1024);
        tokio::spawn(async move {
            tokio::join!(data.outgoing.clone().copy_from(far), data.copy_to(near));
            errors.outgoing.copy_from(&b""[..]).await;
        });
    }
}

async fn run(seen: &Seen, sandbox: &Sandbox, mut streams: UnboundedReceiver<Stream>) -> Option<()> {
    let errors = streams.recv().await?.outgoing;
    let mut next_if = async |flag| if seen.query(flag).is_some() { streams.recv().await } else { None };
    let (stdin, stdout, stderr) = (next_if("input").await, next_if("output").await, next_if("error").await);

    let mut command = command(seen, sandbox);
    let piped = |stream: &Option<Stream>| if stream.is_some() { Stdio::piped() } else { Stdio::null() };
    command.stdin(piped(&stdin)).stdout(piped(&stdout)).stderr(piped(&stderr));
    let mut child = tokio::process::Command::from(command).kill_on_drop(true).spawn().unwrap();

    stdin.zip(child.stdin.take()).map(|(stream, pipe)| tokio::spawn(stream.copy_to(pipe)));
    let out =
        stdout.zip(child.stdout.take()).map(|(stream, pipe)| tokio::spawn(stream.outgoing.copy_from(pipe)));
    let err =
        stderr.zip(child.stderr.take()).map(|(stream, pipe)| tokio::spawn(stream.outgoing.copy_from(pipe)));
    futures_util::future::join_all(out.into_iter().chain(err)).await;
    let status = match child.wait().await.ok()?.code()? {
        0 => json!({"metadata": {}, "status": "Success"}),
        code => {
            let causes = [json!({"reason": "ExitCode", "message": code.to_string()})];
            json!({"metadata": {}, "status": "Failure", "reason": "NonZeroExitCode", "details": {"causes": causes}})
        }
    };
    errors.clone().copy_from(status.to_string().as_bytes()).await;
    // The client closes when it has read everything. Closing first could reset the connection and lose unread data.
    tokio::time::timeout(std::time::Duration::from_secs(30), streams.recv()).await.ok();
    errors.close_connection().await;
    Some(())
}
