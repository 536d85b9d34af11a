//! Forwards ports on our loopback to a workspace's, as `ssh -L` does.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use sandfan_core::{Context, Endpoint, Result};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

const PAUSE: Duration = Duration::from_millis(100);

/// The tunnels of one workspace, by the port that they lead to. Dropping this closes them.
#[derive(Debug, Default)]
pub struct Tunnels(Mutex<HashMap<u16, (Endpoint, AbortOnDropHandle<()>)>>);

impl Tunnels {
    /// Returns our end of the tunnel to `port`. If there is none yet it starts one, which gives
    /// each connection to `forward`.
    pub async fn open<F>(&self, port: u16, forward: impl Fn(TcpStream) -> F + Send + 'static) -> Result<Endpoint>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let mut tunnels = self.0.lock().await;
        if let Some((endpoint, _)) = tunnels.get(&port) {
            return Ok(endpoint.clone());
        }
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.context(|| "cannot listen on loopback")?;
        let address = listener.local_addr().context(|| "cannot listen on loopback")?;
        let serve = async move {
            let mut clients = JoinSet::new();
            loop {
                let client = accept(&listener).await;
                while clients.try_join_next().is_some() {}
                let forwarding = forward(client);
                clients.spawn(async {
                    if let Err(error) = forwarding.await {
                        tracing::debug!(%error, "cannot forward a connection");
                    }
                });
            }
        };
        let endpoint = Endpoint::new(format!("http://{address}"), true);
        tunnels.insert(port, (endpoint.clone(), AbortOnDropHandle::new(tokio::spawn(serve))));
        Ok(endpoint)
    }
}

/// What fails here passes: descriptors have run out, or a client has gone already.
async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((client, _)) => return client,
            Err(error) => tracing::debug!(%error, "cannot accept a connection"),
        }
        tokio::time::sleep(PAUSE).await;
    }
}
