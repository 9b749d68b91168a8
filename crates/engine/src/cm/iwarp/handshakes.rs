//! Takes connections and runs MPA's exchange on them, all at once, so that a slow peer holds up no other.

use std::io;
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use agent::cm::{ConnectRequest, Event, Handle, Handshake};
use proto::iwarp::Depths;
use proto::iwarp::negotiate::{self, Mismatch};
use rustix::io::Errno;
use sys::epoll::{Epoll, Interest};
use sys::tcp::Socket;
use verbs::limits::MAX_RD_ATOMIC;
use wire::cm::{self, Endpoint};
use wire::iwarp::{Frame, FrameError, Role};

use super::{Dial, Sockets, Stage, kind_of_failure};
use crate::capture::stream::tapped;
use crate::cm::backend::Backend;
use crate::cm::manager::Manager;
use crate::cm::table::Table;
use crate::error::Error;
use crate::error::Result;
use crate::event_fd::EventFd;
use crate::report::report;

/// No id has this number.
const WAKER: u64 = 0;
/// Programs such as perftest tell their peer to connect just before they listen, so a refusal is final only after this.
const GRACE: Duration = Duration::from_millis(100);
const PAUSE: Duration = Duration::from_millis(10);
/// Beyond this the oldest is dropped, so that silent peers cannot use up the program's descriptors.
const MAX_INCOMING: usize = 512;
/// Revision 1 does not say what the peer can do.
const UNSTATED: Depths = Depths { ird: MAX_RD_ATOMIC, ord: MAX_RD_ATOMIC };

/// Why a handshake came to nothing.
#[derive(Debug, thiserror::Error)]
enum HandshakeError {
    #[error(transparent)]
    Malformed(#[from] FrameError),
    #[error(transparent)]
    Mismatch(#[from] Mismatch),
    #[error("{}", io::Error::from(*.0))]
    Tcp(#[from] Errno),
    #[error("it closed the connection before its MPA frame was whole")]
    Closed,
    #[error("it sent no MPA frame within {0:?}")]
    Silent(Duration),
    #[error("it had sent no MPA frame, and newer connections needed its place")]
    Crowded,
}

/// Reads no further than the frame's end, as what follows is the queue pair's.
fn read_frame(socket: &Socket, role: Role, input: &mut Vec<u8>) -> Result<Option<Frame>, HandshakeError> {
    while let missing @ 1.. = Frame::missing(role, input)? {
        match socket.receive(&mut vec![0; missing])? {
            None => break,
            Some([]) => return Err(HandshakeError::Closed),
            Some(bytes) => input.extend(bytes),
        }
    }
    Ok(Frame::parse(role, input)?)
}

fn endpoint(Depths { ird, ord }: Depths) -> Endpoint {
    Endpoint { responder_resources: ird, initiator_depth: ord, ..Endpoint::default() }
}

/// A socket of both families shows IPv4 addresses mapped.
fn plain(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

fn report_dropped(peer: SocketAddr, error: HandshakeError) {
    report("dropped", format_args!("a connection from {peer}: {error}"));
}

impl Sockets {
    /// The caller holds the table's lock until it has put the result there.
    pub(super) fn start(manager: &Arc<Manager>) -> Result<Self> {
        let waker = EventFd::new()?;
        let epoll =
            Epoll::new().and_then(|epoll| epoll.watch(&waker, WAKER, Interest::Input).map(|()| Arc::new(epoll)));
        let epoll = epoll.map_err(Error::system("make an epoll descriptor"))?;
        let (its_manager, its_epoll, mut events, mut timeout) = (manager.clone(), epoll.clone(), Vec::new(), None);
        let run = move || {
            while its_epoll.wait(&mut events, timeout).is_ok() {
                let ready = events.iter().map(|event| Handle(event.token));
                let serve = || its_manager.with(|table| table.sockets.is_some().then(|| table.serve(ready)));
                let Some(next) = catch_unwind(AssertUnwindSafe(serve)).unwrap_or(Some(Some(PAUSE))) else { return };
                timeout = next;
            }
        };
        let thread = sys::spawn_thread("softfabric-mpa", run).map_err(Error::system("start a thread"))?;
        let ((stages, deadlines, incoming), settings) = (Default::default(), &manager.process.settings);
        let (newest_revision, timeout) = (settings.mpa_revision, settings.mpa_timeout);
        Ok(Self { epoll, waker, thread, stages, deadlines, incoming, newest_revision, timeout })
    }

    /// It must have been taken out of the table, which is what tells the thread to end.
    pub(in crate::cm) fn stop(self) {
        self.waker.add(1);
        if !self.waker.is_lost() {
            let _ = self.thread.join();
        }
    }

    pub(super) fn call_at(&mut self, deadline: Instant, handle: Handle) {
        if self.deadlines.first().is_none_or(|&(soonest, _)| deadline < soonest) {
            self.waker.add(1);
        }
        self.deadlines.insert((deadline, handle.0));
    }

    /// Returns whether there was one.
    fn drop_oldest_incoming(&mut self) -> bool {
        while let Some(oldest) = self.incoming.pop_front() {
            if let Some(&Stage::Incoming { peer, deadline, .. }) = self.stages.get(&oldest) {
                self.deadlines.remove(&(deadline, oldest.0));
                self.stages.remove(&oldest);
                report_dropped(peer, HandshakeError::Crowded);
                return true;
            }
        }
        false
    }
}

impl Table {
    /// Returns how soon to come back.
    fn serve(&mut self, ready: impl Iterator<Item = Handle>) -> Option<Duration> {
        for handle in ready {
            self.step(handle);
        }
        loop {
            let deadlines = &mut self.sockets.as_mut()?.deadlines;
            let &(deadline, handle) = deadlines.first()?;
            if let Some(left) = deadline.checked_duration_since(Instant::now()) {
                return Some(left);
            }
            deadlines.pop_first();
            self.step(Handle(handle));
        }
    }

    /// Takes an id or an incoming connection as far as its socket and the time allow.
    fn step(&mut self, handle: Handle) -> Option<()> {
        let sockets = self.sockets.as_mut()?;
        match sockets.stages.get(&handle)? {
            Stage::Bound(..) => self.take_connections(handle),
            Stage::Incoming { .. } => self.read_request(handle),
            Stage::Dialling(_) => match sockets.stages.remove(&handle)? {
                Stage::Dialling(dial) if dial.socket.is_none() => self.dial(handle, dial),
                Stage::Dialling(dial) => self.read_reply(handle, dial),
                _ => None,
            },
            _ => None,
        }
    }

    fn take_connections(&mut self, listener: Handle) -> Option<()> {
        loop {
            let (handle, sockets) = (Handle(self.next_number()), self.sockets.as_mut()?);
            let Stage::Bound(first, further) = sockets.stages.get(&listener)? else { return None };
            let accepted = further.iter().chain([first]).find_map(|socket| socket.accept().transpose())?;
            let watched = accepted.and_then(|new| sockets.epoll.watch(&new.0, handle.0, Interest::Input).map(|()| new));
            let (socket, peer) = match watched {
                Ok((socket, peer)) => (tapped(socket, self.process.own.capture.as_ref(), peer, false), plain(peer)),
                Err(Errno::CONNABORTED) => continue,
                Err(Errno::MFILE | Errno::NFILE) if sockets.drop_oldest_incoming() => continue,
                Err(errno) => {
                    report(
                        "iWARP",
                        format_args!("cannot take a connection (see ulimit -n): {}", io::Error::from(errno)),
                    );
                    sockets.call_at(Instant::now() + GRACE, listener);
                    return None;
                }
            };
            if sockets.incoming.len() >= MAX_INCOMING {
                sockets.incoming.retain(|known| matches!(sockets.stages.get(known), Some(Stage::Incoming { .. })));
            }
            if sockets.incoming.len() >= MAX_INCOMING {
                sockets.drop_oldest_incoming();
            }
            let deadline = Instant::now() + sockets.timeout;
            sockets.stages.insert(handle, Stage::Incoming { socket, listener, peer, input: Vec::new(), deadline });
            sockets.incoming.push_back(handle);
            sockets.call_at(deadline, handle);
            self.read_request(handle);
        }
    }

    fn read_request(&mut self, handle: Handle) -> Option<()> {
        let sockets = self.sockets.as_mut()?;
        let Stage::Incoming { socket, input, deadline, .. } = sockets.stages.get_mut(&handle)? else { return None };
        let outcome = read_frame(socket, Role::Request, input)
            .transpose()
            .or((*deadline <= Instant::now()).then_some(Err(HandshakeError::Silent(sockets.timeout))))?;
        let Stage::Incoming { socket, listener, peer, deadline, .. } = sockets.stages.remove(&handle)? else {
            return None;
        };
        sockets.deadlines.remove(&(deadline, handle.0));
        sockets.epoll.unwatch(&socket);
        let request = outcome.map_err(|error| report_dropped(peer, error)).ok()?;
        if let Err(mismatch) = negotiate::check(&request) {
            let _ = socket.send(&negotiate::reject(&request, sockets.newest_revision, &[]).encode());
            report_dropped(peer, mismatch.into());
            return None;
        }
        let parent = self.entries.get(&listener)?;
        let (source, destination) = (peer, plain(socket.address().ok()?));
        let path = parent.path_between(destination.ip(), source.ip());
        let endpoint = endpoint(Depths::of(&request).unwrap_or(UNSTATED));
        let handshake = Some(Handshake { transport: cm::Transport::Rc, endpoint, path, retry_count: 0 });
        let asked = ConnectRequest {
            family: parent.family,
            space: parent.space,
            source,
            destination,
            handshake,
            private: request.private.clone(),
        };
        sockets.stages.insert(handle, Stage::Requested(Arc::new(socket), request));
        self.admit(Backend::Iwarp, handle, listener, asked)
    }

    /// Begins an attempt to connect.
    pub(super) fn dial(&mut self, handle: Handle, mut dial: Dial) -> Option<()> {
        let (sockets, traffic_class) = (self.sockets.as_mut()?, self.entries.get(&handle)?.options.traffic_class);
        let begun = dial.socket.take().map_or_else(|| Socket::bind(dial.source, false), Ok).and_then(|socket| {
            socket.set_traffic_class(traffic_class)?;
            socket.connect(dial.destination)?;
            sockets.epoll.watch(&socket, handle.0, Interest::Room).map(|()| socket)
        });
        match begun {
            Ok(socket) => {
                let socket = tapped(socket, self.process.own.capture.as_ref(), dial.destination, true);
                sockets.stages.insert(handle, Stage::Dialling(Dial { socket: Some(socket), has_asked: false, ..dial }));
                Some(())
            }
            Err(errno) => self.retry_or_fail(handle, dial, errno.into()),
        }
    }

    fn read_reply(&mut self, handle: Handle, mut dial: Dial) -> Option<()> {
        let (sockets, socket) = (self.sockets.as_mut()?, dial.socket.take()?);
        let mut exchange = || {
            if !dial.has_asked
                && socket.send(&negotiate::request(dial.revision, dial.depths, &dial.private).encode())? != 0
            {
                dial.has_asked = true;
                sockets.epoll.watch(&socket, handle.0, Interest::Input)?;
            }
            match read_frame(&socket, Role::Reply, &mut dial.input)? {
                None if dial.began.elapsed() >= sockets.timeout => Err(HandshakeError::Silent(sockets.timeout)),
                None => Ok(None),
                Some(reply) if reply.is_rejection => Ok(Some((None, reply))),
                Some(reply) => Ok(Some((Some(negotiate::conclude(dial.depths, &reply)?), reply))),
            }
        };
        let Some(outcome) = exchange().transpose() else {
            sockets.stages.insert(handle, Stage::Dialling(Dial { socket: Some(socket), ..dial }));
            return None;
        };
        sockets.epoll.unwatch(&socket);
        match outcome {
            Ok((Some(negotiated), reply)) => {
                sockets.stages.insert(handle, Stage::Replied(Arc::new(socket), negotiated));
                let mirrored = Depths { ird: negotiated.depths.ord, ord: negotiated.depths.ird };
                self.apply(handle, Event::Reply { endpoint: endpoint(mirrored), private: reply.private });
            }
            Ok((None, Frame { mut private, .. })) => {
                private.truncate(negotiate::MAX_PRIVATE);
                self.fail(handle, Errno::CONNREFUSED, private, &"the peer's program refused");
            }
            Err(error) => {
                socket.reset_on_close();
                self.retry_or_fail(handle, dial, error);
            }
        }
        Some(())
    }

    fn retry_or_fail(&mut self, handle: Handle, mut dial: Dial, error: HandshakeError) -> Option<()> {
        let errno = match error {
            HandshakeError::Closed | HandshakeError::Tcp(Errno::PIPE) => Errno::CONNRESET,
            HandshakeError::Silent(_) => Errno::TIMEDOUT,
            HandshakeError::Tcp(errno) => errno,
            _ => Errno::PROTO,
        };
        // A peer that knows only revision 1 may answer a newer request by closing.
        let falls_back = errno == Errno::CONNRESET && dial.revision > 1 && dial.input.is_empty();
        let (sockets, waited) = (self.sockets.as_mut()?, dial.began.elapsed());
        if waited < sockets.timeout && (falls_back || errno == Errno::CONNREFUSED && waited < GRACE) {
            dial.revision -= u8::from(falls_back);
            sockets.stages.insert(handle, Stage::Dialling(dial));
            sockets.call_at(Instant::now() + PAUSE, handle);
            // The first deadline may pass during the pause.
            sockets.call_at(Instant::now() + (sockets.timeout - waited).max(2 * PAUSE), handle);
            return None;
        }
        let why: &dyn std::fmt::Display =
            if errno == Errno::CONNREFUSED { &"Nobody listens on that TCP port" } else { &error };
        self.fail(handle, errno, Vec::new(), why)
    }

    fn fail(&mut self, handle: Handle, errno: Errno, private: Vec<u8>, why: &dyn std::fmt::Display) -> Option<()> {
        let (peer, errno) = (self.entries.get(&handle)?.destination?, errno.raw_os_error());
        report(
            wire::Code::name(kind_of_failure(errno)),
            format_args!("{peer}: status -{errno} is a negative errno, as always on iWARP. {why}"),
        );
        self.apply(handle, Event::Failed { errno, private })
    }
}
