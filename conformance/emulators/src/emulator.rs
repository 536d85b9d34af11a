use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use crate::api::Api;
use crate::world::World;
use crate::{Fault, Options, Recorded, Sandbox, Traffic, machine, server};

/// A running emulator. It has threads of its own, so it suits any caller, async or not.
/// Dropping it ends every sandbox and removes their disks.
#[derive(derive_more::Debug)]
#[debug("Emulator({:?} at {})", world.options.vendor, world.url())]
pub struct Emulator {
    world: Arc<World>,
    api: Arc<dyn Api>,
    stop: CancellationToken,
    thread: Option<JoinHandle<()>>,
}

impl Emulator {
    /// Starts an emulator. It fails if this machine cannot make sandboxes.
    pub fn start(options: Options) -> io::Result<Self> {
        options.check()?;
        machine::check_support()?;
        let tcp = TcpListener::bind((Ipv4Addr::LOCALHOST, options.port))?;
        let world = Arc::new(World::new(options, tcp.local_addr()?.port())?);
        let unix = UnixListener::bind(world.socket())?;
        let (api, stop) = (world.options.vendor.api(world.clone()), CancellationToken::new());
        let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
        let serve = {
            let _inside = runtime.enter();
            stop.clone().run_until_cancelled_owned(server::listen(tcp, unix, world.clone(), api.clone())?)
        };
        let thread = Some(std::thread::spawn(move || _ = runtime.block_on(serve)));
        Ok(Self { world, api, stop, thread })
    }

    /// The variables that point sandfan, and the vendor's Python SDK, at the emulator.
    pub fn environment(&self) -> BTreeMap<&'static str, String> {
        let mut variables = self.api.environment();
        if self.world.options.tls {
            variables.insert("SSL_CERT_FILE", self.world.certificate().display().to_string());
        }
        variables
    }

    /// Its base URL.
    pub fn url(&self) -> String {
        self.world.url()
    }

    /// A Unix socket that serves the same, for a client in another network namespace.
    pub fn socket(&self) -> PathBuf {
        self.world.socket()
    }

    /// The sandboxes that exist, in any state.
    pub fn sandboxes(&self) -> Vec<Sandbox> {
        self.api.tick();
        self.api.sandboxes()
    }

    /// Makes a sandbox disappear, as when the vendor loses its host.
    pub fn vanish(&self, id: &str) {
        self.api.vanish(id);
    }

    /// Moves the service's clock on. Clocks inside sandboxes stay as they are.
    pub fn advance(&self, time: Duration) {
        self.world.advance(time);
        self.api.tick();
    }

    /// Gives `fault` to the next request whose `METHOD /path` holds `route`, or each of its parts
    /// between `*`. With a `$` last, it must end there. Faults queue up.
    pub fn inject(&self, route: &str, fault: Fault) {
        self.world.faults.lock().script(route, fault);
    }

    /// How many faults from [`inject`](Self::inject) are still waiting for their request.
    pub fn faults_pending(&self) -> usize {
        self.world.faults.lock().pending()
    }

    /// What it has served so far.
    pub fn traffic(&self) -> Traffic {
        *self.world.traffic.lock()
    }

    /// What the service would keep in its own logs: each method and URL, and the bodies that the vendor logs.
    pub fn log(&self) -> Vec<String> {
        self.world.log.lock().clone()
    }

    /// Every request so far, if [`Options::record`] is on.
    pub fn requests(&self) -> Vec<Recorded> {
        self.world.recorded.lock().clone()
    }
}

impl Drop for Emulator {
    fn drop(&mut self) {
        self.stop.cancel();
        self.thread.take().map(JoinHandle::join);
        for sandbox in self.api.sandboxes() {
            self.api.vanish(&sandbox.id);
        }
    }
}
