//! Opening the device, and everything that is made from it.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use engine::{Context, Domain, Injector, LinkKind, Settings};
use wire::cm::PortSpace;

use crate::handshake::CmId;
use crate::{
    Access, Buffer, Connection, DatagramSocket, Error, ErrorKind, Exposed, Listener, Path, Result, Setup,
    SharedReceiveQueue,
};

/// What carries requests to other hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Link {
    /// RoCE v2 between hosts, and shared memory on one.
    Roce,
    /// One TCP connection for each connection.
    Iwarp,
}

/// How to open a [`Device`]. Whatever is not set here comes from the variables that `softfabric run` sets.
///
/// ```
/// use std::time::Duration;
/// use softfabric::{Link, Options};
///
/// let device = Options::new().private().link(Link::Iwarp).timeout(Duration::from_secs(10)).open()?;
/// # Ok::<(), softfabric::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Options {
    fabric: Option<String>,
    link: Option<Link>,
    local_only: bool,
    faults: Vec<String>,
    seed: Option<u64>,
    timeout: Option<Duration>,
}

impl Options {
    /// Options that change nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Joins the fabric of this name, as `softfabric run --fabric` does.
    pub fn fabric(self, name: impl Into<String>) -> Self {
        Self { fabric: Some(name.into()), ..self }
    }

    /// Makes a new fabric that reaches this host only, so that tests which run at once share no port and no fault.
    pub fn private(self) -> Self {
        let name = format!("private-{}-{:016x}", std::process::id(), fastrand::u64(..));
        Self { local_only: true, ..self.fabric(name) }
    }

    /// Chooses the link. InfiniBand holds for a whole process, so only `SOFTFABRIC_LINK=ib` chooses that.
    pub fn link(self, link: Link) -> Self {
        Self { link: Some(link), ..self }
    }

    /// Adds a fault to this device alone, written as for `softfabric run --fault`. A fault that names a
    /// C call, such as `ibv_reg_mr@2=ENOMEM`, fails the methods that stand for that call.
    pub fn fault(mut self, spec: impl Into<String>) -> Self {
        self.faults.push(spec.into());
        self
    }

    /// Seeds the faults that happen by chance.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Has a blocking call fail with [`ErrorKind::TimedOut`] after this long. By default it waits for ever.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Joins the fabric. That costs three threads and about ten descriptors, until the device and all that was made
    /// from it are dropped.
    pub fn open(self) -> Result<Device> {
        let settings = self.settings()?;
        let context = Context::open(&settings)?;
        if *context.settings() != settings {
            return Err(Error::invalid(format!("this process is on fabric {} with other options", settings.fabric)));
        }
        let injector = Some(context.injector()?).filter(|injector| injector.fails_calls());
        Ok(Device(Arc::new(DeviceInner {
            domain: context.alloc_domain()?,
            injector,
            context,
            settings,
            timeout: self.timeout,
        })))
    }

    fn settings(&self) -> Result<Settings> {
        let mut settings = Settings::from_environment()?;
        if let Some(name) = &self.fabric {
            settings.fabric = name.parse().map_err(|cause| Error::caused(ErrorKind::InvalidInput, cause))?;
        }
        match self.link {
            Some(_) if settings.link == LinkKind::InfiniBand => {
                return Err(Error::invalid(
                    "SOFTFABRIC_LINK=ib holds for the whole process, so no other link can be chosen",
                ));
            }
            Some(Link::Roce) => settings.link = LinkKind::Roce,
            Some(Link::Iwarp) => settings.link = LinkKind::Iwarp,
            None => {}
        }
        if self.local_only {
            (settings.local_only, settings.always_wire) = (true, false);
        }
        let seed = self.seed.unwrap_or(settings.faults.seed);
        if !self.faults.is_empty() {
            settings.faults =
                self.faults.join(",").parse().map_err(|cause| Error::caused(ErrorKind::InvalidInput, cause))?;
        }
        settings.faults.seed = seed;
        Ok(settings)
    }
}

/// This process on a fabric, with one protection domain. Clones share it.
#[derive(Clone)]
pub struct Device(pub(crate) Arc<DeviceInner>);

pub(crate) struct DeviceInner {
    pub context: Arc<Context>,
    pub domain: Arc<Domain>,
    pub settings: Settings,
    /// Present if a call is to fail.
    injector: Option<Arc<Injector>>,
    pub timeout: Option<Duration>,
}

impl Drop for DeviceInner {
    fn drop(&mut self) {
        // Every object in the domain holds the device, so the domain is unused by now and this cannot fail.
        let _ = self.domain.destroy();
    }
}

impl Device {
    /// Joins the fabric that the environment names, or else the default one.
    pub fn open() -> Result<Self> {
        Options::new().open()
    }

    /// Makes a fabric for one test. See [`Options::private`].
    pub fn private() -> Result<Self> {
        Options::new().private().open()
    }

    /// The name by which `softfabric run --fabric` and `softfabric status --fabric` find its fabric.
    pub fn fabric(&self) -> String {
        self.0.settings.fabric.to_string()
    }

    /// A buffer of this many zero bytes, which is also its capacity. Making one takes system calls, so reuse them.
    pub fn buffer(&self, length: usize) -> Result<Buffer> {
        self.inject("ibv_reg_mr")?;
        Buffer::new(self, length)
    }

    /// A buffer that holds a copy of `bytes`.
    pub fn buffer_from(&self, bytes: &[u8]) -> Result<Buffer> {
        self.buffer(bytes.len()).map(|mut buffer| {
            buffer.copy_from_slice(bytes);
            buffer
        })
    }

    /// Zeroed memory that any peer of this device's can reach, once it has been told [`Exposed::remote`].
    pub fn expose(&self, length: usize, access: Access) -> Result<Exposed> {
        self.inject("ibv_reg_mr")?;
        Exposed::new(self, length, access)
    }

    /// A queue of up to `depth` receives that several connections use. Each may be a chain of up to `chain_length` buffers.
    pub fn shared_receive_queue(&self, depth: u32, chain_length: u32) -> Result<SharedReceiveQueue> {
        self.inject("ibv_create_srq")?;
        SharedReceiveQueue::new(self, depth, chain_length)
    }

    /// A queue pair for unreliable datagrams. Its setup may have no private data and no shared receives.
    pub fn datagram_socket(&self, setup: Setup) -> Result<DatagramSocket> {
        DatagramSocket::new(self, setup)
    }

    /// Listens for connections. With port 0, [`Listener::address`] gives the port that was chosen.
    pub fn listen(&self, address: impl Into<SocketAddr>) -> Result<Listener> {
        Listener::new(self, address.into())
    }

    /// Connects, and waits for the peer's answer.
    ///
    /// ```
    /// use softfabric::{Device, ErrorKind, RejectReason, Setup};
    ///
    /// let error = Device::private()?.connect(([127, 0, 0, 1], 7471), Setup::new()).unwrap_err();
    /// assert_eq!(error.kind(), ErrorKind::Rejected(RejectReason::NoListener));
    /// # Ok::<(), softfabric::Error>(())
    /// ```
    pub fn connect(&self, address: impl Into<SocketAddr>, setup: Setup) -> Result<Connection> {
        let mut connection = self.start_connect(address, setup)?;
        connection.wait_until_ready()?;
        Ok(connection)
    }

    /// Asks for a connection, and returns at once. It takes sends once [`Connection::try_ready`] says so.
    pub fn start_connect(&self, address: impl Into<SocketAddr>, setup: Setup) -> Result<Connection> {
        Connection::start(self, CmId::resolve(self, PortSpace::Tcp, address.into())?, setup, None)
    }

    /// The path that a connection to this address would take. On InfiniBand the subnet administrator gives it.
    ///
    /// ```
    /// let path = softfabric::Device::private()?.path_to(([127, 0, 0, 1], 7471))?;
    /// assert!(path.mtu >= 256 && path.lids.is_none());
    /// # Ok::<(), softfabric::Error>(())
    /// ```
    pub fn path_to(&self, address: impl Into<SocketAddr>) -> Result<Path> {
        Path::of(&CmId::resolve(self, PortSpace::Tcp, address.into())?.id)
    }

    /// Counts a call that stands for this one of C, and fails if a fault is due.
    #[inline]
    pub(crate) fn inject(&self, call: &str) -> Result<()> {
        self.0.injector.as_ref().map_or(Ok(()), |injector| Ok(injector.call(call).map_err(engine::Error::from)?))
    }

    pub(crate) fn reads_need_remote_write(&self) -> bool {
        self.0.settings.access_for_reading().contains(engine::Access::REMOTE_WRITE)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device").field("fabric", &self.fabric()).finish_non_exhaustive()
    }
}
