//! Forwards ports on our loopback to the host's, as `ssh -L` does.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use sandfan_core::{Context, Result};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use crate::pool::{Pool, Purpose};

/// The tunnels of one workspace, by the port that they lead to. Dropping this closes them.
#[derive(Debug, Default)]
pub(crate) struct Tunnels(Mutex<HashMap<u16, (u16, AbortOnDropHandle<()>)>>);

impl Tunnels {
    /// Returns our port that leads to the host's `port`.
    pub(crate) async fn open(&self, pool: &Arc<Pool>, port: u16) -> Result<u16> {
        let mut tunnels = self.0.lock().await;
        if let Some((local, _)) = tunnels.get(&port) {
            return Ok(*local);
        }
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.context(|| "cannot listen on loopback")?;
        let local = listener.local_addr().context(|| "cannot listen on loopback")?.port();
        tunnels.insert(port, (local, AbortOnDropHandle::new(tokio::spawn(serve(listener, pool.clone(), port)))));
        Ok(local)
    }
}

async fn serve(listener: TcpListener, pool: Arc<Pool>, port: u16) {
    let mut clients = JoinSet::new();
    while let Ok((client, _)) = listener.accept().await {
        while clients.try_join_next().is_some() {}
        clients.spawn(forward(client, pool.clone(), port));
    }
}

async fn forward(mut client: TcpStream, pool: Arc<Pool>, port: u16) {
    match pool.open(Purpose::Port(port)).await {
        Ok((channel, _lease)) => _ = tokio::io::copy_bidirectional(&mut client, &mut channel.into_stream()).await,
        Err(error) => tracing::debug!(%error, "cannot forward a connection"),
    }
}
