//! Takes each MAD to the agent that it is for: one of ours, or one that a program has registered.
//!
//! As in Linux, the upper half of a request's transaction ID names the agent that the response goes to. Between two
//! agents that deal in whole messages a message passes whole; RMPP runs when just one of them handles segments itself.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use proto::rmpp;
use sys::Segment;
use wire::mad::{GSI_QKEY, GSI_QPN, MAD_BYTES, MadHeader, MadStatus, class, method, smp};

use super::mailbox::Mailbox;
use super::pma::{self, Counters};
use super::sa::Administrator;
use super::topology::{End, Topology};
use super::{Envelope, MAX_MESSAGE, Peer, Registration, SM_LID, SubnetError};
use crate::FabricState;

const MAX_AWAITED: usize = 4096;
const MAX_TRANSFERS: usize = 1024;
const REASSEMBLY_TIME: Duration = Duration::from_secs(40);
/// How soon to try a full mailbox again.
const FLUSH_INTERVAL: Duration = Duration::from_millis(10);
const BY_SWITCH: Registration = Registration { class: 0, version: 0, oui: 0, methods: 0, whole_messages: true };

/// A process's number, and its own number for an open port.
pub(super) type PortId = (usize, u32);

struct MadAgent {
    port: PortId,
    number: u32,
    lid: u16,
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
    from: u16,
    to: Peer,
    /// A whole RMPP message, not a segment.
    is_whole: bool,
    mad: Vec<u8>,
}

impl Packet {
    fn reply(&self, from: u16, mad: Vec<u8>, is_whole: bool) -> Self {
        Self { from, to: Peer { lid: self.from, ..self.to }, is_whole, mad }
    }
}

/// The sender's and receiver's LIDs, the class and the transaction.
type Transfer = (u16, u16, u8, u64);

pub(super) struct MadRouter {
    pub topology: Topology,
    pub administrator: Administrator,
    pub fabric_state: Arc<Segment<FabricState>>,
    counters: Counters,
    mailboxes: HashMap<PortId, Mailbox>,
    /// By the upper half of their transaction IDs.
    agents: BTreeMap<u32, MadAgent>,
    last_agent: u32,
    sending: HashMap<Transfer, (rmpp::Sender, Peer)>,
    receiving: HashMap<Transfer, (rmpp::Receiver, Instant)>,
    in_flight: VecDeque<Packet>,
}

impl MadRouter {
    pub fn new(fabric_state: Arc<Segment<FabricState>>) -> Self {
        let (topology, administrator, counters, mailboxes, agents, sending, receiving, in_flight) = Default::default();
        Self {
            topology,
            administrator,
            fabric_state,
            counters,
            mailboxes,
            agents,
            last_agent: 0,
            sending,
            receiving,
            in_flight,
        }
    }

    pub fn open(&mut self, port: PortId, mailbox: Mailbox) {
        self.mailboxes.insert(port, mailbox);
    }

    pub fn close(&mut self, is_closed: impl Fn(PortId) -> bool) {
        self.mailboxes.retain(|&port, _| !is_closed(port));
        self.agents.retain(|_, client| !is_closed(client.port));
    }

    pub fn register(
        &mut self,
        port: PortId,
        number: u32,
        lid: u16,
        registration: Registration,
    ) -> Result<(), SubnetError> {
        let is_built_in = class::is_subnet_management(registration.class) || registration.class == class::PERFORMANCE;
        if !self.mailboxes.contains_key(&port) {
            return Err(SubnetError::NoPort);
        } else if registration.whole_messages && class::rmpp_headers(registration.class).is_none() {
            return Err(SubnetError::NoRmpp(registration.class));
        } else if is_built_in && registration.methods & (1 << method::GET | 1 << method::SET) != 0
            || self.agents.values().any(|other| other.lid == lid && other.registration.overlaps(&registration))
        {
            return Err(SubnetError::MethodsTaken(registration.class));
        }
        self.last_agent = self.last_agent.wrapping_add(1);
        self.agents.insert(self.last_agent, MadAgent { port, number, lid, registration, awaited: HashMap::new() });
        Ok(())
    }

    pub fn unregister(&mut self, port: PortId, number: u32) {
        self.agents.retain(|_, client| (client.port, client.number) != (port, number));
    }

    pub fn send(
        &mut self,
        now: Instant,
        port: PortId,
        envelope: Envelope,
        mut mad: Vec<u8>,
    ) -> Result<(), SubnetError> {
        let found = self.agents.iter_mut().find(|(_, client)| (client.port, client.number) == (port, envelope.agent));
        let (&id, client) = found.ok_or(SubnetError::NoAgent(envelope.agent))?;
        let is_whole = client.registration.whole_messages && rmpp::is_active(&mad);
        let mut header =
            MadHeader::of(&mad).filter(|_| is_whole || mad.len() <= MAD_BYTES).ok_or(SubnetError::Length(mad.len()))?;
        if !header.is_response() {
            header.transaction.set(u64::from(id) << 32 | header.transaction.get() & u64::from(u32::MAX));
            header.write(&mut mad);
        }
        if is_whole {
            rmpp::mark(&mut mad);
        } else {
            mad.resize(MAD_BYTES, 0);
        }
        let is_segment = !is_whole && rmpp::is_active(&mad);
        let packet = Packet { from: client.lid, to: envelope.peer, is_whole, mad };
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
        self.run(now);
        Ok(())
    }

    pub fn poll_timeout(&self, now: Instant) -> Option<Instant> {
        let awaited = self.agents.values().flat_map(|client| client.awaited.values()).map(|awaited| awaited.deadline);
        let flush = self.mailboxes.values().any(Mailbox::is_behind).then(|| now + FLUSH_INTERVAL);
        awaited.chain(self.sending.values().filter_map(|(sender, _)| sender.poll_timeout())).chain(flush).min()
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        self.mailboxes.values_mut().for_each(Mailbox::flush);
        self.sending.values_mut().for_each(|(sender, _)| sender.handle_timeout(now));
        self.receiving.retain(|_, (_, deadline)| now < *deadline);
        for client in self.agents.values_mut() {
            client.awaited.retain(|_, Awaited { packet, envelope, deadline }| {
                if now < *deadline {
                    return true;
                }
                if let Some(retries) = envelope.retries.checked_sub(1) {
                    (envelope.retries, *deadline) = (retries, now + Duration::from_millis(envelope.timeout.into()));
                    self.in_flight.push_back(packet.clone());
                    return true;
                }
                if let Some(mailbox) = self.mailboxes.get_mut(&client.port) {
                    mailbox.post(Envelope { timed_out: true, ..*envelope }, packet.mad[..MadHeader::BYTES].to_vec());
                }
                false
            });
        }
        self.run(now);
    }

    fn run(&mut self, now: Instant) {
        loop {
            for (&(from, ..), (sender, to)) in &mut self.sending {
                let segments = std::iter::from_fn(|| sender.poll_segment());
                self.in_flight.extend(segments.map(|mad| Packet { from, to: *to, is_whole: false, mad: mad.to_vec() }));
            }
            self.sending.retain(|_, (sender, _)| sender.poll_timeout().is_some());
            if self.in_flight.is_empty() {
                return;
            }
            while let Some(packet) = self.in_flight.pop_front() {
                let from = packet.from;
                if self.route(now, packet).is_none() {
                    self.counters.discard(from);
                }
            }
        }
    }

    /// `None` if the packet is dropped.
    fn route(&mut self, now: Instant, mut packet: Packet) -> Option<()> {
        let header = MadHeader::of(&packet.mad).filter(|header| header.base_version == MadHeader::BASE_VERSION)?;
        let is_addressed_well = match class::is_subnet_management(header.class) {
            true => packet.to.qpn == 0,
            false => (packet.to.qpn, packet.to.qkey) == (GSI_QPN.get(), GSI_QKEY),
        };
        is_addressed_well.then_some(())?;
        let at = match header.class {
            class::DIRECTED if !header.is_response() => {
                self.topology.follow(packet.from, packet.to.lid, &mut packet.mad)?
            }
            _ => self.topology.route(packet.from, packet.to.lid).last().filter(|end| end.lid == packet.to.lid)?,
        };
        let (transaction, is_segment) = (header.transaction.get(), !packet.is_whole && rmpp::is_active(&packet.mad));
        if is_segment
            && !rmpp::is_data(&packet.mad)
            && let Some((sender, _)) = self.sending.get_mut(&(at.lid, packet.from, header.class, transaction))
        {
            sender.handle_control(now, &packet.mad);
            return Some(());
        }

        let client = self.recipient(at.lid, &header, &packet.mad);
        let registration = client.map_or(BY_SWITCH, |id| self.agents[&id].registration);
        let transfer = (packet.from, at.lid, header.class, transaction);
        if packet.is_whole && !registration.whole_messages {
            (self.sending.len() < MAX_TRANSFERS).then_some(())?;
            self.sending.insert(transfer, (rmpp::Sender::new(now, packet.mad)?, packet.to));
            return Some(());
        } else if is_segment && registration.whole_messages {
            (self.receiving.len() < MAX_TRANSFERS && rmpp::is_data(&packet.mad)).then_some(())?;
            let (receiver, _) = self.receiving.entry(transfer).or_insert((Default::default(), now + REASSEMBLY_TIME));
            (receiver.bytes_held() + MAD_BYTES <= MAX_MESSAGE).then_some(())?;
            let ack = receiver.handle_segment(&packet.mad).ok()?;
            self.in_flight.push_back(packet.reply(at.lid, ack.to_vec(), false));
            let Some(message) = receiver.poll_message() else { return Some(()) };
            self.receiving.remove(&transfer);
            (packet.mad, packet.is_whole) = (message, true);
        }
        match client {
            Some(id) => self.deliver(id, &header, packet),
            None if header.is_response() => None,
            None => self.serve(now, at, header, packet),
        }
    }

    fn recipient(&self, lid: u16, header: &MadHeader, mad: &[u8]) -> Option<u32> {
        if header.is_response() {
            let id = (header.transaction.get() >> 32) as u32;
            return self.agents.get(&id).filter(|client| client.lid == lid).map(|_| id);
        }
        let (version, oui, methods) = (header.class_version, class::OUI.get(mad) as u32, 1 << header.method);
        let wanted = Registration { class: header.class, version, oui, methods, whole_messages: false };
        self.agents
            .iter()
            .find(|(_, client)| client.lid == lid && client.registration.overlaps(&wanted))
            .map(|(&id, _)| id)
    }

    fn deliver(&mut self, id: u32, header: &MadHeader, packet: Packet) -> Option<()> {
        let client = self.agents.get_mut(&id)?;
        let is_segment = !packet.is_whole && rmpp::is_active(&packet.mad);
        if header.is_response()
            && client.awaited.remove(&(header.class, header.transaction.get())).is_none()
            && !is_segment
        {
            return None;
        }
        let is_permissive =
            header.class == class::DIRECTED && smp::SOURCE_LID.get(&packet.mad) == smp::PERMISSIVE_LID.into();
        let peer = Peer { lid: if is_permissive { smp::PERMISSIVE_LID } else { packet.from }, ..packet.to };
        let envelope = Envelope { agent: client.number, peer, ..Envelope::default() };
        self.mailboxes.get_mut(&client.port)?.post(envelope, packet.mad).then_some(())
    }

    /// Answers a request that no program has claimed.
    fn serve(&mut self, now: Instant, at: End, header: MadHeader, packet: Packet) -> Option<()> {
        let (start, outcome) = match header.class {
            class::ADMINISTRATION if at.lid == SM_LID => {
                let answer = self.administrator.answer(now, &self.topology, packet.from, header, &packet.mad);
                let is_whole = rmpp::is_active(&answer);
                self.in_flight.push_back(packet.reply(at.lid, answer, is_whole));
                return Some(());
            }
            class::SUBNET | class::DIRECTED => {
                (smp::DATA, self.topology.manage(at, &header, self.administrator.activity))
            }
            class::PERFORMANCE => {
                let subnet = (&self.topology, &self.fabric_state.traffic);
                (pma::DATA, self.counters.answer(subnet, at.lid, &header, &packet.mad[pma::DATA..]))
            }
            _ if matches!(header.method, method::GET | method::SET) => (0, Err(MadStatus::BadAttribute)),
            _ => return None,
        };
        let mut answer = packet.mad.clone();
        answer.resize(MAD_BYTES, 0);
        header.answer(outcome.as_ref().err().map_or(0, |&status| status as u16)).write(&mut answer);
        if let Ok(attribute) = outcome {
            let end = if header.class == class::PERFORMANCE { MAD_BYTES } else { smp::INITIAL_PATH };
            answer[start..end].fill(0);
            answer[start..start + attribute.len()].copy_from_slice(&attribute);
        } else if rmpp::is_active(&answer) {
            wire::mad::attributes::rmpp::ACTIVE.set(&mut answer, false);
        }
        self.in_flight.push_back(packet.reply(at.lid, answer, false));
        Some(())
    }
}
