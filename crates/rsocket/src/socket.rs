//! A socket of either type: its lock, how its calls wait, and the calls that move no data.

use std::ffi::c_int;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use engine::Channel;
use engine::cm::Event;
use rustix::io::Errno;
use sys::{Descriptor, Unpoisoned};
use wire::cm::CmEventType;

use crate::datagram::Datagram;
use crate::options::Options;
use crate::service::{Served, Service};
use crate::sleep::Sleepers;
use crate::stream::{State, Stream, greeting_of};
use crate::{Call, Result, Sleep, Step, table};

/// Connections that the program has yet to accept. As in librdmacm, the backlog of `rlisten` does not count.
const MAX_UNACCEPTED: usize = 4096;
/// How long closing waits for a peer that takes no data.
const LINGER: Duration = Duration::from_secs(30);

pub struct Socket {
    // Fields drop in this order: the service outlasts what was made from its device.
    inner: Mutex<Inner>,
    pub(crate) sleepers: Arc<Sleepers>,
    channel: Arc<Channel>,
    /// What the program knows an accepted socket by. librspreload's `select` goes wrong unless that number is above the one
    /// that it opens just before `raccept`, so it is a duplicate made during that call.
    alias: OnceLock<Descriptor>,
    /// The wildcard address of its family.
    pub(crate) wildcard: SocketAddr,
    token: usize,
    pub(crate) service: Arc<Service>,
}

pub(crate) struct Inner {
    pub kind: Kind,
    pub options: Options,
}

pub(crate) enum Kind {
    Stream(Box<Stream<Arc<Socket>>>),
    Datagram(Box<Datagram>),
    Closed,
}

/// How long a call may wait.
#[derive(Clone, Copy)]
pub(crate) enum Patience {
    None,
    Limited(Duration),
    Unlimited,
}

impl Inner {
    pub fn stream(&mut self) -> Result<&mut Stream<Arc<Socket>>> {
        match &mut self.kind {
            Kind::Stream(stream) => Ok(stream),
            Kind::Datagram(_) => Err(Errno::OPNOTSUPP.into()),
            Kind::Closed => Err(Errno::BADF.into()),
        }
    }

    /// Returns whether anything has changed.
    fn progress(&mut self, arm: bool) -> bool {
        match &mut self.kind {
            Kind::Stream(stream) => stream.established().is_some_and(|connection| {
                arm.then(|| connection.queues.arm());
                connection.progress()
            }),
            Kind::Datagram(datagram) => {
                datagram.queues.iter().filter(|_| arm).for_each(|queues| queues.arm());
                datagram.progress()
            }
            Kind::Closed => false,
        }
    }

    /// How many bytes or datagrams wait to be read.
    fn input(&mut self) -> usize {
        match &mut self.kind {
            Kind::Stream(stream) => stream.established().map_or(0, |connection| connection.unread_bytes()),
            Kind::Datagram(datagram) => datagram.arrived.len(),
            Kind::Closed => 0,
        }
    }

    pub fn readiness(&self) -> i16 {
        match &self.kind {
            Kind::Stream(stream) => stream.readiness(),
            Kind::Datagram(it) => {
                (libc::POLLIN * i16::from(!it.arrived.is_empty())) | (libc::POLLOUT * i16::from(it.can_send()))
            }
            Kind::Closed => libc::POLLNVAL,
        }
    }
}

impl Socket {
    /// As `socket`. Returns the descriptor.
    pub fn open(family: c_int, flagged_type: c_int, protocol: c_int) -> Result<RawFd> {
        let wildcard = match family {
            libc::AF_INET => SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)),
            libc::AF_INET6 => SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0)),
            _ => return Err(Errno::AFNOSUPPORT.into()),
        };
        let is_stream = match (flagged_type & !(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK), protocol) {
            (libc::SOCK_STREAM, 0 | libc::IPPROTO_TCP) => true,
            (libc::SOCK_DGRAM, 0 | libc::IPPROTO_UDP) => false,
            _ => return Err(Errno::PROTONOSUPPORT.into()),
        };
        let service = Service::get()?;
        let kind = match is_stream {
            true => Kind::Stream(Box::new(Stream::new(&service))),
            false if service.is_iwarp() => return Err(Errno::OPNOTSUPP.into()),
            false => Kind::Datagram(Box::new(Datagram::new(wildcard)?)),
        };
        Ok(table::add_socket(Self::new(service, wildcard, Inner { kind, options: Options::new(flagged_type) })?))
    }

    fn new(service: Arc<Service>, wildcard: SocketAddr, inner: Inner) -> Result<Arc<Self>> {
        let (channel, token) = (service.context.create_channel()?, service.new_token());
        if let Kind::Stream(stream) = &inner.kind {
            stream.id.set_token(token)?;
        }
        let sleepers = Sleepers::new(channel.fd.clone());
        let socket = Arc::new(Self {
            inner: Mutex::new(inner),
            sleepers,
            channel,
            alias: OnceLock::new(),
            wildcard,
            token,
            service,
        });
        socket.service.add(token, Arc::<Self>::downgrade(&socket));
        Ok(socket)
    }

    pub(crate) fn number(&self) -> RawFd {
        self.alias.get().map_or(self.sleepers.number, |alias| alias.unverified().as_raw_fd())
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Inner> {
        self.inner.locked()
    }

    /// Locks the socket and acts on its completions. With `arm`, the next one will wake the leading sleeper.
    pub(crate) fn refresh(&self, arm: bool) -> MutexGuard<'_, Inner> {
        let mut inner = self.lock();
        let (readiness, input) = (inner.readiness(), inner.input());
        if inner.progress(arm) {
            if inner.readiness() & !readiness != 0 || inner.input() > input {
                self.sleepers.count_change();
            }
            self.sleepers.wake();
        }
        inner
    }

    /// Repeats `attempt` until it has a result or it is time to sleep. It is given the count of bytes moved so far.
    pub(crate) fn until<T>(
        &self,
        call: &mut Call,
        patience: impl Fn(&Options) -> Patience,
        mut attempt: impl FnMut(&mut Inner, &mut usize) -> Result<Option<T>>,
    ) -> Result<Step<T>> {
        let (mut idle_since, mut will_sleep) = (None, false);
        loop {
            let (mut inner, before) = (self.refresh(will_sleep), call.transferred);
            if let Some(result) = attempt(&mut inner, &mut call.transferred)? {
                return Ok(Step::Done(result));
            }
            if call.transferred != before {
                (idle_since, will_sleep) = (None, false);
                continue;
            }
            let left = match patience(&inner.options) {
                Patience::None => Some(Duration::ZERO),
                Patience::Limited(timeout) => call.left_of(Some(timeout)),
                Patience::Unlimited => None,
            };
            if left == Some(Duration::ZERO) {
                return Err(Errno::AGAIN.into());
            }
            if will_sleep {
                let eventfd = self.sleepers.join(call)?;
                return Ok(Step::Sleep(if left.is_some() {
                    Sleep::poll(vec![eventfd], &[], left)
                } else {
                    Sleep::read(eventfd)
                }));
            }
            drop(inner);
            will_sleep = call.has_polled_enough(&mut idle_since);
        }
    }

    fn check_family(&self, address: SocketAddr) -> Result<()> {
        if address.is_ipv4() == self.wildcard.is_ipv4() { Ok(()) } else { Err(Errno::AFNOSUPPORT.into()) }
    }

    pub fn bind(&self, address: SocketAddr) -> Result<()> {
        self.check_family(address)?;
        let inner = &mut *self.lock();
        match &mut inner.kind {
            Kind::Datagram(datagram) => {
                datagram.bind(&self.service, &self.channel, self.token, inner.options.sizes, address)?;
                // A thread that sleeps already has no queue armed.
                self.sleepers.wake();
                Ok(())
            }
            _ => Ok(inner.stream()?.id.bind(address)?),
        }
    }

    /// Gives a datagram socket any port, if it has none.
    pub(crate) fn ensure_bound(&self, datagram: &mut Datagram, options: &Options) -> Result<()> {
        if datagram.queues.is_none() {
            datagram.bind(&self.service, &self.channel, self.token, options.sizes, self.wildcard)?;
            self.sleepers.wake();
        }
        Ok(())
    }

    pub fn listen(&self) -> Result<()> {
        self.lock().stream()?.listen(self.wildcard)
    }

    /// Returns the new descriptor and its peer.
    pub fn accept(&self, call: &mut Call) -> Result<Step<(RawFd, Option<SocketAddr>)>> {
        let step = self.until(
            call,
            |options| options.patience(0, options.receive_timeout),
            |inner, _| {
                let State::Listening(accepted) = &mut inner.stream()?.state else { return Err(Errno::INVAL.into()) };
                if let Some(socket) = accepted.front() {
                    let alias = Descriptor::new(rustix::io::fcntl_dupfd_cloexec(socket.channel.fd.as_fd(), 0)?)?;
                    socket.alias.get_or_init(|| alias);
                }
                Ok(accepted.pop_front())
            },
        )?;
        Ok(step.map(|socket| {
            let peer = socket.peer_address().ok();
            (table::add_socket(socket), peer)
        }))
    }

    pub fn connect(&self, address: SocketAddr, call: &mut Call) -> Result<Step<()>> {
        self.check_family(address)?;
        if !call.has_waited() {
            let inner = &mut *self.lock();
            if let Kind::Datagram(datagram) = &mut inner.kind {
                self.ensure_bound(datagram, &inner.options)?;
                return datagram.connect(address).map(Step::Done);
            }
            if inner.stream()?.start_connect(address)? && inner.options.is_nonblocking() {
                return Err(Errno::INPROGRESS.into());
            }
        }
        let patience = |options: &Options| options.patience(0, options.send_timeout);
        let step = self.until(call, patience, |inner, _| Ok(inner.stream()?.connection()?.map(drop)));
        step.map_err(|error| if error.errno() == Errno::AGAIN { Errno::INPROGRESS.into() } else { error })
    }

    pub fn local_address(&self) -> Result<SocketAddr> {
        let mut inner = self.lock();
        match &inner.kind {
            Kind::Datagram(datagram) => datagram.local_address(),
            _ => Ok(self.in_own_family(inner.stream()?.id.route()?.source.unwrap_or(self.wildcard))),
        }
    }

    pub fn peer_address(&self) -> Result<SocketAddr> {
        let peer = match &self.lock().kind {
            Kind::Datagram(datagram) => datagram.connected,
            Kind::Stream(it) if matches!(it.state, State::Accepting(_) | State::Connected) => {
                it.id.route()?.destination
            }
            _ => None,
        };
        Ok(self.in_own_family(peer.ok_or(Errno::NOTCONN)?))
    }

    fn in_own_family(&self, address: SocketAddr) -> SocketAddr {
        match address {
            SocketAddr::V4(it) if self.wildcard.is_ipv6() => (it.ip().to_ipv6_mapped(), it.port()).into(),
            _ => address,
        }
    }

    /// As `shutdown`. It returns once the peer has all that was sent, so the process may then end.
    pub fn shut_down(&self, how: c_int) -> Result<()> {
        if !(libc::SHUT_RD..=libc::SHUT_RDWR).contains(&how) {
            return Err(Errno::INVAL.into());
        }
        self.await_acceptance()?;
        let mut inner = self.refresh(false);
        inner.stream()?.established().ok_or(Errno::NOTCONN)?.shut_down(how != libc::SHUT_WR, how != libc::SHUT_RD)?;
        self.sleepers.count_change();
        self.sleepers.wake();
        drop(inner);
        self.wait_for(|inner| Ok(inner.stream()?.established().is_none_or(|connection| connection.is_flushed())))
    }

    /// `raccept` may return a socket whose handshake has its last step to go.
    pub(crate) fn await_acceptance(&self) -> Result<()> {
        self.wait_for(|inner| Ok(!matches!(inner.stream()?.state, State::Accepting(_))))
    }

    /// Waits for up to [`LINGER`], whatever the socket's flags, and through signals.
    fn wait_for(&self, condition: impl Fn(&mut Inner) -> Result<bool>) -> Result<()> {
        let mut call = Call::default();
        let outcome = loop {
            match self.until(&mut call, |_| Patience::Limited(LINGER), |inner, _| Ok(condition(inner)?.then_some(()))) {
                Ok(Step::Sleep(sleep)) => match sleep.wait() {
                    Ok(()) | Err(Errno::INTR) => {}
                    Err(errno) => break Err(errno.into()),
                },
                Err(error) if error.errno() != Errno::AGAIN => break Err(error),
                _ => break Ok(()),
            }
        };
        call.finish();
        outcome
    }

    pub(crate) fn close(&self) {
        // Neither failure keeps a socket open: it is not connected, or is of the other type.
        let _ = self.shut_down(libc::SHUT_RDWR);
        let _ = self.wait_for(|inner| match &inner.kind {
            Kind::Datagram(datagram) => Ok(datagram.queues.as_ref().is_none_or(|queues| queues.in_flight == 0)),
            _ => Ok(true),
        });
        let mut inner = self.lock();
        inner.kind = Kind::Closed;
        self.sleepers.wake();
    }

    /// Answers a request at once, so that the peer's `rconnect` need not wait for the program's `raccept`.
    fn take_request(&self, inner: &mut Inner, mut event: Event) -> Result<()> {
        // Dropping the stream refuses the request.
        let kind = Kind::Stream(Box::new(Stream::with_id(event.id.clone())));
        // As in librdmacm, and unlike a socket of the kernel's, it inherits `O_NONBLOCK` too.
        let options = inner.options.clone();
        let (sizes, peer) = (options.sizes, greeting_of(&event).ok_or(Errno::PROTO)?);
        let State::Listening(accepted) = &mut inner.stream()?.state else { return Ok(()) };
        if accepted.len() < MAX_UNACCEPTED {
            let socket = Self::new(self.service.clone(), self.wildcard, Inner { kind, options })?;
            event.settle(None);
            socket.lock().stream()?.handshake(&self.service, &socket.channel, sizes, Some(peer))?;
            accepted.push_back(socket);
        }
        Ok(())
    }
}

impl Served for Socket {
    fn handle_event(&self, event: Event) {
        let inner = &mut *self.lock();
        if event.kind == CmEventType::ConnectRequest {
            let _ = self.take_request(inner, event).map_err(crate::Error::report);
        } else if let Kind::Stream(stream) = &mut inner.kind {
            stream.handle_event(&self.service, &self.channel, inner.options.sizes, event);
        }
        self.sleepers.count_change();
        self.sleepers.wake();
    }

    fn handle_input(&self) {
        if let Kind::Datagram(datagram) = &mut self.lock().kind {
            datagram.handle_input(&self.service);
            self.sleepers.count_change();
            self.sleepers.wake();
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.service.remove(self.token);
    }
}
