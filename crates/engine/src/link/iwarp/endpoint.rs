//! This process's connections: reads them for their queue pairs, and sees closed ones out.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use sys::epoll::{Epoll, Interest, Ready};
use sys::tcp::Socket;
use sys::{Backoff, Lock};

use super::Handover;
use super::outbox::Outbox;
use crate::error::{Error, Result};
use crate::link::{Link, Owner};
use crate::poll_owner::{PollOwner, Source};

/// Holds several FPDUs, and still fits a core's cache beside their destination.
const BUFFER_BYTES: usize = 512 << 10;
/// While one connection has all the traffic, polls read it without asking epoll first, but for one in this many.
const POLLS_PER_EPOLL: u32 = 16;
/// How long a peer has to take our last bytes and close its side, and how long closing the device waits for that.
const CLOSING_TIME: Duration = Duration::from_secs(10);
const LAST_CLOSING_TIME: Duration = Duration::from_secs(1);

struct Member {
    token: u64,
    socket: Arc<Socket>,
    owner: Arc<dyn Owner>,
}

/// Closing a socket with unread input would reset it, and the peer would lose sends that have completed here.
struct Closing {
    socket: Arc<Socket>,
    outbox: Outbox,
    deadline: Instant,
}

struct Receiver {
    events: Vec<Ready>,
    buffer: Box<[u8]>,
    /// The last connection that had input and, if it had the input before that too, the same again.
    last: u64,
    busiest: Weak<Member>,
    polls: u32,
}

pub struct Endpoint {
    pub(super) poll_owner: Arc<PollOwner>,
    epoll: Arc<Epoll>,
    members: Lock<HashMap<u64, Arc<Member>>>,
    closing: Lock<HashMap<u64, Closing>>,
    /// Held by the one thread that is receiving.
    receiver: Lock<Receiver>,
}

fn interest(awaits_room: bool) -> Interest {
    if awaits_room { Interest::InputOrRoom } else { Interest::Input }
}

impl Endpoint {
    pub fn open(poll_owner: &Arc<PollOwner>) -> Result<Arc<Self>> {
        let epoll = Arc::new(Epoll::new().map_err(Error::system("make an epoll descriptor"))?);
        let (events, buffer) = (Vec::new(), vec![0; BUFFER_BYTES].into());
        let receiver = Lock::new(Receiver { events, buffer, last: 0, busiest: Weak::new(), polls: 0 });
        let (members, closing) = Default::default();
        let endpoint = Arc::new(Self { poll_owner: poll_owner.clone(), epoll, members, closing, receiver });
        poll_owner.start(endpoint.clone()).map(|()| endpoint)
    }

    pub(super) fn add(&self, made: &Handover, owner: &Arc<dyn Owner>) -> rustix::io::Result<()> {
        let member = Member { token: made.token, socket: made.socket.clone(), owner: owner.clone() };
        self.members.lock().insert(made.token, Arc::new(member));
        self.poll_owner.note_activity();
        self.epoll.watch(&made.socket, made.token, Interest::Input)
    }

    /// Asks for an event when the socket has input or, if it `awaits_room`, room. That may be at once.
    pub(super) fn watch(&self, made: &Handover, awaits_room: bool) {
        let _ = self.epoll.watch(&made.socket, made.token, interest(awaits_room));
    }

    pub(super) fn close(&self, made: &Handover, outbox: Outbox) {
        let mut all = self.closing.lock();
        self.members.lock().remove(&made.token);
        let mut closing = Closing { socket: made.socket.clone(), outbox, deadline: Instant::now() + CLOSING_TIME };
        self.send_last_bytes(made.token, &mut closing);
        all.insert(made.token, closing);
        drop(all);
        self.poll_owner.note_activity();
    }

    pub fn wait_for_closing(&self) {
        let (deadline, mut backoff) = (Instant::now() + LAST_CLOSING_TIME, Backoff::default());
        while !self.closing.lock().is_empty() && Instant::now() < deadline {
            self.serve(true);
            backoff.wait();
        }
    }

    fn send_last_bytes(&self, token: u64, closing: &mut Closing) {
        let has_more = closing.outbox.flush(&closing.socket) == Ok(false);
        if !has_more {
            closing.socket.finish();
        }
        let _ = self.epoll.watch(&closing.socket, token, interest(has_more));
    }

    fn serve_closing(&self, token: u64, buffer: &mut [u8]) {
        let mut all = self.closing.lock();
        let Some(closing) = all.get_mut(&token) else { return };
        self.send_last_bytes(token, closing);
        if matches!(closing.socket.receive(buffer), Err(_) | Ok(Some([]))) {
            self.epoll.unwatch(&closing.socket);
            all.remove(&token);
        }
    }

    /// Serves the connections that epoll finds ready.
    fn serve_ready(&self, Receiver { events, buffer, last, busiest, .. }: &mut Receiver) -> bool {
        let _ = self.epoll.wait(events, Some(Duration::ZERO));
        for &Ready { token, has_input, has_end } in events.iter() {
            let Some(member) = self.members.lock().get(&token).cloned() else {
                self.serve_closing(token, buffer);
                continue;
            };
            if (has_input || has_end) && member.read(buffer, has_end) {
                *busiest = if std::mem::replace(last, token) == token { Arc::downgrade(&member) } else { Weak::new() };
            } else {
                member.owner.with_link(&mut |_, _| ());
            }
        }
        let mut closing = self.closing.lock();
        if let Some(now) = (!closing.is_empty()).then(Instant::now) {
            closing.extract_if(|_, late| late.deadline <= now).for_each(|(_, late)| self.epoll.unwatch(&late.socket));
        }
        !events.is_empty()
    }
}

impl Member {
    /// Returns whether anything had come. The queue pair is not locked for a read that finds nothing.
    #[inline]
    fn read(&self, buffer: &mut [u8], has_end: bool) -> bool {
        let Some(input) = self.socket.receive(buffer).transpose() else { return false };
        let has_more = has_end || input.is_ok_and(|bytes| bytes.len() == BUFFER_BYTES);
        self.owner.with_link(&mut |link, queue| match link.innermost() {
            Link::Iwarp(Some(open)) if open.made.token == self.token => open.handle_input(queue, input, has_more),
            _ => {}
        });
        true
    }
}

impl Source for Endpoint {
    fn descriptor(&self) -> Option<Arc<dyn AsFd>> {
        Some(self.epoll.clone())
    }

    fn deadline(&self) -> Option<Instant> {
        self.closing.lock().values().map(|closing| closing.deadline).min()
    }

    fn serve(&self, wait_for_turn: bool) -> bool {
        let Some(mut receiver) = (if wait_for_turn { Some(self.receiver.lock()) } else { self.receiver.try_lock() })
        else {
            return false;
        };
        receiver.polls = (receiver.polls + 1) % POLLS_PER_EPOLL;
        match receiver.busiest.upgrade().filter(|_| !wait_for_turn && receiver.polls != 0) {
            Some(busiest) => busiest.read(&mut receiver.buffer, false),
            None => self.serve_ready(&mut receiver),
        }
    }
}
