//! The engine's half: makes each call, then waits until it has come to where the model is.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use softfabric_engine::{
    self as engine, Access, AddressAttributes, Binding, Capacity, Completion, CompletionFlags, CompletionQueue,
    Context, CqOptions, Destination, Domain, LinkKind, Mask, Memory, Modification, Operation, Payload, Port, QpOptions,
    QpState, QueuePair, Queues, Region, Remote, SendFlags, SendRequest, Settings, Sge, SharedReceiveQueue, Transport,
    Window, WindowType,
};
use wire::{Lkey, Rkey, WcStatus};

use crate::calls::*;
use crate::connector::Connector;
use crate::reference::Model;
use crate::{Link, hosts};

const TIMEOUT: Duration = Duration::from_secs(10);

#[repr(align(8))]
struct Bytes([AtomicU8; MEMORY]);

struct Side {
    context: Arc<Context>,
    domains: [Arc<Domain>; 2],
    cq: Arc<CompletionQueue>,
    srq: Arc<SharedReceiveQueue>,
    regions: Vec<Region>,
    windows: [Window; WINDOWS],
    memory: Box<Bytes>,
}

pub struct Subject {
    sides: [Side; 2],
    connector: Option<Connector>,
    /// Those of the model, and then a reliable pair for [`Self::drain_link`].
    qps: Vec<(Arc<QueuePair>, QpConfig)>,
    completions: Vec<Completions>,
    routes: [AddressAttributes; 2],
    hosts: &'static [std::fs::File],
    ack_timeout: u8,
    /// Differs for each connection, so that no packet of an earlier one is taken for its own.
    psn: u32,
}

impl Side {
    fn open(settings: &Settings, seed: u64) -> Self {
        let context = Context::open(settings).unwrap();
        let domains = [(); 2].map(|()| context.alloc_domain().unwrap());
        let mut random = fastrand::Rng::with_seed(seed);
        Self {
            cq: context.create_cq(64, CqOptions::default()).unwrap(),
            srq: context.create_srq(&domains[0], DEPTH as u32, MAX_SGE as u32, None).unwrap(),
            regions: Vec::new(),
            windows: std::array::from_fn(|_| Window::new(&domains[0], WindowType::Two).unwrap()),
            memory: Box::new(Bytes(std::array::from_fn(|_| AtomicU8::new(random.u8(..))))),
            domains,
            context,
        }
    }

    fn create_qp(&self, config: QpConfig) -> Arc<QueuePair> {
        let queues = Queues {
            domain: Some(self.domains[0].clone()),
            send_cq: Some(self.cq.clone()),
            receive_cq: Some(self.cq.clone()),
            srq: config.uses_srq.then(|| self.srq.clone()),
            xrc_domain: None,
        };
        let [depth, entries, inline] = [DEPTH, MAX_SGE, MAX_INLINE].map(|limit| limit as u32);
        let capacity = Capacity { send_wr: depth, receive_wr: depth, send_sge: entries, receive_sge: entries, inline };
        self.context.create_qp(config.transport, queues, capacity, QpOptions::default()).unwrap()
    }

    fn bytes(&self) -> impl Iterator<Item = u8> {
        self.memory.0.iter().map(|byte| byte.load(Relaxed))
    }

    fn address(&self, offset: usize) -> u64 {
        self.memory.0.as_ptr() as u64 + offset as u64
    }

    fn rkey(&self, key: Key) -> Rkey {
        match key {
            Key::Region(index) => self.regions[index].rkey(),
            Key::Mistagged(index) => Rkey(self.regions[index].rkey().0 ^ 1),
            Key::Window(index, tag) => Rkey(self.windows[index].rkey().0 & !0xff | u32::from(tag)),
        }
    }

    fn lkey(&self, key: Key) -> Lkey {
        match key {
            Key::Region(index) => self.regions[index].lkey(),
            Key::Mistagged(_) | Key::Window(..) => Lkey(self.rkey(key).0),
        }
    }

    fn entries(&self, list: &[Range]) -> Vec<Sge> {
        let entry =
            |it: &Range| Sge { address: self.address(it.start), length: it.length as u32, lkey: self.lkey(it.key) };
        list.iter().map(entry).collect()
    }

    fn register(&mut self, region: Registration) -> softfabric_engine::Result<()> {
        let (domain, start) = (&self.domains[usize::from(region.in_other_domain)], self.address(region.start));
        // SAFETY: the bytes are atomic, and `Subject::close` ends every region before they are freed.
        let memory = unsafe { Memory::new(start, region.length as u64) };
        Region::new(domain, memory, start, region.access).map(|region| self.regions.push(region))
    }

    fn outcome(&self, completion: &Completion) -> Outcome {
        let Completion { status, opcode, flags, length, extra, .. } = *completion;
        if status != WcStatus::Success {
            return Outcome::Failed(status);
        } else if !completion.is_receive() {
            return Outcome::Sent(opcode);
        }
        let extra = if flags.contains(CompletionFlags::WITH_INV) {
            let mut keys = (0..WINDOWS).map(|window| Key::Window(window, extra as u8));
            keys.find(|&key| self.rkey(key) == Rkey(extra)).map(ImmOrInvalidate::Invalidated)
        } else {
            flags.contains(CompletionFlags::WITH_IMM).then_some(ImmOrInvalidate::Immediate(extra))
        };
        Outcome::Received { opcode, length: length as usize, flags, extra }
    }
}

fn answer(result: softfabric_engine::Result<()>) -> Answer {
    result.map_err(|error| match Errno::from_raw_os_error(error.errno()) {
        Errno::INVAL => Refused::Invalid,
        Errno::NOMEM => Refused::Full,
        Errno::BUSY => Refused::Busy,
        _ => panic!("an unexpected refusal: {error}"),
    })
}

impl Subject {
    pub fn open(link: &Link, configs: &[QpConfig]) -> (Self, Model) {
        let sides = [0, 1].map(|side| {
            link.hosts.get(side).into_iter().for_each(hosts::enter);
            Side::open(&link.settings[side], side as u64)
        });
        let port = Port::discover();
        let connector = (link.settings[0].link == LinkKind::Iwarp).then(|| Connector::new(link));
        let configs: Vec<_> = configs
            .iter()
            .map(|&config| if connector.is_some() { Connector::config(config) } else { config })
            .collect();
        let memories = sides.each_ref().map(|side| side.bytes().collect());
        let model = Model::new(&configs, memories, port.mtu().bytes() as usize, connector.is_some());
        let drain = QpConfig {
            transport: Transport::Rc,
            uses_srq: false,
            waits_for_receives: true,
            access: Access::REMOTE_WRITE,
        };
        let all = configs.iter().chain([&drain; 2]).enumerate();
        let qps: Vec<_> = all.map(|(qp, &config)| (sides[qp % 2].create_qp(config), config)).collect();
        let routes = [0, 1].map(|side| AddressAttributes {
            destination: sides[side ^ 1].context.port(1).unwrap().gid(link.gid_indexes[side ^ 1].into()).unwrap().gid,
            source_index: link.gid_indexes[side],
            is_global: true,
            port: Port::FIRST,
            hop_limit: 1,
            ..Default::default()
        });
        let completions = vec![Completions::default(); qps.len()];
        let mut subject = Self {
            sides,
            connector,
            qps,
            completions,
            routes,
            hosts: link.hosts,
            ack_timeout: link.ack_timeout,
            psn: 0xff_fff0,
        };
        subject.connect(configs.len());
        (subject, model)
    }

    pub fn close(self) {
        self.qps.iter().for_each(|(qp, _)| qp.destroy().unwrap());
        for side in &self.sides {
            side.context.close();
            side.domains.iter().for_each(|domain| domain.destroy().unwrap());
        }
    }

    /// Passes the attributes that the specification requires of the way up, and none otherwise.
    fn modify(&self, qp: usize, to: QpState) -> softfabric_engine::Result<()> {
        self.hosts.get(qp % 2).into_iter().for_each(hosts::enter);
        let (pair, config) = &self.qps[qp];
        let path = Mask::AV | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN;
        let retries = Mask::TIMEOUT | Mask::RETRY_CNT | Mask::RNR_RETRY;
        let required = match (pair.query().state, to, config.transport) {
            (_, QpState::Init, Transport::Ud) => Mask::PKEY_INDEX | Mask::PORT | Mask::QKEY,
            (_, QpState::Init, _) => Mask::PKEY_INDEX | Mask::PORT | Mask::ACCESS_FLAGS,
            (_, QpState::Rtr, Transport::Rc) => path | Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER,
            (_, QpState::Rtr, Transport::Uc) => path,
            (QpState::Rtr, QpState::Rts, Transport::Rc) => Mask::SQ_PSN | retries | Mask::MAX_QP_RD_ATOMIC,
            (QpState::Rtr, QpState::Rts, _) => Mask::SQ_PSN,
            _ => Mask::empty(),
        };
        let change = Modification {
            mask: required | Mask::STATE,
            state: to as u32,
            access: config.access.bits(),
            port: Port::FIRST,
            qkey: QKEY,
            address: self.routes[qp % 2],
            mtu: wire::Mtu::Bytes256.code(),
            peer: self.qps[qp ^ 1].0.qpn.get(),
            receive_psn: self.psn,
            send_psn: self.psn,
            timeout: self.ack_timeout,
            retry_count: 1,
            rnr_retry: if config.waits_for_receives { 7 } else { 0 },
            min_rnr_timer: 1,
            initiator_depth: DEPTH as u8,
            responder_resources: DEPTH as u8,
            ..Modification::default()
        };
        pair.modify(&change).map(drop)
    }

    fn connect(&mut self, qp: usize) {
        if self.connector.is_some() {
            [qp | 1, qp & !1].into_iter().for_each(|end| self.modify(end, QpState::Reset).unwrap());
        }
        if let Some(connector) = &mut self.connector {
            return connector.connect(&self.qps[qp & !1].0, &self.qps[qp | 1].0);
        }
        self.psn = (self.psn + 0x10_0000) & 0xff_ffff;
        for state in [QpState::Reset, QpState::Init, QpState::Rtr, QpState::Rts] {
            [qp, qp ^ 1].into_iter().for_each(|end| self.modify(end, state).unwrap());
        }
    }

    fn request(&self, qp: usize, request: &Request) -> SendRequest {
        let (own, other) = (&self.sides[qp % 2], &self.sides[(qp ^ 1) % 2]);
        let remote = |key, start| Remote { address: other.address(start), rkey: other.rkey(key) };
        let operation = match request.action {
            Action::Send { immediate } => {
                Operation::Send(immediate.map_or(engine::ImmOrInvalidate::None, engine::ImmOrInvalidate::Immediate))
            }
            Action::SendAndInvalidate(key) => Operation::Send(engine::ImmOrInvalidate::Invalidate(other.rkey(key))),
            Action::Write { key, start, immediate } => Operation::Write(remote(key, start), immediate),
            Action::Read { key, start } => Operation::Read(remote(key, start)),
            Action::Atomic { key, start, atomic } => Operation::Atomic(remote(key, start), atomic),
            Action::Invalidate(key) => Operation::Invalidate(own.rkey(key)),
            Action::Bind { window, tag, to, access } => Operation::Bind(Binding {
                rkey: own.rkey(Key::Window(window, tag)),
                region: Some(own.lkey(to.key)),
                address: own.address(to.start),
                length: to.length as u64,
                access,
            }),
        };
        let destination = match &self.qps[qp ^ 1] {
            (peer, QpConfig { transport: Transport::Ud, .. }) => Destination::Datagram {
                address: self.sides[qp % 2].context.port(1).and_then(|port| port.address(self.routes[qp % 2])).unwrap(),
                qpn: peer.qpn,
                qkey: request.qkey,
            },
            _ => Destination::Connected,
        };
        // Without the fence, a request may overtake the read or atomic before it.
        let flags = if request.is_signalled { SendFlags::FENCE | SendFlags::SIGNALED } else { SendFlags::FENCE };
        SendRequest { id: request.id, flags, operation, destination }
    }

    fn post(&self, qp: usize, chain: &[Request]) -> Vec<Answer> {
        self.hosts.get(qp % 2).into_iter().for_each(hosts::enter);
        let mut poster = self.qps[qp].0.poster();
        let post = |request: &Request| match &request.data {
            Data::List(list) => {
                poster.post(&self.request(qp, request), Payload::Gather(&self.sides[qp % 2].entries(list)))
            }
            Data::Inline(bytes) => poster.post(&self.request(qp, request), Payload::Inline(bytes)),
        };
        chain.iter().map(post).map(answer).collect()
    }

    fn apply(&mut self, call: &Call) -> Vec<Answer> {
        vec![answer(match *call {
            Call::Post { qp, ref chain } => return self.post(qp, chain),
            Call::PostReceive { qp, ref receive } => {
                let ((pair, config), side) = (&self.qps[qp], &self.sides[qp % 2]);
                let poster = if config.uses_srq { Ok(side.srq.poster()) } else { pair.receive_poster() };
                poster.and_then(|mut poster| poster.post(receive.id, &side.entries(&receive.list)))
            }
            Call::Modify { qp, to } => self.modify(qp, to),
            Call::Connect { qp } => {
                self.connect(qp);
                Ok(())
            }
            Call::Register { side, region } => self.sides[side].register(region),
            Call::Deregister { side, region } => self.sides[side].regions[region].destroy(),
        })]
    }

    /// Polls until `difference` finds none.
    fn wait(&mut self, difference: impl Fn(&Self) -> Option<String>) -> Result<(), String> {
        let deadline = Instant::now() + TIMEOUT;
        loop {
            for (index, side) in self.sides.iter().enumerate() {
                let take = |_, completion: &Completion| {
                    let is_its = |qp: &usize| self.qps[*qp].0.qpn == completion.qpn;
                    let its = &mut self.completions[(index..self.qps.len()).step_by(2).find(is_its).unwrap()];
                    let queue = if completion.is_receive() { &mut its.receives } else { &mut its.sends };
                    queue.push((completion.id, side.outcome(completion)));
                };
                side.cq.poll(usize::MAX, take).map_err(|error| error.to_string())?;
            }
            match difference(self) {
                None => return Ok(()),
                Some(difference) if Instant::now() > deadline => return Err(difference),
                Some(_) => std::thread::yield_now(),
            }
        }
    }

    /// An unreliable message completes before it arrives or is dropped. A reliable one after it shows that it has.
    fn drain_link(&mut self, from_side: usize) -> Result<(), String> {
        let (qp, action) =
            (self.qps.len() - 2 + from_side, Action::Write { key: Key::Region(0), start: 0, immediate: None });
        self.post(qp, &[Request { id: 0, action, data: Data::Inline(Vec::new()), is_signalled: true, qkey: QKEY }]);
        let done = [(0, Outcome::Sent(softfabric_engine::Opcode::Write))];
        self.wait(|subject| (subject.completions[qp].sends != done).then(|| "the link does not drain".into()))
    }

    /// On iWARP a write completes before it lands. A read on its connection shows that it has.
    fn drain_connection(&mut self, qp: usize) -> Result<(), String> {
        let (before, action) = (self.completions[qp].sends.len(), Action::Read { key: Key::Region(0), start: 0 });
        self.post(qp, &[Request { id: 0, action, data: Data::List(Vec::new()), is_signalled: true, qkey: QKEY }]);
        let done = [(0, Outcome::Sent(softfabric_engine::Opcode::Read))];
        self.wait(|subject| {
            (subject.completions[qp].sends[before..] != done).then(|| "the connection does not drain".into())
        })?;
        self.completions[qp].sends.pop();
        Ok(())
    }

    fn queue_difference(&self, model: &Model) -> Option<String> {
        model.qps.iter().zip(&self.qps).zip(&self.completions).enumerate().find_map(
            |(qp, ((its, (pair, config)), found))| {
                let (found, expected) = ((found, pair.query().state), (&its.completions, its.state));
                (found != expected)
                    .then(|| format!("queue pair {qp}, {config:?}\n     has {found:?}\nexpected {expected:?}"))
            },
        )
    }

    fn memory_difference(&self, model: &Model) -> Option<String> {
        self.sides.iter().zip(&model.sides).enumerate().find_map(|(index, (side, its))| {
            let address = side.bytes().zip(&its.memory).position(|(found, &expected)| found != expected)?;
            Some(format!("side {index} differs at byte {address}"))
        })
    }

    /// Makes the call on both, and notes in `seen` what kinds of thing came of it.
    pub fn compare(&mut self, call: &Call, model: &mut Model, seen: &mut BTreeSet<String>) -> Result<(), String> {
        let (found, expected) = (self.apply(call), model.apply(call));
        if found != expected {
            return Err(format!("it returned {found:?}, not {expected:?}"));
        }
        self.wait(|subject| subject.queue_difference(model))?;
        if let Call::Post { qp, .. } | Call::Modify { qp, .. } = *call
            && self.qps[qp].1.transport != Transport::Rc
        {
            self.drain_link(qp % 2)?;
            self.wait(|subject| subject.queue_difference(model))?;
        }
        if let Call::Post { qp, .. } = *call
            && model.is_iwarp
            && model.qps[qp].state == QpState::Rts
        {
            self.drain_connection(qp)?;
            self.wait(|subject| subject.queue_difference(model))?;
        }
        for (side, its) in self.sides.iter().zip(&mut model.sides) {
            its.unspecified.drain(..).for_each(|address| its.memory[address] = side.memory.0[address].load(Relaxed));
        }
        self.memory_difference(model).map_or(Ok(()), Err)?;

        self.completions.fill(Completions::default());
        seen.extend(found.iter().filter_map(|answer| Some(format!("{:?}", answer.err()?))));
        for Completions { sends, receives } in model.qps.iter_mut().map(|qp| std::mem::take(&mut qp.completions)) {
            for (_, outcome) in sends.into_iter().chain(receives) {
                match outcome {
                    Outcome::Failed(status) => _ = seen.insert(format!("{status:?}")),
                    Outcome::Sent(opcode) => _ = seen.insert(format!("{opcode:?}")),
                    Outcome::Received { opcode, flags, .. } => {
                        seen.extend(flags.iter_names().map(|(name, _)| name.into()).chain([format!("{opcode:?}")]));
                    }
                }
            }
        }
        Ok(())
    }
}
