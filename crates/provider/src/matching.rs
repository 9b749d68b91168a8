//! Matches receives with messages. Posted receives and unexpected messages each wait in arrival order, in separate
//! queues for tagged and untagged.

use std::collections::VecDeque;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::addresses::Peer;
use crate::frame::Kind;
use crate::memory::Buffers;

/// An unexpected message this short takes no more memory than its envelope alone.
pub const INLINE_BODY: usize = 32;

/// What a receive will take.
#[derive(Clone, Copy)]
pub struct Filter {
    pub is_tagged: bool,
    pub tag: u64,
    pub ignore: u64,
    pub source: Option<Peer>,
}

pub struct Receive {
    pub filter: Filter,
    pub context: usize,
    pub buffers: Buffers,
    /// It was posted with `FI_COMPLETION`.
    pub wants_completion: bool,
    /// Held by a multi-receive and by each part cut from it. Whichever ends last releases the buffer.
    pub multi_recv_ref: Option<Arc<()>>,
}

/// All of a message but its body.
#[derive(Clone, Copy)]
pub struct Envelope {
    pub peer: Peer,
    pub tag: Option<u64>,
    pub data: Option<u64>,
    pub length: usize,
    /// The kind of frame that brought it, which says where its data is.
    pub kind: Kind,
    /// The endpoint that it came to. Several may share one matcher.
    pub endpoint: usize,
    /// Absent once the connection has ended.
    pub connection: Option<usize>,
    /// Present if the sender waits for an answer.
    pub request_id: Option<u32>,
}

pub struct Unexpected {
    pub envelope: Envelope,
    pub body: SmallVec<[u8; INLINE_BODY]>,
}

impl Filter {
    #[inline(always)]
    fn admits(&self, envelope: &Envelope) -> bool {
        (envelope.tag.unwrap_or(0) ^ self.tag) & !self.ignore == 0
            && self.source.is_none_or(|source| source == envelope.peer)
    }
}

impl Receive {
    /// Takes the space for one message from a multi-receive buffer. Also returns whether enough remains for another.
    pub fn cut(&mut self, length: usize, min_multi_receive: usize) -> (Self, bool) {
        let part =
            Self { buffers: self.buffers.take_front(length), multi_recv_ref: self.multi_recv_ref.clone(), ..*self };
        (part, self.buffers.bytes() >= min_multi_receive.max(1))
    }
}

impl Unexpected {
    fn cost(&self) -> usize {
        size_of::<Self>() + self.body.len()
    }
}

pub struct Matcher {
    /// Untagged, then tagged.
    posted: [VecDeque<Receive>; 2],
    unexpected: [VecDeque<Unexpected>; 2],
    /// Each with the context that claimed it.
    claimed: Vec<(usize, Unexpected)>,
    /// The memory that unexpected and claimed messages take.
    pub unexpected_bytes: usize,
    /// A multi-receive is released when it has less room than this.
    pub min_multi_receive: usize,
}

impl Matcher {
    pub fn new(min_multi_receive: usize) -> Self {
        let posted = [(); 2].map(|()| VecDeque::with_capacity(4));
        Self { posted, unexpected: Default::default(), claimed: Vec::new(), unexpected_bytes: 0, min_multi_receive }
    }

    #[inline(always)]
    pub fn receives(&self) -> usize {
        self.posted[0].len() + self.posted[1].len()
    }

    #[inline(always)]
    pub fn post(&mut self, receive: Receive) {
        self.posted[usize::from(receive.filter.is_tagged)].push_back(receive);
    }

    /// Takes the first receive that matches a message which has just arrived.
    #[inline(always)]
    pub fn take_receive(&mut self, envelope: &Envelope) -> Option<Receive> {
        let posted = &mut self.posted[usize::from(envelope.tag.is_some())];
        let index = posted.iter().position(|receive| receive.filter.admits(envelope))?;
        if posted[index].multi_recv_ref.is_none() {
            return if index == 0 { posted.pop_front() } else { posted.remove(index) };
        }
        let (part, has_room) = posted[index].cut(envelope.length, self.min_multi_receive);
        if !has_room {
            posted.remove(index);
        }
        Some(part)
    }

    /// The oldest receive with this context, or with any if there is none.
    pub fn withdraw(&mut self, context: Option<usize>) -> Option<Receive> {
        let is_it = |receive: &Receive| context.is_none_or(|context| context == receive.context);
        self.posted.iter_mut().find_map(|posted| posted.remove(posted.iter().position(is_it)?))
    }

    pub fn add_unexpected(&mut self, envelope: Envelope, body: &[u8]) {
        let message = Unexpected { envelope, body: SmallVec::from_slice(body) };
        self.unexpected_bytes += message.cost();
        self.unexpected[usize::from(envelope.tag.is_some())].push_back(message);
    }

    pub fn peek(&self, filter: &Filter) -> Option<Envelope> {
        let mut envelopes = self.unexpected[usize::from(filter.is_tagged)].iter().map(|message| message.envelope);
        envelopes.find(|envelope| filter.admits(envelope))
    }

    #[inline(always)]
    pub fn take_message(&mut self, filter: &Filter) -> Option<Unexpected> {
        let unexpected = &mut self.unexpected[usize::from(filter.is_tagged)];
        let message = unexpected.remove(unexpected.iter().position(|message| filter.admits(&message.envelope))?)?;
        self.unexpected_bytes -= message.cost();
        Some(message)
    }

    /// Sets a message aside for [`Self::take_claimed`].
    pub fn claim(&mut self, context: usize, message: Unexpected) {
        self.unexpected_bytes += message.cost();
        self.claimed.push((context, message));
    }

    pub fn take_claimed(&mut self, context: usize) -> Option<Unexpected> {
        let (_, message) = self.claimed.remove(self.claimed.iter().position(|(claimer, _)| *claimer == context)?);
        self.unexpected_bytes -= message.cost();
        Some(message)
    }

    /// Has the receives that name one of `aliases` take the messages of `identity`.
    pub fn merge_sources(&mut self, aliases: &[Peer], identity: Peer) {
        let sources = self.posted.iter_mut().flatten().filter_map(|receive| receive.filter.source.as_mut());
        sources.filter(|source| aliases.contains(source)).for_each(|source| *source = identity);
    }

    /// Drops the messages that came to an endpoint which is closing.
    pub fn forget_endpoint(&mut self, endpoint: usize) {
        let mut stays = |message: &Unexpected| {
            let stays = message.envelope.endpoint != endpoint;
            self.unexpected_bytes -= if stays { 0 } else { message.cost() };
            stays
        };
        self.unexpected.iter_mut().for_each(|unexpected| unexpected.retain(&mut stays));
        self.claimed.retain(|(_, message)| stays(message));
    }

    /// Clears a removed connection from the buffered messages, which stay receivable.
    pub fn detach_connection(&mut self, connection: usize) {
        for message in self.unexpected.iter_mut().flatten().chain(self.claimed.iter_mut().map(|(_, message)| message)) {
            message.envelope.connection.take_if(|its| *its == connection);
        }
    }
}
