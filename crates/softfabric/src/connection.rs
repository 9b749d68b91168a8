//! A reliable connection: posting requests, and the three ways to wait for their completions.

use std::fmt;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use engine::cm::Parameters;
use engine::{Atomic, Destination, ImmOrInvalidate, Operation, Transport};
use rustix::event::epoll;
use wire::cm::CmEventType;

use crate::deadline::Deadline;
use crate::handshake::{CloseReason, CmId, private_data};
use crate::queues::{PostedSend, Queues, WaitFor};
use crate::{Buffer, Completion, Device, Done, Error, Path, Pending, Remote, RequestId, Result, Setup};

/// A blocking call polls this long before it sleeps, which is about what sleeping and waking cost.
const SPIN: Duration = Duration::from_micros(30);
/// How many polls are made between readings of the clock.
const POLLS_PER_CLOCK_CHECK: u32 = 64;
/// How many empty calls of [`Connection::poll`] are made between checks for a disconnect, which take a system call.
const POLLS_PER_EVENT_CHECK: u32 = 1 << 14;

enum State {
    Connecting,
    Ready,
    Ended(CloseReason),
}

/// One end of a reliable connection. Dropping it disconnects, and drops the buffers that are in flight.
///
/// A request that fails ends the connection, and those after it fail with [`ErrorKind::Disconnected`].
///
/// ```
/// use softfabric::{Access, Device, Remote, Setup};
///
/// let device = Device::private()?;
/// let (listener, memory) = (device.listen(([127, 0, 0, 1], 0))?, device.expose(64, Access::ReadWrite)?);
/// let mut client = device.start_connect(listener.address(), Setup::new())?;
/// let _server = listener.next_request()?.accept(Setup::new().private_data(memory.remote().to_bytes()))?;
/// client.wait_until_ready()?;
///
/// // The server takes no part in these.
/// let remote = Remote::from_bytes(client.private_data()).unwrap();
/// let buffer = client.write(device.buffer_from(&40_u64.to_ne_bytes())?, remote)?.wait()?;
/// assert_eq!(client.fetch_add(remote, 2)?.wait()?, 40);
/// assert_eq!(client.read(buffer, remote)?.wait()?[..], 42_u64.to_ne_bytes());
/// # Ok::<(), softfabric::Error>(())
/// ```
///
/// [`ErrorKind::Disconnected`]: crate::ErrorKind::Disconnected
pub struct Connection {
    queues: Queues,
    cm_id: CmId,
    state: State,
    /// An epoll set of the two channels.
    descriptor: OwnedFd,
    peer: SocketAddr,
    private_data: Vec<u8>,
    idle_polls: u32,
    pub(crate) device: Device,
}

impl Connection {
    /// `asked` is the private data of the request to accept. Without one, it connects.
    pub(crate) fn start(device: &Device, cm_id: CmId, setup: Setup, asked: Option<Vec<u8>>) -> Result<Self> {
        device.inject(if asked.is_some() { "rdma_accept" } else { "rdma_connect" })?;
        let queues = Queues::new(device, &setup, Transport::Rc)?;
        cm_id.id.prepare(&queues.qp)?;
        cm_id.id.answer_disconnects()?;
        let descriptor = epoll::create(epoll::CreateFlags::CLOEXEC)
            .and_then(sys::above_standard_streams)
            .map_err(Error::system("make a descriptor"))?;
        for bell in [queues.channel.fd.as_fd(), cm_id.channel.as_fd()] {
            epoll::add(&descriptor, bell, epoll::EventData::new_u64(0), epoll::EventFlags::IN)
                .map_err(Error::system("watch a descriptor"))?;
        }
        let peer = cm_id.id.route()?.destination.ok_or_else(|| Error::invalid("the connection has no peer"))?;
        let (accepts, private_data) = (asked.is_some(), asked.unwrap_or_default());
        let (state, device) = (if accepts { State::Ready } else { State::Connecting }, device.clone());
        let mut connection = Self { queues, cm_id, state, descriptor, peer, private_data, idle_polls: 0, device };
        for buffer in setup.receives {
            connection.receive(buffer)?;
        }
        let parameters = Parameters { private: &setup.private_data[..], ..Parameters::generous() };
        let (id, qp) = (&connection.cm_id.id, &connection.queues.qp);
        if accepts { id.accept(parameters, Some(qp)) } else { id.connect(parameters, Some(qp)) }?;
        Ok(connection)
    }

    /// The other end's address.
    pub fn peer(&self) -> SocketAddr {
        self.peer
    }

    /// What the peer sent with its request or its acceptance. On RoCE and InfiniBand, zeroes pad it to its limit.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// The path to the peer.
    pub fn path(&self) -> Result<Path> {
        Path::of(&self.cm_id.id)
    }

    /// Whether the peer has accepted. If not, the descriptor turns readable when it answers.
    pub fn try_ready(&mut self) -> Result<bool> {
        if matches!(self.state, State::Connecting) {
            self.handle_cm_event();
        }
        match &self.state {
            State::Ended(reason) => Err(reason.error()),
            state => Ok(matches!(state, State::Ready)),
        }
    }

    /// Blocks until the peer has accepted.
    pub fn wait_until_ready(&mut self) -> Result<()> {
        let deadline = Deadline::new(&self.device);
        while !self.try_ready()? {
            deadline.sleep(self.cm_id.channel.as_fd(), "answer from the peer")?;
        }
        Ok(())
    }

    /// Sends the buffer as one message, which uses up the peer's oldest receive.
    #[inline]
    pub fn send(&mut self, buffer: Buffer) -> Result<Pending<'_, Buffer>> {
        self.post_send(buffer, ImmOrInvalidate::None)
    }

    /// As [`Self::send`]. The peer finds `immediate` in [`Buffer::immediate`]. On iWARP only a write can have it.
    #[inline]
    pub fn send_with_immediate(&mut self, buffer: Buffer, immediate: u32) -> Result<Pending<'_, Buffer>> {
        self.post_send(buffer, ImmOrInvalidate::Immediate(immediate.to_be()))
    }

    #[inline(always)]
    fn post_send(&mut self, buffer: Buffer, extra: ImmOrInvalidate) -> Result<Pending<'_, Buffer>> {
        let (buffer, ()) = self.admit(buffer, |_| Ok(()))?;
        let id = self.queues.post(PostedSend::Send(buffer), Operation::Send(extra), Destination::Connected)?;
        Ok(self.pending(id))
    }

    /// Posts the buffer as a receive, for a later message from the peer.
    #[inline]
    pub fn receive(&mut self, buffer: Buffer) -> Result<Pending<'_, Buffer>> {
        let id = self.queues.post_receive(buffer)?;
        Ok(self.pending(id))
    }

    /// Copies the buffer to the start of a range of the peer's.
    #[inline]
    pub fn write(&mut self, buffer: Buffer, to: Remote) -> Result<Pending<'_, Buffer>> {
        self.post_write(buffer, to, None)
    }

    /// As [`Self::write`], and then uses up the peer's oldest receive, which ends as [`Done::PeerWrote`].
    #[inline]
    pub fn write_with_immediate(&mut self, buffer: Buffer, to: Remote, immediate: u32) -> Result<Pending<'_, Buffer>> {
        self.post_write(buffer, to, Some(immediate.to_be()))
    }

    #[inline(always)]
    fn post_write(&mut self, buffer: Buffer, to: Remote, immediate: Option<u32>) -> Result<Pending<'_, Buffer>> {
        let (buffer, to) = self.admit(buffer, |buffer| to.for_access(buffer.total_len()))?;
        let id =
            self.queues.post(PostedSend::Write(buffer), Operation::Write(to, immediate), Destination::Connected)?;
        Ok(self.pending(id))
    }

    /// Fills the buffer from the start of a range of the peer's. On iWARP it must not be a chain.
    pub fn read(&mut self, buffer: Buffer, from: Remote) -> Result<Pending<'_, Buffer>> {
        let needs_opening = self.device.reads_need_remote_write();
        let (buffer, (from, sink)) = self.admit(buffer, |buffer| {
            Ok((
                from.for_access(buffer.total_len())?,
                needs_opening.then(|| buffer.open_to_peer().map(Box::new)).transpose()?,
            ))
        })?;
        let id = self.queues.post(PostedSend::Read { sink, buffer }, Operation::Read(from), Destination::Connected)?;
        Ok(self.pending(id))
    }

    /// Adds to the aligned word at the start of a range of the peer's, and gives its old value.
    pub fn fetch_add(&mut self, word: Remote, add: u64) -> Result<Pending<'_, u64>> {
        self.atomic(word, Atomic::FetchAdd(add))
    }

    /// Replaces that word if it is `expected`, and gives its old value.
    pub fn compare_swap(&mut self, word: Remote, expected: u64, new: u64) -> Result<Pending<'_, u64>> {
        self.atomic(word, Atomic::CompareSwap { compare: expected, swap: new })
    }

    fn atomic(&mut self, word: Remote, atomic: Atomic) -> Result<Pending<'_, u64>> {
        self.check_connected()?;
        let operation = Operation::Atomic(word.for_access(size_of::<u64>())?, atomic);
        let id = self.queues.post(self.queues.atomic_result_slot(), operation, Destination::Connected)?;
        Ok(Pending { connection: self, id, result: Done::into_value })
    }

    #[inline]
    fn check_connected(&self) -> Result<()> {
        match &self.state {
            State::Ready => Ok(()),
            State::Connecting => Err(Error::invalid("the peer has not accepted yet: call wait_until_ready first")),
            State::Ended(reason) => Err(reason.error()),
        }
    }

    /// Makes the checks before a request. A refusal holds the buffer.
    #[inline]
    fn admit<T>(&self, buffer: Buffer, check: impl FnOnce(&Buffer) -> Result<T>) -> Result<(Buffer, T)> {
        match self.check_connected().and_then(|()| buffer.check_device(&self.device)).and_then(|()| check(&buffer)) {
            Ok(checked) => Ok((buffer, checked)),
            Err(error) => Err(error.with_buffer(Some(buffer))),
        }
    }

    #[inline]
    fn pending(&mut self, id: RequestId) -> Pending<'_, Buffer> {
        Pending { connection: self, id, result: Done::into_buffer }
    }

    /// Blocks until a request ends. Once the connection has ended and all have, it fails with the reason.
    #[inline]
    pub fn next_completion(&mut self) -> Result<Completion> {
        self.wait_for(WaitFor::Any)
    }

    /// Blocks until the oldest receive ends. The completions of other requests are kept for later.
    #[inline]
    pub fn next_message(&mut self) -> Result<Buffer> {
        let done = self.wait_for(WaitFor::Message)?.outcome?;
        Ok(done.into_buffer().expect("a receive has a buffer"))
    }

    /// As [`Self::next_completion`], but never blocks. After `None`, the descriptor turns readable when it is worth
    /// calling again.
    #[inline]
    pub fn try_next(&mut self) -> Result<Option<Completion>> {
        self.try_take(WaitFor::Any)
    }

    #[inline]
    pub(crate) fn try_take(&mut self, wanted: WaitFor) -> Result<Option<Completion>> {
        match self.queues.take(wanted)? {
            None => self.take_or_arm(wanted),
            found => Ok(found),
        }
    }

    /// As [`Self::try_next`], for a thread that spins: it is faster, and leaves the descriptor alone.
    #[inline(always)]
    pub fn poll(&mut self) -> Result<Option<Completion>> {
        let found = self.queues.take(WaitFor::Any)?;
        if found.is_none() {
            self.idle_polls += 1;
            if self.idle_polls == POLLS_PER_EVENT_CHECK {
                self.idle_polls = 0;
                return self.take_after_events(WaitFor::Any);
            }
        }
        Ok(found)
    }

    /// Ends the connection. Requests in flight fail, and give their buffers back.
    pub fn disconnect(&mut self) {
        self.end(CloseReason::disconnected(format!("this side has disconnected from {}", self.peer)));
    }

    #[inline]
    pub(crate) fn wait_for(&mut self, wanted: WaitFor) -> Result<Completion> {
        for _ in 0..POLLS_PER_CLOCK_CHECK {
            if let Some(completion) = self.queues.take(wanted)? {
                return Ok(completion);
            }
        }
        self.wait_longer(wanted)
    }

    #[inline(never)]
    fn wait_longer(&mut self, wanted: WaitFor) -> Result<Completion> {
        let (deadline, began) = (Deadline::new(&self.device), Instant::now());
        for _ in (1..).take_while(|polls| polls % POLLS_PER_CLOCK_CHECK != 0 || began.elapsed() < SPIN) {
            if let Some(completion) = self.queues.take(wanted)? {
                return Ok(completion);
            }
        }
        loop {
            match self.take_or_arm(wanted)? {
                Some(completion) => return Ok(completion),
                None => deadline.sleep(self.as_fd(), "completion")?,
            }
        }
    }

    fn take_or_arm(&mut self, wanted: WaitFor) -> Result<Option<Completion>> {
        self.queues.arm();
        self.take_after_events(wanted)
    }

    fn take_after_events(&mut self, wanted: WaitFor) -> Result<Option<Completion>> {
        while self.handle_cm_event() {}
        match (self.queues.take(wanted)?, &self.state) {
            (None, State::Ended(reason)) if !self.queues.expects(wanted) => Err(reason.error()),
            (found, _) => Ok(found),
        }
    }

    /// Acts on one event of the connection manager's. Returns whether there was one.
    fn handle_cm_event(&mut self) -> bool {
        let Some(event) = self.cm_id.next_event(Some(&self.queues.qp)) else { return false };
        match (event.kind, &self.state) {
            (CmEventType::Established, State::Connecting) => {
                (self.state, self.private_data) = (State::Ready, private_data(&event));
            }
            (CmEventType::Established | CmEventType::TimewaitExit, _) => {}
            _ => self.end(CloseReason::of(&event, self.peer)),
        }
        true
    }

    fn end(&mut self, reason: CloseReason) {
        if !matches!(self.state, State::Ended(_)) {
            // This flushes the queue pair first. It can then fail only if there is no connection left to end.
            let _ = self.cm_id.id.abandon(&self.queues.qp);
            self.state = State::Ended(reason);
        }
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl AsRawFd for Connection {
    fn as_raw_fd(&self) -> RawFd {
        self.descriptor.as_raw_fd()
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection").field("peer", &self.peer).finish_non_exhaustive()
    }
}
