//! The bytes of a stream, and their flow control.
//!
//! Each side lends its receive buffer to the peer, half at a time, by writing the half's address into the peer's table.
//! The peer writes data there and says how much in a message. Credits limit the data messages that are unread.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{Ordering::Acquire, fence};

use engine::limits::MAX_WR;
use engine::{
    Capacity, Channel, Completion, CompletionFlags, Destination, ImmOrInvalidate, Operation, Payload, Remote, Transport,
};
use rustix::io::Errno;
use sys::Span;
use wire::WcStatus;
use zerocopy::IntoBytes;

use crate::Result;
use crate::iomap::Mappings;
use crate::memory::{skip, total_length};
use crate::protocol::{Greeting, IS_BIG_ENDIAN, Mapping, Message, TARGET_SLOTS, Target};
use crate::queues::{Queues, RECEIVE};
use crate::service::Service;
use crate::sizes::Sizes;

/// Room in each queue for the messages that need no credit.
const CONTROL_REQUESTS: u32 = 32;
/// A longer write is cut up, so that the peer copies one piece out while the next is copied in.
const MAX_PIECE: usize = 32 << 10;
const MESSAGE_BYTES: usize = 4;
const TARGET_BYTES: usize = size_of::<Target>();

/// A circular buffer in the socket's memory.
struct Ring {
    place: Range<usize>,
    /// Where the oldest byte is, from the start of `place`.
    head: usize,
    used: usize,
}

impl Ring {
    fn after(end: usize, length: u32) -> Self {
        let start = end.next_multiple_of(64);
        Self { place: start..start + length as usize, head: 0, used: 0 }
    }

    /// At most `length` bytes from `offset` after the head, up to the end of the buffer.
    fn piece(&self, offset: usize, length: usize) -> Range<usize> {
        let start = self.place.start + (self.head + offset) % self.place.len();
        start..(start + length).min(self.place.end)
    }

    fn free(&self) -> usize {
        self.place.len() - self.used
    }

    fn release(&mut self, length: usize) {
        (self.head, self.used) = ((self.head + length) % self.place.len(), self.used - length);
    }
}

pub struct Connection {
    pub queues: Queues,
    pub mappings: Mappings,
    sizes: Sizes,
    /// librdmacm uses no immediate data on iWARP, so there each message is a send of its own.
    sends_messages: bool,
    /// Present once the connection is established.
    peer: Option<Greeting>,

    outgoing: Ring,
    /// What the peer has lent and this side has not filled.
    targets: VecDeque<Target>,
    next_own_slot: usize,
    sent: u16,
    send_limit: u16,

    incoming: Ring,
    /// What is unread of each data message.
    unread: VecDeque<u32>,
    /// Bytes of the receive buffer that are read, or were never used, and that the peer has not been lent.
    unlent: usize,
    halves_lent: u64,
    read: u16,
    read_at_last_grant: u16,

    pub can_read: bool,
    pub can_write: bool,
    /// Whether the peer still takes requests.
    pub is_up: bool,
    pub error: Option<Errno>,
}

impl Connection {
    /// Its memory holds the table, a word for each receive, the receive buffer and the send buffer.
    pub fn new(service: &Service, channel: &Arc<Channel>, sizes: Sizes) -> Result<Self> {
        let receive_wr = Self::receives(sizes);
        let incoming = Ring::after(Self::message_place(sizes, receive_wr.into()).start, sizes.receive_buffer);
        let outgoing = Ring::after(incoming.place.end, sizes.send_buffer);
        let send_wr = sizes.send_queue + CONTROL_REQUESTS;
        let capacity = Capacity { send_wr, receive_wr, inline: sizes.inline, ..Capacity::default() };
        Ok(Self {
            queues: Queues::new(service, channel, Transport::Rc, capacity, outgoing.place.end)?,
            mappings: Mappings::default(),
            sizes,
            sends_messages: service.is_iwarp(),
            peer: None,
            outgoing,
            targets: VecDeque::new(),
            next_own_slot: 1,
            sent: 0,
            send_limit: 0,
            unread: VecDeque::new(),
            unlent: incoming.place.len() / 2,
            incoming,
            halves_lent: 1,
            read: 0,
            read_at_last_grant: 0,
            can_read: true,
            can_write: true,
            is_up: true,
            error: None,
        })
    }

    fn receives(sizes: Sizes) -> u32 {
        (sizes.receive_queue + sizes.mappings + CONTROL_REQUESTS).min(MAX_WR)
    }

    fn mapping_offset(index: usize) -> usize {
        TARGET_SLOTS * TARGET_BYTES + index * size_of::<Mapping>()
    }

    fn message_place(sizes: Sizes, receive: u64) -> Range<usize> {
        let start = Self::mapping_offset(sizes.mappings as usize) + receive as usize * MESSAGE_BYTES;
        start..start + MESSAGE_BYTES
    }

    /// Posts the receives, and returns what to tell the peer. The queue pair must have left RESET.
    pub fn greet(&self) -> Result<Greeting> {
        for receive in 0..Self::receives(self.sizes).into() {
            self.queues.post_receive(receive, Self::message_place(self.sizes, receive))?;
        }
        Ok(Greeting {
            is_big_endian: IS_BIG_ENDIAN,
            credits: self.sizes.receive_queue as u16,
            mappings: self.sizes.mappings as u16,
            table: self.queues.memory.target(0..TARGET_SLOTS),
            buffer: self.half(0),
        })
    }

    fn half(&self, number: u64) -> Target {
        let length = self.incoming.place.len() / 2;
        let start = self.incoming.place.start + (number % 2) as usize * length;
        self.queues.memory.target(start..start + length)
    }

    pub fn establish(&mut self, peer: Greeting) {
        (self.peer, self.send_limit) = (Some(peer), peer.credits);
        self.targets.extend((peer.buffer.length != 0).then_some(peer.buffer));
        self.mappings = Mappings::new(peer.mappings.into(), self.sizes.mappings as usize);
    }

    /// Acts on all completions, and sends what was waiting for them. Returns whether there were any.
    pub fn progress(&mut self) -> bool {
        let mut has_changed = false;
        let mut work = || loop {
            let completions = self.queues.poll()?;
            if completions.is_empty() {
                return self.grant().and_then(|()| self.announce_mappings());
            }
            has_changed = true;
            completions.iter().try_for_each(|completion| self.complete(completion))?;
        };
        if let Err(error) = work() {
            has_changed |= self.is_up;
            self.fail(error.report());
        }
        has_changed
    }

    fn fail(&mut self, errno: Errno) {
        if std::mem::take(&mut self.is_up) {
            self.error = Some(errno);
        }
    }

    fn complete(&mut self, completion: &Completion) -> Result<()> {
        let is_receive = completion.id & RECEIVE != 0;
        if !is_receive {
            self.outgoing.release(completion.id as usize);
        }
        match completion.status {
            WcStatus::Success if is_receive => return self.receive(completion),
            WcStatus::Success => {}
            // On iWARP the peer's orderly close flushes the queue pair.
            WcStatus::Flushed if self.sends_messages => self.is_up = false,
            WcStatus::RetryExceeded => self.fail(Errno::TIMEDOUT),
            _ => self.fail(Errno::CONNRESET),
        }
        Ok(())
    }

    fn receive(&mut self, completion: &Completion) -> Result<()> {
        let place = Self::message_place(self.sizes, completion.id & !RECEIVE);
        let is_immediate = completion.flags.contains(CompletionFlags::WITH_IMM);
        let bits = if is_immediate { u32::from_be(completion.extra) } else { self.queues.memory.read(place.start) };
        match Message::from_bits(bits) {
            Message::Data(length) if length as usize + self.unlent > self.incoming.free() => {
                return Err(Errno::PROTO.into());
            }
            Message::Data(0) => self.read = self.read.wrapping_add(1),
            Message::Data(length) => {
                self.incoming.used += length as usize;
                self.unread.push_back(length);
            }
            Message::Credits(limit) => {
                self.send_limit = limit;
                self.take_target();
            }
            Message::Mapped(index) if u32::from(index) < self.sizes.mappings => {
                let mapping = self.queues.memory.read(Self::mapping_offset(index.into()));
                self.mappings.learn(index.into(), mapping);
            }
            Message::Shutdown => self.can_read = false,
            Message::Disconnect => self.is_up = false,
            Message::Mapped(_) | Message::Other(_) => {}
        }
        if self.is_up { self.queues.post_receive(completion.id, place) } else { Ok(()) }
    }

    /// A message of credits does not say whether it lends memory too. The slot does: its length, which lands last, is
    /// then not zero. The peer writes a slot again only after this side has filled what it named.
    fn take_target(&mut self) {
        let (memory, slot) = (&self.queues.memory, self.next_own_slot * TARGET_BYTES);
        if memory.read::<u32>(slot + std::mem::offset_of!(Target, length)) != 0 {
            fence(Acquire);
            self.targets.push_back(memory.read(slot));
            memory.span(slot..slot + TARGET_BYTES).fill(Span::source(&[0; TARGET_BYTES]));
            self.next_own_slot = (self.next_own_slot + 1) % TARGET_SLOTS;
        }
    }

    /// Writes `payload` to the peer and then gives it `message`. The id is how much of the send buffer it holds.
    fn post(&mut self, write: Option<(Remote, Payload<'_>)>, message: Option<Message>) -> Result<()> {
        let nothing = (Target::default().at(0), Payload::Gather(&[]));
        let immediate = message.filter(|_| !self.sends_messages).map(|message| message.to_bits().to_be());
        if let Some((to, payload)) = write.or(immediate.and(Some(nothing))) {
            let held = if matches!(payload, Payload::Gather(_)) { payload.length() } else { 0 };
            self.queues.post(held, Operation::Write(to, immediate), Destination::Connected, payload)?;
            self.outgoing.used += held as usize;
        }
        if let Some(message) = message.filter(|_| self.sends_messages) {
            let (send, bytes) = (Operation::Send(ImmOrInvalidate::None), message.to_bits().to_ne_bytes());
            self.queues.post(0, send, Destination::Connected, Payload::Inline(&bytes))?;
        }
        Ok(())
    }

    /// The peer, if the send queue has room for a write and a message when `reserve` slots are kept free.
    fn peer_with_room(&self, reserve: u32) -> Option<Greeting> {
        let has_room = self.queues.in_flight + 2 + reserve <= self.sizes.send_queue + CONTROL_REQUESTS;
        self.peer.filter(|_| self.is_up && has_room)
    }

    /// Gives the peer the credits and the memory that reading has freed.
    fn grant(&mut self) -> Result<()> {
        let half = self.incoming.place.len() / 2;
        while self.can_read
            && (self.unlent >= half || u32::from(self.read.wrapping_sub(self.read_at_last_grant)) >= self.sizes.receive_queue / 2)
            // The messages that end the stream always find room.
            && let Some(peer) = self.peer_with_room(4)
        {
            let target = self.half(self.halves_lent).swapped_if(peer.is_big_endian != IS_BIG_ENDIAN);
            let slot = peer.table.at(self.halves_lent % u64::from(peer.table.length) * TARGET_BYTES as u64);
            let write = (self.unlent >= half).then(|| (slot, Payload::Inline(target.as_bytes())));
            self.post(write, Some(Message::Credits(self.read.wrapping_add(self.sizes.receive_queue as u16))))?;
            self.read_at_last_grant = self.read;
            if write.is_some() {
                (self.unlent, self.halves_lent) = (self.unlent - half, self.halves_lent + 1);
            }
        }
        Ok(())
    }

    /// These messages take no credit, because librdmacm never gives one back for them.
    pub fn announce_mappings(&mut self) -> Result<()> {
        while let Some(peer) = self.peer_with_room(CONTROL_REQUESTS)
            && let Some((index, mapping)) = self.mappings.next_change()
        {
            let offset = u64::from(peer.table.length) * TARGET_BYTES as u64 + (index * size_of::<Mapping>()) as u64;
            let mapping = mapping.swapped_if(peer.is_big_endian != IS_BIG_ENDIAN);
            let write = (peer.table.at(offset), Payload::Inline(mapping.as_bytes()));
            self.post(Some(write), Some(Message::Mapped(index as u16)))?;
        }
        Ok(())
    }

    fn can_post_data(&self) -> bool {
        self.peer_with_room(CONTROL_REQUESTS).is_some() && self.outgoing.free() != 0 && !self.mappings.has_changes()
    }

    pub fn can_send(&self) -> bool {
        self.can_post_data() && self.sent != self.send_limit && !self.targets.is_empty()
    }

    pub fn unread_bytes(&self) -> usize {
        self.incoming.used
    }

    pub fn has_data(&self) -> bool {
        self.incoming.used != 0
    }

    /// Copies up to `most` bytes to the send buffer, and writes them to the peer. Returns how many.
    fn write_piece(&mut self, from: &[Span<'_>], most: usize, to: Remote, is_data: bool) -> Result<usize> {
        let piece = self.outgoing.piece(self.outgoing.used, most.min(self.outgoing.free()).min(MAX_PIECE));
        sys::copy(from, &[self.queues.memory.span(piece.clone())]);
        let entry = self.queues.memory.entry(piece);
        self.post(Some((to, Payload::Gather(&[entry]))), is_data.then_some(Message::Data(entry.length)))?;
        Ok(entry.length as usize)
    }

    /// Sends as much as the peer has room for, from byte `done` on.
    pub fn send(&mut self, from: &[Span<'_>], done: &mut usize) -> Result<()> {
        let length = total_length(from);
        while *done < length && self.can_send() {
            let target = self.targets[0];
            let count =
                self.write_piece(&skip(from, *done), (length - *done).min(target.length as usize), target.at(0), true)?;
            (*done, self.sent) = (*done + count, self.sent.wrapping_add(1));
            self.targets[0] =
                Target { address: target.at(count as u64).address, length: target.length - count as u32, ..target };
            if self.targets[0].length == 0 {
                self.targets.pop_front();
            }
        }
        Ok(())
    }

    /// As [`Self::send`], to what the peer has mapped at `offset`.
    pub fn write_mapped(&mut self, from: Span<'_>, offset: u64, done: &mut usize) -> Result<()> {
        while *done < from.len() && self.can_post_data() {
            let (target, rest) =
                (self.mappings.find(offset.wrapping_add(*done as u64)).ok_or(Errno::INVAL)?, from.split(*done).1);
            *done += self.write_piece(&[rest], rest.len().min(target.length as usize), target.at(0), false)?;
        }
        Ok(())
    }

    /// Copies out what has arrived, and returns how much.
    pub fn peek(&self, to: &[Span<'_>]) -> usize {
        let count = self.incoming.used.min(total_length(to));
        let first = self.incoming.piece(0, count);
        let second = self.incoming.piece(first.len(), count - first.len());
        sys::copy(&[first, second].map(|piece| self.queues.memory.span(piece)), to);
        count
    }

    pub fn consume(&mut self, mut count: usize) {
        self.incoming.release(count);
        self.unlent += count;
        while let Some(oldest) = self.unread.front_mut().filter(|_| count != 0) {
            let taken = count.min(*oldest as usize);
            (*oldest, count) = (*oldest - taken as u32, count - taken);
            if *oldest == 0 {
                self.unread.pop_front();
                self.read = self.read.wrapping_add(1);
            }
        }
        if let Err(error) = self.grant() {
            self.fail(error.report());
        }
    }

    /// Closes one direction or both, and tells the peer what it needs to know.
    pub fn shut_down(&mut self, reading: bool, writing: bool) -> Result<()> {
        let before = (self.can_read, self.can_write);
        (self.can_read, self.can_write) = (self.can_read && !reading, self.can_write && !writing);
        if self.can_write || before == (self.can_read, self.can_write) || self.peer_with_room(0).is_none() {
            return Ok(());
        }
        self.post(None, Some(if self.can_read { Message::Shutdown } else { Message::Disconnect }))
    }

    /// Whether everything that was sent has reached the peer, or never will.
    pub fn is_flushed(&self) -> bool {
        self.queues.in_flight == 0 || !self.is_up
    }
}
