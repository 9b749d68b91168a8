//! This process's connections: reads them for their queue pairs, and sees closed ones out.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use sys::tcp::{Interest, Poller, Socket};
use sys::{Lock, ParentOnly};

use super::Handover;
use super::outbox::Outbox;
use crate::link::watch::{Source, Watch};
use crate::{Error, QueuePair, Result};

/// Holds several FPDUs, and still fits a core's cache beside their destination.
const INTAKE_BYTES: usize = 512 << 10;
/// While one connection has all the traffic, polls read it without asking epoll first, but for one in this many.
const POLLS_PER_SURVEY: u32 = 16;
/// How long a peer has to take our last bytes and close its side.
const CLOSING_TIME: Duration = Duration::from_secs(10);

struct Member {
    token: u64,
    socket: Arc<Socket>,
    qp: Arc<QueuePair>,
}

/// Closing a socket with unread input would reset it, and the peer would lose sends that have completed here.
struct Closing {
    socket: Arc<Socket>,
    outbox: Outbox,
    deadline: Instant,
}

struct Intake {
    buffer: Box<[u8]>,
    /// The last connection that had input and, if it had the input before that too, the same again.
    last: u64,
    favourite: Weak<Member>,
    polls: u32,
}

pub struct Endpoint {
    pub watch: Watch,
    poller: Poller,
    members: Lock<HashMap<u64, Arc<Member>>>,
    closing: Lock<HashMap<u64, Closing>>,
    /// Held by the one thread that is receiving.
    intake: Lock<Intake>,
}

impl Endpoint {
    pub fn open() -> Result<&'static Self> {
        let intake = Intake { buffer: vec![0; INTAKE_BYTES].into(), last: 0, favourite: Weak::new(), polls: 0 };
        let endpoint: &Self = Box::leak(Box::new(Self {
            watch: Watch::new()?,
            poller: Poller::new().map_err(Error::system("make an epoll descriptor"))?,
            members: Lock::default(),
            closing: Lock::default(),
            intake: Lock::new(intake),
        }));
        endpoint.watch.start(endpoint).map(|()| endpoint)
    }

    pub fn admit(&self, made: &Handover, qp: &Arc<QueuePair>) -> rustix::io::Result<()> {
        let member = Member { token: made.handle.0, socket: made.socket.clone(), qp: qp.clone() };
        self.members.lock().insert(member.token, Arc::new(member));
        self.poller.add(&*made.socket, made.handle.0, Interest::IN)
    }

    pub(super) fn await_room(&self, made: &Handover, awaits: bool) {
        self.poller.change(
            &*made.socket,
            made.handle.0,
            if awaits { Interest::IN | Interest::OUT } else { Interest::IN },
        );
    }

    pub(super) fn close(&self, made: &Handover, outbox: Outbox) {
        let (token, mut all) = (made.handle.0, self.closing.lock());
        self.members.lock().remove(&token);
        let mut closing = Closing { socket: made.socket.clone(), outbox, deadline: Instant::now() + CLOSING_TIME };
        self.send_last_bytes(token, &mut closing);
        all.insert(token, closing);
        drop(all);
        self.watch.note_activity();
    }

    /// Returns whether all have gone, or never will.
    fn send_last_bytes(&self, token: u64, closing: &mut Closing) -> bool {
        let is_done = closing.outbox.flush(&closing.socket) != Ok(false);
        if is_done {
            closing.socket.finish();
        }
        self.poller.change(&*closing.socket, token, if is_done { Interest::IN } else { Interest::IN | Interest::OUT });
        is_done
    }

    fn see_out(&self, token: u64, buffer: &mut [u8]) {
        let mut all = self.closing.lock();
        let Some(closing) = all.get_mut(&token) else { return };
        self.send_last_bytes(token, closing);
        if matches!(closing.socket.receive(buffer), Err(_) | Ok(Some([]))) {
            self.poller.remove(&*closing.socket);
            all.remove(&token);
        }
    }

    /// Serves the connections that epoll finds ready.
    fn survey(&self, intake: &mut Intake) -> bool {
        let ready = self.poller.wait(Some(Duration::ZERO));
        for &(token, interest) in &ready {
            let Some(member) = self.members.lock().get(&token).cloned() else {
                self.see_out(token, &mut intake.buffer);
                continue;
            };
            if interest != Interest::OUT && member.read(&mut intake.buffer) {
                let is_repeat = std::mem::replace(&mut intake.last, token) == token;
                intake.favourite = if is_repeat { Arc::downgrade(&member) } else { Weak::new() };
            } else {
                member.qp.handle_room();
            }
        }
        let mut closing = self.closing.lock();
        if let Some(now) = (!closing.is_empty()).then(Instant::now) {
            closing.extract_if(|_, late| late.deadline <= now).for_each(|(_, late)| self.poller.remove(&*late.socket));
        }
        !ready.is_empty()
    }
}

impl Member {
    /// Returns whether anything had come. The queue pair is not locked for a read that finds nothing.
    #[inline]
    fn read(&self, buffer: &mut [u8]) -> bool {
        self.socket.receive(buffer).transpose().map(|input| self.qp.handle_input(self.token, input)).is_some()
    }
}

impl Source for Endpoint {
    fn descriptor(&self) -> Option<Arc<ParentOnly>> {
        Some(self.poller.descriptor())
    }

    fn deadline(&self) -> Option<Instant> {
        self.closing.lock().values().map(|closing| closing.deadline).min()
    }

    fn serve(&self, wait_for_turn: bool) -> bool {
        let Some(mut intake) = (if wait_for_turn { Some(self.intake.lock()) } else { self.intake.try_lock() }) else {
            return false;
        };
        intake.polls = (intake.polls + 1) % POLLS_PER_SURVEY;
        match intake.favourite.upgrade().filter(|_| !wait_for_turn && intake.polls != 0) {
            Some(favourite) => favourite.read(&mut intake.buffer),
            None => self.survey(&mut intake),
        }
    }

    /// TCP acknowledges by itself.
    fn pay_debts(&self) {}
}
