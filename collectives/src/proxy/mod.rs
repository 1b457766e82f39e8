//! The network proxy. It hands the messages that workers post in their queues to a provider, and flags them when
//! they are done. One proxy serves every backend and provider.
//!
//! A backend that runs on the calling thread polls the proxy itself. A background thread polls for the other
//! backends, and answers peers while the caller is in no call.

mod call_log;
mod forecast;
mod one_sided;
mod pace;
mod sources;
mod traffic;

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use weftline_hal_core::exec::{Network, Pump};
use weftline_hal_core::memory::{Mapping, Staging};
use weftline_hal_core::net::Endpoint;
use weftline_hal_core::{Bytes, Device, Error, Result};

pub(crate) use self::call_log::CallLog;
use self::forecast::Announced;
pub(crate) use self::forecast::Forecast;
pub(crate) use self::one_sided::{Target, Targets};
use self::pace::Pace;
pub(crate) use self::sources::{Source, Sources};
use self::traffic::Traffic;
use crate::geometry::Geometry;
use crate::health::Health;
use crate::numa;
use crate::sync::lock;

/// The time between the thread's polls for a blocking backend that is in no call, while peers can write to windows.
const WINDOW_NAP: Duration = Duration::from_millis(1);
/// The time between polls for a blocking backend that is in no call, while there is no window.
const IDLE_NAP: Duration = Duration::from_millis(20);

/// An endpoint, and the memory that is registered with it and must be dropped after it.
pub(crate) struct RegisteredEndpoint {
    pub endpoint: Box<dyn Endpoint>,
    /// The queues and the one-sided inbox, in host memory of [`Proxy::staging_size`].
    pub staging: Arc<dyn Staging>,
    /// Device memory of the same size as `staging`, if the NIC can reach the device.
    pub mirror: Option<Arc<dyn Mapping>>,
}

/// The parts of a communicator that its proxy works with.
#[derive(Clone)]
pub(crate) struct ProxyContext {
    pub device: Arc<dyn Device>,
    pub health: Arc<Health>,
    pub calls: Arc<CallLog>,
    pub targets: Arc<Targets>,
}

pub(crate) struct Proxy {
    shared: Arc<Shared>,
    network: Network,
    forecast: Option<Forecast>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    traffic: Mutex<Traffic>,
    stopping: AtomicBool,
}

impl Proxy {
    /// The host memory that a proxy needs: the queues, and then room for a one-sided message.
    pub fn staging_size(geometry: &Geometry) -> Bytes {
        Bytes(geometry.workers as usize * geometry.queue_size.0 + one_sided::INBOX_SIZE.0)
    }

    /// The size of the inbox at the end of the staging. The proxy does not need it zeroed, so set-up's trial may
    /// use it.
    pub const SPARE: Bytes = one_sided::INBOX_SIZE;

    pub fn start(context: ProxyContext, net: RegisteredEndpoint, geometry: &Geometry) -> Result<Self> {
        let (memory, mirror) = (net.staging.clone(), net.mirror.as_ref().map(|mirror| mirror.address()));
        let takes_loans = net.endpoint.takes_loans();
        let traffic = Traffic::new(context.clone(), net, geometry);
        let shared = Arc::new(Shared { traffic: Mutex::new(traffic), stopping: AtomicBool::new(false) });
        let mut network = Network::new(memory, geometry.queue_size, shared.clone());
        (network.mirror, network.takes_loans) = (mirror, takes_loans);
        let thread = std::thread::Builder::new().name("weftline-net".into());
        let announced = (!context.device.executor().limits(1).blocking).then(Arc::<Announced>::default);
        let (serving, watched) = (shared.clone(), announced.clone());
        let serve = move || {
            numa::move_to(context.device.info().numa_node);
            match watched {
                Some(announced) => serving.serve_device(&context, &announced),
                None => serving.serve_absent_caller(&context),
            }
        };
        let thread = thread.spawn(serve).map_err(|cause| Error::system("starting a thread", cause))?;
        let forecast = announced.map(|announced| Forecast { announced, thread: thread.thread().clone() });
        Ok(Self { shared, network, forecast, thread: Some(thread) })
    }

    /// What launches must be announced to, unless the backend polls for itself.
    pub fn forecast(&self) -> Option<Forecast> {
        self.forecast.clone()
    }

    /// Where registered buffers are made known to the NIC, if it reaches device memory.
    pub fn sources(&self) -> Option<Sources> {
        self.network.mirror.map(|_| Sources(Arc::downgrade(&self.shared)))
    }

    pub fn network(&self) -> Network {
        self.network.clone()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.stopping.store(true, Ordering::Relaxed);
        if let Some(thread) =
            self.thread.take().filter(|thread| thread.thread().id() != std::thread::current().id())
        {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

impl Shared {
    fn is_serving(&self, health: &Health) -> bool {
        !self.stopping.load(Ordering::Relaxed) && !health.status().is_stopped()
    }

    fn serve_absent_caller(&self, ProxyContext { health, targets, .. }: &ProxyContext) {
        while self.is_serving(health) {
            if !self.traffic.try_lock().is_ok_and(|mut traffic| traffic.poll_for_absent_caller()) {
                std::thread::park_timeout(if targets.is_empty() { IDLE_NAP } else { WINDOW_NAP });
            }
        }
    }

    fn serve_device(&self, ProxyContext { health, targets, .. }: &ProxyContext, announced: &Announced) {
        // Linux would let each nap run 50 µs over.
        let _ = rustix::thread::set_current_timer_slack(NonZeroU64::new(1000));
        let (mut pace, mut launches) = (Pace::new(), 0);
        while self.is_serving(health) {
            let latest = announced.launches.load(Ordering::Relaxed);
            if self.poll() | (std::mem::replace(&mut launches, latest) != latest) {
                pace.note_activity();
                continue;
            }
            let messages = announced.messages.load(Ordering::Relaxed);
            // Peers may write to a window at any time.
            pace.rest(|| lock(&self.traffic).finished_messages() != messages || !targets.is_empty());
        }
    }
}

impl Pump for Shared {
    fn poll(&self) -> bool {
        lock(&self.traffic).poll()
    }

    fn wait(&self, limit: Duration) {
        lock(&self.traffic).wait(limit);
    }
}
