//! Making communicators.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use weftline_collectives::{
    Algorithms, Communicator, Config, Exclusions, Features, MAX_RANKS, Membership, Model, UniqueId,
};
use weftline_hal_core::net::{AddressFamily, NicFilter};
use weftline_hal_core::{Algorithm, Bytes, Error, Rank, Result};
use weftline_hal_support::sockets::parse_ports;

use crate::environment::{self, flag, number, seconds, setting, text};
use crate::launcher::{Launch, Root};
use crate::{discovery, networks, registry};

/// The settings for new [`Communicator`]s.
///
/// Each has an environment variable, which is read on connecting and only if the option is not set here.
#[derive(Clone, Default)]
#[must_use]
pub struct Builder {
    backend: Option<String>,
    device: Option<usize>,
    net: Option<String>,
    nics: Option<String>,
    algorithms: Option<Algorithms>,
    excluded: Option<Exclusions>,
    interface: Option<String>,
    family: Option<AddressFamily>,
    ports: Option<RangeInclusive<u16>>,
    root: Option<String>,
    token: Option<String>,
    timeout: Option<Duration>,
    silence: Option<Duration>,
    needs_majority: Option<bool>,
    patient: bool,
    hold: Option<Duration>,
    default_hold: Duration,
    graph_mixing: Option<bool>,
    disabled: Option<Features>,
    reproducible: Option<bool>,
    scratch: Option<Bytes>,
    max_workers: Option<u32>,
    model: Option<Model>,
    trace_folder: Option<PathBuf>,
    plugins: Option<Vec<PathBuf>>,
    sequence_origin: u64,
    refusal: Option<Error>,
}

/// How a rank's device is chosen when the builder names none.
#[derive(Clone, Copy)]
enum DeviceChoice {
    /// The calling thread's current device, or else this number modulo the devices.
    CurrentOr(usize),
    /// This number modulo the devices.
    Numbered(usize),
}

impl Builder {
    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// The backend: `"host"`, `"cuda"`, or `"auto"` for the best that is usable (`WEFTLINE_BACKEND`).
    pub fn backend(self, name: impl Into<String>) -> Self {
        Self { backend: Some(name.into()), ..self }
    }

    /// The index of the backend's device. By default it is the calling thread's current device if it has
    /// one, and otherwise the ranks of a host take its devices in turn.
    pub fn device(self, index: usize) -> Self {
        Self { device: Some(index), ..self }
    }

    /// The network provider for ranks with no link between them (`WEFTLINE_NET`): `"auto"`, `"tcp"`,
    /// `"ucx"`, `"mpi"`, `"ofi"`, `"ofi:PROVIDER"`, or a list to try in order, such as `"ofi:psm3,tcp"`.
    pub fn net(self, name: impl Into<String>) -> Self {
        Self { net: Some(name.into()), ..self }
    }

    /// The cards that UCX and libfabric may use (`WEFTLINE_NICS`), as a [filter](NicFilter) such as `"mlx5_0:1,mlx5_1"`
    /// or `"^=mlx5_2"`. If it leaves none, `"auto"` goes on to TCP, and a provider that is named fails.
    pub fn nics(self, filter: impl Into<String>) -> Self {
        Self { nics: Some(filter.into()), ..self }
    }

    /// The algorithm for every collective, or `None` for the model's choice (`WEFTLINE_ALGO`).
    pub fn algorithm(self, algorithm: impl Into<Option<Algorithm>>) -> Self {
        self.algorithms(algorithm.into().into())
    }

    /// Like [`Self::algorithm`], with a choice for each collective, such as `"all_reduce:tree".parse()?`.
    pub fn algorithms(self, algorithms: Algorithms) -> Self {
        Self { algorithms: Some(algorithms), ..self }
    }

    /// The algorithms that are not to be chosen, such as `Algorithm::Nvls` or `"nvls,all_reduce:tree".parse::<Exclusions>()?`
    /// (`WEFTLINE_EXCLUDE`). One that any rank excludes is excluded for all.
    pub fn exclude(self, algorithms: impl Into<Exclusions>) -> Self {
        Self { excluded: Some(algorithms.into()), ..self }
    }

    /// The network interface that carries this rank's traffic (`WEFTLINE_IFACE`). TCP stripes its traffic over a list
    /// such as `"eth0,eth1"`. By default the rank offers all its host's addresses, and peers keep one that works.
    pub fn interface(self, name: impl Into<String>) -> Self {
        Self { interface: Some(name.into()), ..self }
    }

    /// The only family of addresses that this rank offers to its peers (`WEFTLINE_FAMILY`). By default it offers both.
    pub fn family(self, family: AddressFamily) -> Self {
        Self { family: Some(family), ..self }
    }

    /// The TCP ports to listen on, for a host behind a firewall (`WEFTLINE_PORTS`, such as `40000-40099`).
    pub fn ports(self, ports: RangeInclusive<u16>) -> Self {
        Self { ports: Some(ports), ..self }
    }

    /// The `host:port` at which ranks that have no id meet (`WEFTLINE_ROOT`). It may name any host of the job, or a
    /// gateway that leads to rank 0.
    pub fn root(self, address: impl Into<String>) -> Self {
        Self { root: Some(address.into()), ..self }
    }

    /// The secret that admits a rank at the [root](Self::root) (`WEFTLINE_TOKEN`).
    ///
    /// By default it is the user's own, in `~/.config/weftline/secret`, which is made on first use. A blank
    /// token counts as none.
    pub fn token(self, token: impl Into<String>) -> Self {
        Self { token: Some(token.into()).filter(|token| !token.trim().is_empty()), ..self }
    }

    /// The longest that any one wait may last; 600 s by default (`WEFTLINE_TIMEOUT`, in seconds).
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// How long a host may be silent before all its ranks are lost; 60 s by default (`WEFTLINE_SILENCE`, in seconds).
    /// Silence is not noticed in less than 3 s.
    pub fn silence(self, silence: Duration) -> Self {
        Self { silence: Some(silence), ..self }
    }

    /// Whether only a majority of the ranks that may still live can [shrink](Communicator::shrink), as by default
    /// (`WEFTLINE_MAJORITY`). Without that, both sides of a partition go on.
    pub fn majority(self, needs_majority: bool) -> Self {
        Self { needs_majority: Some(needs_majority), ..self }
    }

    /// Whether joining, calls and splits wait for late ranks with no deadline, and only warn of them. The timeout
    /// then bounds the wait for a rank that has joined and does not answer. It is off by default.
    pub fn patient(self, patient: bool) -> Self {
        Self { patient, ..self }
    }

    /// Makes a failed call hold its stream until the communicator is aborted, left, shrunk or dropped. After `grace`
    /// the stream ends in a device error instead. By default it goes on at once (`WEFTLINE_HOLD`, in seconds).
    pub fn hold(self, grace: Duration) -> Self {
        Self { hold: Some(grace), ..self }
    }

    /// The hold if neither [`Self::hold`] nor `WEFTLINE_HOLD` gives one. It is for a layer under a framework, whose own
    /// reads know nothing of the communicator and would take a failed call's output for a result.
    pub fn default_hold(self, grace: Duration) -> Self {
        Self { default_hold: grace, ..self }
    }

    /// Whether a graph's replays are ordered with the communicator's other launches, as they are by default
    /// (`WEFTLINE_GRAPH_MIXING`). Turn it off only for a graph that cannot have event nodes, and order them yourself.
    pub fn graph_mixing(self, graph_mixing: bool) -> Self {
        Self { graph_mixing: Some(graph_mixing), ..self }
    }

    /// What must not be used (`WEFTLINE_DISABLE`).
    pub fn disable(self, features: Features) -> Self {
        Self { disabled: Some(features), ..self }
    }

    /// Whether a result's bits must depend only on the inputs and the number of ranks
    /// (`WEFTLINE_REPRODUCIBLE`).
    pub fn reproducible(self, reproducible: bool) -> Self {
        Self { reproducible: Some(reproducible), ..self }
    }

    /// The most scratch memory per rank; by default 32 MiB for each rank of the job, from 64 to 256 MiB (`WEFTLINE_SCRATCH`, such as `16M`).
    pub fn scratch(self, size: Bytes) -> Self {
        Self { scratch: Some(size), ..self }
    }

    /// The most thread blocks for one call on an accelerator (`WEFTLINE_MAX_WORKERS`).
    pub fn max_workers(self, workers: u32) -> Self {
        Self { max_workers: Some(workers), ..self }
    }

    /// The figures and measured times behind the choice of algorithm (`WEFTLINE_MODEL`, a file).
    pub fn model(self, model: Model) -> Self {
        Self { model: Some(model), ..self }
    }

    /// Where each rank saves its [last calls](Communicator::report) as a Chrome trace when the
    /// communicator fails (`WEFTLINE_TRACE_DIR`).
    pub fn trace_folder(self, folder: impl Into<PathBuf>) -> Self {
        Self { trace_folder: Some(folder.into()), ..self }
    }

    /// The plug-ins to [load](crate::load_plugin) first (`WEFTLINE_PLUGINS`).
    ///
    /// # Safety
    /// As for [`load_plugin`](crate::load_plugin), whenever this builder or a clone of it connects.
    ///
    /// ```compile_fail,E0133
    /// let _ = weftline::Builder::new().plugins(["libacme.so"]);
    /// ```
    pub unsafe fn plugins(self, paths: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        Self { plugins: Some(paths.into_iter().map(Into::into).collect()), ..self }
    }

    /// Makes connecting fail with `reason`, here and on the ranks that wait for this one. It is for a rank that has
    /// found a fault in its own settings, and would leave the others waiting if it merely stayed away.
    pub fn decline(self, reason: Error) -> Self {
        Self { refusal: Some(reason), ..self }
    }

    /// Where sequence numbers start, so that tests can reach their wrap.
    #[doc(hidden)]
    pub fn sequence_origin(self, sequence_origin: u64) -> Self {
        Self { sequence_origin, ..self }
    }

    /// Joins as one of `size` ranks that all hold `id`, and returns once all have. An id serves once.
    pub fn connect(&self, id: UniqueId, rank: impl Into<Rank>, size: usize) -> Result<Communicator> {
        let rank = rank.into();
        self.join(Membership::with_id(id, rank, size), DeviceChoice::CurrentOr(rank.index()))
    }

    /// Joins as one of `size` ranks that meet at the [root](Self::root).
    pub fn connect_at_root(&self, rank: impl Into<Rank>, size: usize) -> Result<Communicator> {
        let rank = rank.into();
        self.join(self.at_root(rank, size, None)?, DeviceChoice::CurrentOr(rank.index()))
    }

    /// Joins the job of the launcher that started this process. With no launcher, the job has one rank.
    /// It is an error if a launcher has given the process a rank, but the others cannot be found.
    ///
    /// Under `mpirun` the ranks meet through MPI, unless a [root](Self::root) is set. A program that uses
    /// MPI itself must therefore initialise it before this call.
    pub fn connect_from_env(&self) -> Result<Communicator> {
        let Some(launch) = Launch::from_env()? else { return self.connect(UniqueId::loopback()?, 0, 1) };
        let membership = self.meet(&launch).map_err(|error| error.on_rank(launch.rank))?;
        self.join(membership, DeviceChoice::CurrentOr(launch.local_rank))
    }

    /// Makes all `size` ranks of a job in this process, for threads or for one thread with
    /// [`Group`](crate::Group)s. They take the backend's devices in turn, unless one is named.
    pub fn connect_all(&self, size: usize) -> Result<Vec<Communicator>> {
        if size == 0 || size > MAX_RANKS {
            return Err(Error::invalid(format!(
                "a communicator needs at least 1 rank and at most {MAX_RANKS}, not {size}"
            )));
        }
        let id = UniqueId::loopback()?;
        let membership = |rank: usize| Membership::with_id(id, Rank(rank as u32), size);
        std::thread::scope(|scope| {
            let mut threads = Vec::new();
            for rank in 0..size {
                let join = move || self.join(membership(rank), DeviceChoice::Numbered(rank));
                match std::thread::Builder::new().spawn_scoped(scope, join) {
                    Ok(thread) => threads.push(thread),
                    // Arriving as a rank that cannot exist ends the bootstrap for the ranks that have started.
                    Err(cause) => {
                        return Err(Communicator::decline(
                            &membership(size),
                            Error::system("starting a thread", cause),
                        ));
                    }
                }
            }
            threads
                .into_iter()
                .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect()
        })
    }

    fn meet(&self, launch: &Launch) -> Result<Membership> {
        let is_root_set = setting(self.root.clone(), "ROOT", text)?.is_some();
        if launch.size == 1 && !is_root_set {
            return Ok(Membership::with_id(UniqueId::loopback()?, launch.rank, 1));
        }
        #[cfg(feature = "mpi")]
        if launch.root.is_none() && !is_root_set && launch.can_meet_through_mpi() {
            let timeout = setting(self.timeout, "TIMEOUT", seconds)?.unwrap_or(Membership::DEFAULT_TIMEOUT);
            let make = || match setting(self.interface.clone(), "IFACE", text)? {
                None if launch.is_local => UniqueId::loopback(),
                name => UniqueId::within(name.as_deref(), self.family),
            };
            return Ok(Membership::with_id(
                crate::mpi::share_id(launch, timeout, make)?,
                launch.rank,
                launch.size,
            ));
        }
        self.at_root(launch.rank, launch.size, launch.root.clone())
            .map_err(|error| error.during(format_args!("under {}", launch.launcher_name())))
    }

    fn at_root(&self, rank: Rank, size: usize, default: Option<Root>) -> Result<Membership> {
        let (address, token) =
            (setting(self.root.clone(), "ROOT", text)?, setting(self.token.clone(), "TOKEN", text)?);
        // Ranks that are given both a root and a token meet whatever has started each of them.
        let (derived, job) = default
            .filter(|_| address.is_none() || token.is_none())
            .map(|root| (root.address, root.job))
            .unzip();
        let address = address.or(derived).ok_or_else(|| {
            Error::invalid("the ranks have nowhere to meet")
                .with_hint("set WEFTLINE_ROOT to a free port on one of the job's hosts, as host:port")
        })?;
        Ok(Membership::with_root(address, token.unwrap_or_default(), rank, size)
            .of_job(job.unwrap_or_default()))
    }

    fn join(&self, mut membership: Membership, choice: DeviceChoice) -> Result<Communicator> {
        environment::warn_of_unknown_names();
        let mut configure = || {
            membership.patient = self.patient;
            membership.interface = setting(self.interface.clone(), "IFACE", text)?;
            membership.family = setting(self.family, "FAMILY", str::parse)?;
            membership.timeout = setting(self.timeout, "TIMEOUT", seconds)?.unwrap_or(membership.timeout);
            membership.ports = setting(self.ports.clone(), "PORTS", parse_ports)?;
            membership.silence = setting(self.silence, "SILENCE", seconds)?.unwrap_or(membership.silence);
            membership.needs_majority = setting(self.needs_majority, "MAJORITY", flag)?.unwrap_or(true);
            self.refusal.clone().map_or_else(|| self.config(choice), Err)
        };
        match configure() {
            Ok(config) => Communicator::connect(membership, config),
            Err(error) => Err(Communicator::decline(&membership, error)),
        }
    }

    fn config(&self, choice: DeviceChoice) -> Result<Config> {
        match &self.plugins {
            // SAFETY: the caller of `plugins` has vouched for them.
            Some(paths) => unsafe { registry::load_plugins(paths)? },
            None => registry::load_from_environment()?,
        }
        let given = self.backend.as_deref().map(discovery::find).transpose()?;
        let backend =
            setting(given, "BACKEND", discovery::find)?.map_or_else(|| discovery::find("auto"), Ok)?;
        let devices = backend.device_count()?;
        let index = self.device.unwrap_or_else(|| match choice {
            DeviceChoice::CurrentOr(number) => backend.current_device().unwrap_or(number % devices),
            DeviceChoice::Numbered(number) => number % devices,
        });
        let mut config = Config::new(backend.open(index)?);

        config.nics = NicFilter::new(&setting(self.nics.clone(), "NICS", text)?.unwrap_or_default());
        let providers = |names: &str| networks::providers(names, &config.nics);
        let given = self.net.as_deref().map(providers).transpose()?;
        config.providers = setting(given, "NET", providers)?.map_or_else(|| providers("auto"), Ok)?;
        config.excluded = setting(self.excluded, "EXCLUDE", str::parse)?.unwrap_or_default();
        config.algorithms = setting(self.algorithms, "ALGO", str::parse)?.unwrap_or_default();
        config.disabled = setting(self.disabled, "DISABLE", str::parse)?.unwrap_or(config.disabled);
        config.reproducible =
            setting(self.reproducible, "REPRODUCIBLE", flag)?.unwrap_or(config.reproducible);
        config.scratch = setting(self.scratch, "SCRATCH", str::parse)?;
        config.max_workers = setting(self.max_workers, "MAX_WORKERS", number)?;
        config.model = setting(self.model.clone(), "MODEL", |path| Model::from_file(Path::new(path)))?
            .unwrap_or_default();
        config.trace_folder = setting(self.trace_folder.clone(), "TRACE_DIR", |path| Ok(path.into()))?;
        (config.patient, config.hold) =
            (self.patient, setting(self.hold, "HOLD", seconds)?.unwrap_or(self.default_hold));
        config.graph_mixing = setting(self.graph_mixing, "GRAPH_MIXING", flag)?.unwrap_or(true);
        config.sequence_origin = self.sequence_origin;
        Ok(config)
    }
}
