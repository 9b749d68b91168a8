//! Takes each MAD to the agent that it is for: one of the nodes' own, or one that a program has registered.
//!
//! As in Linux, the upper half of a request's transaction ID names the agent that the response goes to. Between two
//! agents that deal in whole messages a message passes whole; RMPP runs when just one of them handles segments itself.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::{Duration, Instant};

use proto::rmpp;
use wire::mad::attributes::{port_info, sm_info};
use wire::mad::{GSI_QPN, MAD_BYTES, MadHeader, class, method, smp};

use super::calls::{Envelope, MAX_AWAITED, MAX_MESSAGE, Peer, Registration, SubnetError};
use super::counters::Counter;
use super::forwarding::Lane;
use super::mailbox::Mailbox;
use super::management::{Management, Unasked};
use super::port::FULL_MEMBER;
use super::topology::End;

const MAX_TRANSFERS: usize = 1024;
const REASSEMBLY_TIME: Duration = Duration::from_secs(40);
/// How soon to try a full mailbox again.
const FLUSH_INTERVAL: Duration = Duration::from_millis(10);
/// The agent that sends what nodes send by themselves.
const OWN: u32 = 0;
/// In milliseconds. All tries together must take less time than a process waits for the agent.
const OWN_TIMEOUT: u32 = 500;
const OWN_RETRIES: u32 = 3;

/// A process's number, and its own number for an open port.
pub(super) type PortId = (usize, u32);

struct MadAgent {
    /// Its open port, and the port of the subnet that that is on. Absent for [`OWN`].
    place: Option<(PortId, End)>,
    number: u32,
    registration: Registration,
    awaited: HashMap<(u8, u64), Awaited>,
}

struct Awaited {
    packet: Packet,
    envelope: Envelope,
    deadline: Instant,
}

#[derive(Clone)]
struct Packet {
    from: End,
    source_lid: u16,
    pkey: u16,
    to: Peer,
    /// A whole RMPP message, not a segment.
    is_whole: bool,
    mad: Vec<u8>,
}

impl Packet {
    fn with(&self, mad: Vec<u8>, is_whole: bool) -> Self {
        Self { mad, is_whole, ..*self }
    }

    fn reply(&self, from: End, mad: Vec<u8>, is_whole: bool) -> Self {
        let to = Peer { lid: self.source_lid, ..self.to };
        Self { from, source_lid: self.to.lid, pkey: self.pkey | FULL_MEMBER, to, is_whole, mad }
    }
}

/// A MAD for the capture files. It has no receiver if it was lost on its way.
pub(super) struct Recorded {
    pub from: End,
    pub to: Option<End>,
    pub mad: Vec<u8>,
}

/// The sender's and receiver's LIDs, the class and the transaction.
type Transfer = (u16, u16, u8, u64);

pub(super) struct MadRouter {
    pub management: Management,
    /// The ends of the requests of [`Self::ask`], each with its transaction. `None` is a timeout.
    pub answers: Vec<(u64, Option<Vec<u8>>)>,
    /// Present while some process has a capture file.
    pub recorded: Option<Vec<Recorded>>,
    mailboxes: HashMap<PortId, (Mailbox, End)>,
    /// By the upper half of their transaction IDs.
    agents: BTreeMap<u32, MadAgent>,
    last_agent: u32,
    last_transaction: u32,
    sending: HashMap<Transfer, (rmpp::Sender, Packet)>,
    receiving: HashMap<Transfer, (rmpp::Receiver, Instant)>,
    in_flight: VecDeque<Packet>,
}

impl MadRouter {
    pub fn new(management: Management) -> Self {
        let registration = Registration { whole_messages: true, ..Registration::default() };
        let agents = [(OWN, MadAgent { place: None, number: 0, registration, awaited: HashMap::new() })].into();
        let (answers, recorded, mailboxes, sending, receiving, in_flight) = Default::default();
        Self {
            management,
            answers,
            recorded,
            mailboxes,
            agents,
            last_agent: OWN,
            last_transaction: 0,
            sending,
            receiving,
            in_flight,
        }
    }

    pub fn open(&mut self, port: PortId, mailbox: Mailbox, end: End) {
        self.mailboxes.insert(port, (mailbox, end));
    }

    pub fn close(&mut self, is_closed: impl Fn(PortId) -> bool) {
        self.mailboxes.retain(|&port, _| !is_closed(port));
        self.agents.retain(|_, client| client.place.is_none_or(|(port, _)| !is_closed(port)));
    }

    pub fn register(&mut self, port: PortId, number: u32, registration: Registration) -> Result<(), SubnetError> {
        let &(_, end) = self.mailboxes.get(&port).ok_or(SubnetError::NoPort)?;
        if registration.whole_messages && class::rmpp_headers(registration.class).is_none() {
            return Err(SubnetError::NoRmpp(registration.class));
        } else if registration.class == class::PERFORMANCE
            && registration.methods & (1 << method::GET | 1 << method::SET) != 0
            || self.serving(end, &registration).is_some()
        {
            return Err(SubnetError::MethodsTaken(registration.class));
        }
        self.last_agent = self.last_agent % u32::MAX + 1;
        self.agents.insert(
            self.last_agent,
            MadAgent { place: Some((port, end)), number, registration, awaited: HashMap::new() },
        );
        Ok(())
    }

    fn find(&self, is_wanted: impl Fn(&MadAgent, (PortId, End)) -> bool) -> Option<u32> {
        self.agents
            .iter()
            .find(|(_, client)| client.place.is_some_and(|place| is_wanted(client, place)))
            .map(|(&id, _)| id)
    }

    fn serving(&self, end: End, wanted: &Registration) -> Option<u32> {
        self.find(|client, (_, its)| its == end && client.registration.overlaps(wanted))
    }

    pub fn unregister(&mut self, port: PortId, number: u32) {
        self.find(|client, (its, _)| (its, client.number) == (port, number)).map(|id| self.agents.remove(&id));
    }

    pub fn send(&mut self, now: Instant, port: PortId, envelope: Envelope, mad: Vec<u8>) -> Result<(), SubnetError> {
        let id = self.find(|client, (its, _)| (its, client.number) == (port, envelope.agent));
        let (id, &(_, from)) = id.zip(self.mailboxes.get(&port)).ok_or(SubnetError::NoAgent(envelope.agent))?;
        self.post(now, (id, from), envelope, mad)
    }

    /// Sends a request of a node's own, and returns its transaction.
    pub fn ask(&mut self, now: Instant, Unasked { from, to, mut mad }: Unasked) -> Result<u64, SubnetError> {
        self.last_transaction = self.last_transaction.wrapping_add(1);
        let transaction = u64::from(self.last_transaction);
        MadHeader::of(&mad).inspect(|header| MadHeader { transaction: transaction.into(), ..*header }.write(&mut mad));
        let envelope = Envelope { peer: to, timeout: OWN_TIMEOUT, retries: OWN_RETRIES, ..Envelope::default() };
        self.post(now, (OWN, from), envelope, mad).map(|()| transaction)
    }

    fn post(
        &mut self,
        now: Instant,
        (id, from): (u32, End),
        envelope: Envelope,
        mut mad: Vec<u8>,
    ) -> Result<(), SubnetError> {
        let (client, port) = (self.agents.get_mut(&id).ok_or(SubnetError::NoPort)?, &self.management.subnet[from]);
        let (mut header, is_whole) = client.registration.check(&mad)?;
        if !header.is_response() {
            header.transaction.set(u64::from(id) << 32 | header.transaction.get() & u64::from(u32::MAX));
            header.write(&mut mad);
        }
        if is_whole {
            rmpp::mark(&mut mad);
        } else {
            mad.resize(MAD_BYTES, 0);
        }
        let (is_segment, to) = (!is_whole && rmpp::is_active(&mad), envelope.peer);
        let source_lid = port.address.lid | u16::from(to.path_bits) & ((1 << port.address.lmc) - 1);
        let pkey = port.pkeys.get(usize::from(to.pkey_index)).copied().unwrap_or(0);
        let packet = Packet { from, source_lid, pkey, to, is_whole, mad };
        if envelope.timeout != 0 && !header.is_response() {
            let key = (header.class, header.transaction.get());
            if client.awaited.contains_key(&key) && !is_segment {
                return Err(SubnetError::Duplicate);
            } else if client.awaited.len() >= MAX_AWAITED {
                return Err(SubnetError::TooManyRequests);
            }
            let deadline = now + Duration::from_millis(envelope.timeout.into());
            client.awaited.insert(key, Awaited { packet: packet.clone(), envelope, deadline });
        }
        self.in_flight.push_back(packet);
        Ok(())
    }

    pub fn poll_timeout(&self, now: Instant) -> Option<Instant> {
        let awaited = self.agents.values().flat_map(|client| client.awaited.values()).map(|awaited| awaited.deadline);
        let flush = self.mailboxes.values().any(|(mailbox, _)| mailbox.is_behind()).then(|| now + FLUSH_INTERVAL);
        awaited.chain(self.sending.values().filter_map(|(sender, _)| sender.poll_timeout())).chain(flush).min()
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        self.mailboxes.values_mut().for_each(|(mailbox, _)| mailbox.flush());
        self.sending.values_mut().for_each(|(sender, _)| sender.handle_timeout(now));
        self.receiving.retain(|_, (_, deadline)| now < *deadline);
        for client in self.agents.values_mut() {
            client.awaited.retain(|&(_, transaction), Awaited { packet, envelope, deadline }| {
                if now < *deadline {
                    return true;
                }
                if let Some(retries) = envelope.retries.checked_sub(1) {
                    (envelope.retries, *deadline) = (retries, now + Duration::from_millis(envelope.timeout.into()));
                    self.in_flight.push_back(packet.clone());
                    return true;
                }
                match client.place.and_then(|(port, _)| self.mailboxes.get_mut(&port)) {
                    Some((mailbox, _)) => {
                        _ = mailbox
                            .post(Envelope { timed_out: true, ..*envelope }, packet.mad[..MadHeader::BYTES].to_vec())
                    }
                    None => self.answers.push((transaction, None)),
                }
                false
            });
        }
    }

    /// Lets programs read what has been delivered to them.
    pub fn flush_mailboxes(&mut self) {
        self.mailboxes.values_mut().filter(|(mailbox, _)| mailbox.has_news).for_each(|(mailbox, _)| mailbox.flush());
    }

    /// Delivers all that has been sent, and all that comes of it.
    pub fn run(&mut self, now: Instant) {
        loop {
            // This comes before a response to a Set leaves, so that it finds the routes that the built-in manager makes of that.
            for unasked in self.management.settle() {
                // A node whose traps go unanswered sends no more for a while.
                let _ = self.ask(now, unasked);
            }
            if self.in_flight.is_empty() {
                for (sender, like) in self.sending.values_mut() {
                    self.in_flight
                        .extend(std::iter::from_fn(|| sender.poll_segment()).map(|mad| like.with(mad.to_vec(), false)));
                }
                self.sending.retain(|_, (sender, _)| sender.poll_timeout().is_some());
            }
            let Some(packet) = self.in_flight.pop_front() else { return };
            let from = packet.from;
            if self.route(now, packet).is_none() {
                self.management.subnet[from].counters[Counter::SendDiscards] += 1;
            }
        }
    }

    /// The port by which it enters the node that it is for.
    fn arrival(&self, header: &MadHeader, packet: &mut Packet) -> Option<End> {
        let (subnet, Peer { lid, qpn, qkey, .. }) = (&self.management.subnet, packet.to);
        // A Q_Key with the top bit set stands for the sender's own, and all queue pairs 1 have the same.
        let (lane, is_addressed_well) = match class::is_subnet_management(header.class) {
            true => (Lane::Management, qpn == 0),
            false => (Lane::Data, qpn == GSI_QPN.get() && qkey >> 31 == 1),
        };
        match header.class {
            _ if !is_addressed_well || header.base_version != MadHeader::BASE_VERSION => None,
            // It goes back the way that its request has just come.
            class::DIRECTED if header.is_response() => {
                packet.mad[smp::HOP_POINTER] = 0;
                self.agents.get(&((header.transaction.get() >> 32) as u32))?.place.map(|(_, end)| end)
            }
            class::DIRECTED => {
                packet.mad[smp::HOP_POINTER] = packet.mad[smp::HOP_COUNT].wrapping_add(1);
                subnet.follow(packet.from, lid, &mut packet.mad)
            }
            _ => subnet.walk(packet.from, lid, lane).ok().map(|path| path.arrival),
        }
    }

    fn record(&mut self, packet: &Packet, to: Option<End>) {
        if let Some(recorded) = &mut self.recorded {
            let mads = if packet.is_whole { rmpp::segments(packet.mad.clone()) } else { vec![packet.mad.clone()] };
            recorded.extend(mads.into_iter().map(|mad| Recorded { from: packet.from, to, mad }));
        }
    }

    /// `None` if the packet is dropped.
    fn route(&mut self, now: Instant, mut packet: Packet) -> Option<()> {
        let mut header = MadHeader::of(&packet.mad)?;
        let Some(at) = self.arrival(&header, &mut packet) else {
            self.record(&packet, None);
            return None;
        };
        header = MadHeader::of(&packet.mad)?;
        let (home, transaction) = (self.management.subnet.home(at), header.transaction.get());
        let client = self.recipient(home, &header, &packet.mad);
        let registration = self.agents[&client.unwrap_or(OWN)].registration;
        let transfer = (packet.source_lid, packet.to.lid, header.class, transaction);
        if packet.is_whole && !registration.whole_messages {
            (self.sending.len() < MAX_TRANSFERS).then_some(())?;
            let like = packet.with(Vec::new(), false);
            self.sending.insert(transfer, (rmpp::Sender::new(now, packet.mad)?, like));
            return Some(());
        }
        self.record(&packet, Some(home));
        if !packet.is_whole && rmpp::is_active(&packet.mad) {
            let reverse = (packet.to.lid, packet.source_lid, header.class, transaction);
            if let Some((sender, _)) = self.sending.get_mut(&reverse).filter(|_| !rmpp::is_data(&packet.mad)) {
                sender.handle_control(now, &packet.mad);
                return Some(());
            } else if registration.whole_messages {
                (self.receiving.len() < MAX_TRANSFERS && rmpp::is_data(&packet.mad)).then_some(())?;
                let (receiver, _) =
                    self.receiving.entry(transfer).or_insert((Default::default(), now + REASSEMBLY_TIME));
                (receiver.bytes_held() + MAD_BYTES <= MAX_MESSAGE).then_some(())?;
                let ack = receiver.handle_segment(&packet.mad).ok()?;
                self.in_flight.push_back(packet.reply(home, ack.to_vec(), false));
                let Some(message) = receiver.poll_message() else { return Some(()) };
                self.receiving.remove(&transfer);
                (packet.mad, packet.is_whole) = (message, true);
            }
        }
        let needs_key = class::is_subnet_management(header.class) && matches!(header.method, method::GET | method::SET);
        if needs_key && !self.management.subnet.authenticate(now, (packet.source_lid, at), &header, &packet.mad) {
            return Some(());
        }
        match client {
            Some(id) => self.deliver((id, home), &header, packet),
            None if header.is_response() => None,
            None => {
                let answer = self.management.answer(now, (packet.from, at), header, &packet.mad)?;
                let is_whole = rmpp::is_active(&answer);
                self.in_flight.push_back(packet.reply(home, answer, is_whole));
                Some(())
            }
        }
    }

    fn recipient(&self, end: End, header: &MadHeader, mad: &[u8]) -> Option<u32> {
        if header.is_response() {
            let id = (header.transaction.get() >> 32) as u32;
            return self.agents.get(&id).filter(|client| client.place.is_none_or(|(_, its)| its == end)).map(|_| id);
        }
        // Of subnet management, a node passes on to a manager only SMInfo and traps.
        let is_for_node = class::is_subnet_management(header.class)
            && header.attribute.get() != sm_info::ID
            && header.method != method::TRAP;
        let (version, oui, methods) = (header.class_version, class::OUI.get(mad) as u32, 1 << header.method);
        let wanted = Registration { class: header.class, version, oui, methods, whole_messages: false };
        (!is_for_node).then(|| self.serving(end, &wanted))?
    }

    fn deliver(&mut self, (id, end): (u32, End), header: &MadHeader, packet: Packet) -> Option<()> {
        let (client, port) = (self.agents.get_mut(&id)?, &mut self.management.subnet[end]);
        let is_checked = client.place.is_some() && !class::is_subnet_management(header.class);
        let Some(pkey_index) = (if is_checked { port.admits(packet.pkey) } else { Some(0) }) else {
            port.count(port_info::PKEY_VIOLATIONS);
            return Some(());
        };
        let is_segment = !packet.is_whole && rmpp::is_active(&packet.mad);
        if header.is_response()
            && client.awaited.remove(&(header.class, header.transaction.get())).is_none()
            && !is_segment
        {
            return None;
        }
        let Some((open_port, _)) = client.place else {
            self.answers.push((header.transaction.get(), Some(packet.mad)));
            return Some(());
        };
        let is_permissive =
            header.class == class::DIRECTED && smp::SOURCE_LID.get(&packet.mad) == smp::PERMISSIVE_LID.into();
        let peer = Peer {
            lid: if is_permissive { smp::PERMISSIVE_LID } else { packet.source_lid },
            path_bits: if is_permissive { 0 } else { (packet.to.lid & ((1 << port.address.lmc) - 1)) as u8 },
            pkey_index: pkey_index as u16,
            ..packet.to
        };
        let envelope = Envelope { agent: client.number, peer, ..Envelope::default() };
        self.mailboxes.get_mut(&open_port)?.0.post(envelope, packet.mad).then_some(())
    }
}
