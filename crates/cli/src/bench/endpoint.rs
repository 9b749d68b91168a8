//! One end of a reliable connection, with a buffer to send from and one to receive into.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use engine::{
    Access, AddressAttributes, Capacity, CompletionQueue, Context, CqOptions, Destination, Mask, Memory, Modification,
    Operation, Payload, Port, QpOptions, QpState, QueuePair, Queues, Region, Remote, SendFlags, SendRequest, Settings,
    Sge, Transport,
};
use serde::{Deserialize, Serialize};
use wire::{Gid, Mtu, Qpn, Rkey, WcStatus};

use super::Error;
use super::workload::LARGE;

/// Of the receive queue, and of the send queue less one slot for a probe.
pub const DEPTH: u64 = 512;
const WORDS: usize = LARGE as usize / 8;
const SPINS_BEFORE_YIELDING: u32 = 2000;
const PROBE_INTERVAL: Duration = Duration::from_millis(200);

/// What the other end needs to know of this one.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Card {
    gid: Gid,
    qpn: Qpn,
    mtu: Mtu,
    rkey: Rkey,
    source: u64,
    sink: u64,
}

pub struct Endpoint {
    pub source: &'static [AtomicU64],
    pub sink: &'static [AtomicU64],
    /// Requests that have been posted, and those of them that are known to have ended.
    pub posted: u64,
    pub ended: u64,
    /// Messages that have arrived.
    pub received: u64,
    peer: Card,
    qp: Arc<QueuePair>,
    cq: Arc<CompletionQueue>,
    region: Region,
    spins: u32,
    _context: Arc<Context>,
}

impl Endpoint {
    /// `exchange` trades this end's card for the other's. `own` is the address by which the other reaches this host.
    pub fn connect(
        settings: &Settings,
        own: Option<IpAddr>,
        exchange: impl FnOnce(&Card) -> Result<Card, Error>,
    ) -> Result<Self, Error> {
        let context = Context::open(settings)?;
        let domain = context.alloc_domain()?;
        let words: &[AtomicU64] = Vec::from_iter((0..2 * WORDS).map(|_| AtomicU64::new(0))).leak();
        let (source, sink) = words.split_at(WORDS);
        // SAFETY: the words are never freed, and are atomic, so they may change at any time.
        let memory = unsafe { Memory::new(address(words), size_of_val(words) as u64) };
        let remote_access = Access::REMOTE_WRITE | Access::REMOTE_READ | Access::REMOTE_ATOMIC;
        let region = Region::new(&domain, memory, address(words), remote_access | Access::LOCAL_WRITE)?;

        let depth = DEPTH as u32;
        let cq = context.create_cq(2 * depth + 1, CqOptions::default())?;
        let queues = Queues {
            domain: Some(domain),
            send_cq: Some(cq.clone()),
            receive_cq: Some(cq.clone()),
            ..Queues::default()
        };
        let capacity = Capacity { send_wr: depth + 1, receive_wr: depth, send_sge: 1, receive_sge: 1, inline: 0 };
        let qp = context.create_qp(Transport::Rc, queues, capacity, QpOptions::default())?;

        let port = context.port(Port::FIRST.into())?;
        let source_index =
            own.and_then(|ip| port.index_of(ip.into())).map_or(port.primary_index(), |index| index as u8);
        let (gid, rkey) = (port.gid(source_index.into())?.gid, region.rkey());
        let peer =
            exchange(&Card { gid, qpn: qp.qpn, mtu: port.mtu(), rkey, source: address(source), sink: address(sink) })?;
        bring_up(&qp, port, source_index, &peer, remote_access)?;
        // With one CPU, the other side cannot answer while this one spins.
        let has_company = std::thread::available_parallelism().is_ok_and(|cpus| cpus.get() > 1);
        let spins = if has_company { SPINS_BEFORE_YIELDING } else { 0 };
        Ok(Self { source, sink, posted: 0, ended: 0, received: 0, peer, qp, cq, region, spins, _context: context })
    }

    pub fn peer_source(&self) -> Remote {
        Remote { address: self.peer.source, rkey: self.peer.rkey }
    }

    pub fn peer_sink(&self) -> Remote {
        Remote { address: self.peer.sink, rkey: self.peer.rkey }
    }

    fn entry(&self, words: &[AtomicU64], length: u32) -> [Sge; 1] {
        [Sge { address: address(words), length, lkey: self.region.lkey() }]
    }

    /// Posts `count` requests, of which the last is signalled if `signal`.
    #[inline]
    pub fn post(
        &mut self,
        count: u64,
        length: u32,
        signal: bool,
        operation: impl Fn(u64) -> Operation,
    ) -> Result<(), Error> {
        let mut poster = self.qp.poster();
        for index in 0..count {
            self.posted += 1;
            let operation = operation(index);
            let list = self.entry(if operation.fills_local_memory() { self.sink } else { self.source }, length);
            let flags = if signal && index + 1 == count { SendFlags::SIGNALED } else { SendFlags::empty() };
            let request = SendRequest { id: self.posted, flags, operation, destination: Destination::Connected };
            poster.post(&request, Payload::Gather(&list))?;
        }
        Ok(())
    }

    #[inline]
    pub fn post_receives(&self, count: u64, length: u32) -> Result<(), Error> {
        let (mut poster, list) = (self.qp.receive_poster()?, self.entry(self.sink, length));
        Ok((0..count).try_for_each(|_| poster.post(0, &list))?)
    }

    #[inline]
    fn poll(&mut self) -> Result<(), Error> {
        let mut failure = None;
        self.cq.poll(64, |_, completion| match completion.status {
            WcStatus::Success if completion.is_receive() => self.received += 1,
            WcStatus::Success => self.ended = completion.id,
            WcStatus::RetryExceeded => _ = failure.get_or_insert(Error::PeerGone),
            status => _ = failure.get_or_insert(Error::Failed(status)),
        })?;
        failure.map_or(Ok(()), Err)
    }

    /// Polls until `done`. NoResponse does not show whether the other side lives, so an empty write asks now and then.
    #[inline]
    pub fn wait(&mut self, done: impl Fn(&Self) -> bool) -> Result<(), Error> {
        let (mut spins, mut probed_at, mut probe) = (0, None, 0);
        while !done(self) {
            self.poll()?;
            if spins < self.spins || done(self) {
                spins += 1;
                continue;
            }
            std::thread::yield_now();
            if probed_at.get_or_insert_with(Instant::now).elapsed() > PROBE_INTERVAL
                && self.ended >= probe
                && self.posted - self.ended <= DEPTH
            {
                let sink = self.peer_sink();
                self.post(1, 0, true, |_| Operation::Write(sink, None))?;
                (probed_at, probe) = (None, self.posted);
            }
        }
        Ok(())
    }
}

fn address(words: &[AtomicU64]) -> u64 {
    words.as_ptr() as u64
}

fn bring_up(qp: &Arc<QueuePair>, port: &Port, source_index: u8, peer: &Card, access: Access) -> engine::Result<()> {
    let route = AddressAttributes { is_global: true, port: Port::FIRST, hop_limit: 64, ..Default::default() };
    let attributes = Modification {
        access: access.bits(),
        port: Port::FIRST,
        address: AddressAttributes { destination: peer.gid, source_index, ..route },
        mtu: peer.mtu.min(port.mtu()).code(),
        peer: peer.qpn.get(),
        timeout: 14,
        retry_count: 7,
        rnr_retry: 7,
        min_rnr_timer: 1,
        initiator_depth: 16,
        responder_resources: 16,
        ..Modification::default()
    };
    let path = Mask::AV | Mask::PATH_MTU | Mask::DEST_QPN;
    let steps = [
        (QpState::Init, Mask::PKEY_INDEX | Mask::PORT | Mask::ACCESS_FLAGS),
        (QpState::Rtr, path | Mask::RQ_PSN | Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER),
        (QpState::Rts, Mask::SQ_PSN | Mask::TIMEOUT | Mask::RETRY_CNT | Mask::RNR_RETRY | Mask::MAX_QP_RD_ATOMIC),
    ];
    steps.into_iter().try_for_each(|(state, mask)| {
        qp.modify(&Modification { mask: mask | Mask::STATE, state: state as u32, ..attributes }).map(drop)
    })
}
