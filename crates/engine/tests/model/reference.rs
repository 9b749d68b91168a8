//! The reference: verbs on plain vectors, one request at a time, with no code of the engine's.

use std::collections::VecDeque;

use softfabric_engine::{Access, Atomic, CompletionFlags, Opcode, QpState, Transport};
use wire::WcStatus;

use crate::calls::*;

const GRH: usize = 40;

#[derive(Clone, Copy)]
pub struct Binding {
    pub tag: u8,
    pub to: Range,
    access: Access,
    qp: usize,
}

#[derive(Clone, Default)]
pub struct Side {
    pub memory: Vec<u8>,
    /// Bytes that the last call may have left in any state.
    pub unspecified: Vec<usize>,
    pub regions: Vec<Option<Registration>>,
    pub windows: [Option<Binding>; WINDOWS],
    shared_receives: VecDeque<Receive>,
}

#[derive(Clone)]
pub struct Qp {
    pub config: QpConfig,
    pub state: QpState,
    pub sends: VecDeque<Request>,
    receives: VecDeque<Receive>,
    /// Since they were last taken.
    pub completions: Completions,
}

#[derive(Clone)]
pub struct Model {
    pub sides: [Side; 2],
    pub qps: Vec<Qp>,
    pub mtu: usize,
    pub is_iwarp: bool,
}

/// Why a request has no effect at its responder.
enum NoEffect {
    NoResponse,
    NoReceive,
    Nak(WcStatus),
}

impl Side {
    fn region_allows(&self, range: Range, needs: Access) -> bool {
        let Key::Region(index) = range.key else { return false };
        self.regions[index].is_some_and(|region| {
            !region.in_other_domain && region.access.contains(needs) && lies_in(range, region.start, region.length)
        })
    }

    fn list_allows(&self, list: &[Range], needs: Access) -> bool {
        list.iter().all(|&range| range.length == 0 || self.region_allows(range, needs))
    }

    /// The window that this key names, if that queue pair bound it.
    fn window(&self, key: Key, qp: usize) -> Option<(usize, Binding)> {
        let Key::Window(index, tag) = key else { return None };
        self.windows[index].filter(|binding| binding.tag == tag && binding.qp == qp).map(|binding| (index, binding))
    }

    fn allows_peer(&self, range: Range, needs: Access, qp: usize) -> bool {
        let window = self.window(range.key, qp).map(|(_, binding)| binding);
        range.length == 0
            || self.region_allows(range, needs)
            || window.is_some_and(|it| it.access.contains(needs) && lies_in(range, it.to.start, it.to.length))
    }

    fn load(&self, list: &[Range]) -> Vec<u8> {
        let used = list.iter().filter(|range| range.length != 0);
        used.map(|range| &self.memory[range.start..][..range.length]).collect::<Vec<_>>().concat()
    }

    fn store(&mut self, list: &[Range], mut skip: usize, mut bytes: &[u8]) {
        for range in list {
            let skipped = skip.min(range.length);
            let (part, rest) = bytes.split_at(bytes.len().min(range.length - skipped));
            if !part.is_empty() {
                self.memory[range.start + skipped..][..part.len()].copy_from_slice(part);
            }
            (skip, bytes) = (skip - skipped, rest);
        }
    }
}

fn lies_in(range: Range, start: usize, length: usize) -> bool {
    range.start >= start && range.start + range.length <= start + length
}

impl Model {
    pub fn new(configs: &[QpConfig], memories: [Vec<u8>; 2], mtu: usize, is_iwarp: bool) -> Self {
        let qp = |&config| {
            let (sends, receives, completions) = Default::default();
            Qp { config, state: QpState::Reset, sends, receives, completions }
        };
        Self {
            sides: memories.map(|memory| Side { memory, ..Side::default() }),
            qps: configs.iter().map(qp).collect(),
            mtu,
            is_iwarp,
        }
    }

    /// One answer for each request of a chain, and one for any other call.
    pub fn apply(&mut self, call: &Call) -> Vec<Answer> {
        let answers = match *call {
            Call::Post { qp, ref chain } => {
                let answers = self.admit(qp, chain);
                let taken = chain.iter().zip(&answers).filter(|(_, answer)| answer.is_ok());
                self.qps[qp].sends.extend(taken.map(|(request, _)| request.clone()));
                answers
            }
            Call::PostReceive { qp, ref receive } => vec![self.post_receive(qp, receive)],
            Call::Modify { qp, to } => vec![self.modify(qp, to)],
            Call::Connect { qp } => {
                for end in [qp, qp ^ 1] {
                    self.reset(end);
                    self.qps[end].state = QpState::Rts;
                }
                vec![Ok(())]
            }
            Call::Register { side, region } => vec![self.register(side, region)],
            Call::Deregister { side, region } => vec![self.deregister(side, region)],
        };
        while (0..self.qps.len()).any(|qp| self.step(qp)) {}
        answers
    }

    /// Nobody polls during a chain, so each request that is taken keeps its slot.
    pub fn admit(&self, qp: usize, chain: &[Request]) -> Vec<Answer> {
        let qp = &self.qps[qp];
        let mut used = qp.sends.len();
        let answer = |request: &Request| {
            let is_offered = match request.action {
                Action::Send { immediate } => !(self.is_iwarp && immediate.is_some()),
                Action::Read { .. } if self.is_iwarp => matches!(&request.data, Data::List(list) if list.len() <= 1),
                Action::Read { .. } | Action::Atomic { .. } => qp.config.transport == Transport::Rc,
                _ => qp.config.transport != Transport::Ud,
            };
            let fits = match &request.data {
                Data::List(list) => list.len() <= MAX_SGE,
                Data::Inline(bytes) => bytes.len() <= MAX_INLINE,
            };
            if !is_offered || !fits || matches!(qp.state, QpState::Reset | QpState::Init | QpState::Rtr) {
                return Err(Refused::Invalid);
            }
            used += 1;
            if used > DEPTH { Err(Refused::Full) } else { Ok(()) }
        };
        chain.iter().map(answer).collect()
    }

    pub fn receives_of(&self, qp: usize) -> usize {
        if self.qps[qp].config.uses_srq {
            self.sides[qp % 2].shared_receives.len()
        } else {
            self.qps[qp].receives.len()
        }
    }

    fn receive_queue(&mut self, qp: usize) -> &mut VecDeque<Receive> {
        if self.qps[qp].config.uses_srq { &mut self.sides[qp % 2].shared_receives } else { &mut self.qps[qp].receives }
    }

    fn post_receive(&mut self, qp: usize, receive: &Receive) -> Answer {
        if receive.list.len() > MAX_SGE || (self.qps[qp].state == QpState::Reset && !self.qps[qp].config.uses_srq) {
            return Err(Refused::Invalid);
        }
        if self.receives_of(qp) == DEPTH {
            return Err(Refused::Full);
        }
        self.receive_queue(qp).push_back(receive.clone());
        Ok(())
    }

    fn modify(&mut self, qp: usize, to: QpState) -> Answer {
        use QpState::*;
        match (self.qps[qp].state, to) {
            (_, Reset) => self.reset(qp),
            (Reset, Err) => return Result::Err(Refused::Invalid),
            (_, Err) | (Reset | Init, Init) | (Rts | Sqd | Sqe, Rts) | (Rts | Sqd, Sqd) => self.qps[qp].state = to,
            _ => return Result::Err(Refused::Invalid),
        }
        Ok(())
    }

    fn reset(&mut self, qp: usize) {
        let qp = &mut self.qps[qp];
        qp.state = QpState::Reset;
        qp.sends.clear();
        qp.receives.clear();
    }

    fn register(&mut self, side: usize, region: Registration) -> Answer {
        let is_changed_by_peers = region.access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
        if is_changed_by_peers && !region.access.contains(Access::LOCAL_WRITE) {
            return Err(Refused::Invalid);
        }
        self.sides[side].regions.push(Some(region));
        Ok(())
    }

    fn deregister(&mut self, side: usize, region: usize) -> Answer {
        let side = &mut self.sides[side];
        if side.windows.iter().flatten().any(|binding| binding.to.key == Key::Region(region)) {
            return Err(Refused::Busy);
        }
        side.regions[region] = None;
        Ok(())
    }

    /// Ends one request of this queue pair, if any can end.
    fn step(&mut self, qp: usize) -> bool {
        // On iWARP neither end outlives their connection.
        if self.is_iwarp && self.qps[qp].state == QpState::Rts && self.qps[qp ^ 1].state != QpState::Rts {
            self.qps[qp].state = QpState::Err;
        }
        let this = &mut self.qps[qp];
        if this.state == QpState::Err
            && let Some(receive) = this.receives.pop_front()
        {
            this.completions.receives.push((receive.id, Outcome::Failed(WcStatus::Flushed)));
            return true;
        }
        let Some(request) = this.sends.front().cloned() else { return false };
        let outcome = match this.state {
            QpState::Sqd => None,
            QpState::Rts => self.execute(qp, &request),
            _ => Some(Outcome::Failed(WcStatus::Flushed)),
        };
        let (Some(outcome), this) = (outcome, &mut self.qps[qp]) else { return false };
        let has_failed = matches!(outcome, Outcome::Failed(_));
        if has_failed && this.state == QpState::Rts {
            this.state = if this.config.transport == Transport::Rc { QpState::Err } else { QpState::Sqe };
        }
        if has_failed || request.is_signalled {
            this.completions.sends.push((request.id, outcome));
        }
        this.sends.pop_front();
        true
    }

    /// `None` while the request waits.
    fn execute(&mut self, qp: usize, request: &Request) -> Option<Outcome> {
        let (config, side) = (self.qps[qp].config, &mut self.sides[qp % 2]);
        let (opcode, needs) = match request.action {
            Action::Send { .. } | Action::SendAndInvalidate(_) => (Opcode::Send, Access::empty()),
            Action::Write { .. } => (Opcode::Write, Access::empty()),
            Action::Read { .. } if self.is_iwarp => (Opcode::Read, Access::LOCAL_WRITE | Access::REMOTE_WRITE),
            Action::Read { .. } => (Opcode::Read, Access::LOCAL_WRITE),
            Action::Atomic { atomic: Atomic::FetchAdd(_), .. } => (Opcode::FetchAdd, Access::LOCAL_WRITE),
            Action::Atomic { .. } => (Opcode::CompareSwap, Access::LOCAL_WRITE),
            Action::Bind { window, tag, to, access } => {
                let writes = access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
                let needs = if writes { Access::MW_BIND | Access::LOCAL_WRITE } else { Access::MW_BIND };
                if side.windows[window].is_some() || !side.region_allows(to, needs) {
                    return Some(Outcome::Failed(WcStatus::WindowBind));
                }
                side.windows[window] = Some(Binding { tag, to, access, qp });
                return Some(Outcome::Sent(Opcode::Bind));
            }
            Action::Invalidate(key) => {
                let Some((window, _)) = side.window(key, qp) else {
                    return Some(Outcome::Failed(WcStatus::WindowBind));
                };
                side.windows[window] = None;
                return Some(Outcome::Sent(Opcode::Invalidate));
            }
        };
        let has_bad_key = matches!(&request.data, Data::List(list) if !side.list_allows(list, needs));
        let (list, bytes) = match &request.data {
            // Only on iWARP does a read or atomic need its own key before its answer comes.
            Data::List(list) if has_bad_key && !needs.is_empty() && !self.is_iwarp => (&[][..], vec![0; room(list)]),
            _ if has_bad_key => {
                return Some(Outcome::Failed(WcStatus::LocalProtection));
            }
            Data::List(list) if config.transport == Transport::Ud && room(list) > self.mtu => {
                return Some(Outcome::Failed(WcStatus::LocalLength));
            }
            Data::List(list) => (&list[..], side.load(list)),
            Data::Inline(bytes) => (&[][..], bytes.clone()),
        };
        Some(match self.respond(qp ^ 1, request, &bytes) {
            Ok(_) if has_bad_key => Outcome::Failed(WcStatus::LocalProtection),
            Ok(answer) => {
                self.sides[qp % 2].store(list, 0, &answer);
                Outcome::Sent(opcode)
            }
            Err(_) if config.transport != Transport::Rc => Outcome::Sent(opcode),
            // Nothing acknowledges a send or a write there, so it has succeeded before it is refused.
            Err(_) if self.is_iwarp && needs.is_empty() => {
                self.qps[qp ^ 1].state = QpState::Err;
                Outcome::Sent(opcode)
            }
            Err(NoEffect::NoResponse) => Outcome::Failed(WcStatus::RetryExceeded),
            Err(NoEffect::NoReceive) if config.waits_for_receives => return None,
            Err(NoEffect::NoReceive) => Outcome::Failed(WcStatus::RnrRetryExceeded),
            Err(NoEffect::Nak(status)) => {
                self.qps[qp ^ 1].state = QpState::Err;
                Outcome::Failed(status)
            }
        })
    }

    /// Returns the bytes that go back to the requester.
    fn respond(&mut self, qp: usize, request: &Request, bytes: &[u8]) -> Result<Vec<u8>, NoEffect> {
        if matches!(self.qps[qp].state, QpState::Reset | QpState::Init | QpState::Err) || request.qkey != QKEY {
            return Err(NoEffect::NoResponse);
        }
        let reach = |key, start, needs| self.reach(qp, Range { key, start, length: bytes.len() }, needs);
        match request.action {
            Action::Send { immediate } => self.deliver(qp, bytes, immediate.map(ImmOrInvalidate::Immediate))?,
            Action::SendAndInvalidate(key) => {
                self.deliver(qp, bytes, Some(ImmOrInvalidate::Invalidated(key)))?;
                let Some((window, _)) = self.sides[qp % 2].window(key, qp) else {
                    self.qps[qp].completions.receives.last_mut().unwrap().1 = Outcome::Failed(WcStatus::LocalAccess);
                    self.qps[qp].state = QpState::Err;
                    return Err(NoEffect::Nak(WcStatus::RemoteAccess));
                };
                self.sides[qp % 2].windows[window] = None;
            }
            Action::Write { key, start, immediate } => {
                let range = reach(key, start, Access::REMOTE_WRITE);
                if matches!(range, Err(NoEffect::Nak(WcStatus::RemoteAccess)))
                    && immediate.is_some()
                    && !self.is_iwarp
                    && self.qps[qp].config.transport == Transport::Rc
                    && let Some(receive) = self.receive_queue(qp).pop_front()
                {
                    self.qps[qp].completions.receives.push((receive.id, Outcome::Failed(WcStatus::LocalAccess)));
                }
                let range = range?;
                // There the immediate data is a message of its own, after the write.
                if self.is_iwarp {
                    self.sides[qp % 2].store(&[range], 0, bytes);
                }
                if let Some(data) = immediate {
                    let receive = self.receive_queue(qp).pop_front().ok_or(NoEffect::NoReceive)?;
                    let (flags, extra) = (CompletionFlags::WITH_IMM, Some(ImmOrInvalidate::Immediate(data)));
                    let outcome = Outcome::Received { opcode: Opcode::ReceiveWrite, length: bytes.len(), flags, extra };
                    self.qps[qp].completions.receives.push((receive.id, outcome));
                }
                self.sides[qp % 2].store(&[range], 0, bytes);
            }
            Action::Read { key, start } => {
                return Ok(self.sides[qp % 2].load(&[reach(key, start, Access::REMOTE_READ)?]));
            }
            Action::Atomic { start, .. } if start % 8 != 0 => {
                return Err(NoEffect::Nak(WcStatus::RemoteInvalidRequest));
            }
            Action::Atomic { key, start, atomic } => {
                let word = [reach(key, start, Access::REMOTE_ATOMIC)?];
                let old = u64::from_ne_bytes(self.sides[qp % 2].load(&word).try_into().unwrap());
                let new = match atomic {
                    Atomic::FetchAdd(add) => old.wrapping_add(add),
                    Atomic::CompareSwap { compare, swap } => {
                        if old == compare {
                            swap
                        } else {
                            old
                        }
                    }
                };
                self.sides[qp % 2].store(&word, 0, &new.to_ne_bytes());
                return Ok(old.to_ne_bytes().into());
            }
            Action::Bind { .. } | Action::Invalidate(_) => unreachable!("these never leave their side"),
        }
        Ok(Vec::new())
    }

    fn reach(&self, qp: usize, range: Range, needs: Access) -> Result<Range, NoEffect> {
        if !self.qps[qp].config.access.contains(needs) {
            Err(NoEffect::Nak(WcStatus::RemoteInvalidRequest))
        } else if !self.sides[qp % 2].allows_peer(range, needs, qp) {
            Err(NoEffect::Nak(WcStatus::RemoteAccess))
        } else {
            Ok(range)
        }
    }

    fn deliver(&mut self, qp: usize, bytes: &[u8], extra: Option<ImmOrInvalidate>) -> Result<(), NoEffect> {
        let is_datagram = self.qps[qp].config.transport == Transport::Ud;
        if is_datagram && self.receive_queue(qp).front().is_some_and(|next| GRH + bytes.len() > room(&next.list)) {
            return Err(NoEffect::NoResponse);
        }
        let Receive { id, list } = self.receive_queue(qp).pop_front().ok_or(NoEffect::NoReceive)?;
        let (this, side) = (&mut self.qps[qp], &mut self.sides[qp % 2]);
        let header = if is_datagram { GRH } else { 0 };
        let length = header + bytes.len();
        let is_writable = side.list_allows(&list, Access::LOCAL_WRITE);
        let fault = if length > 0 && !is_writable {
            Some((WcStatus::LocalProtection, WcStatus::RemoteOperation))
        } else {
            (length > room(&list)).then_some((WcStatus::LocalLength, WcStatus::RemoteInvalidRequest))
        };
        if let Some((here, there)) = fault {
            side.unspecified.extend(addresses(&list).filter(|_| is_writable));
            this.completions.receives.push((id, Outcome::Failed(here)));
            this.state = QpState::Err;
            return Err(NoEffect::Nak(there));
        }
        side.unspecified.extend(addresses(&list).take(header));
        side.store(&list, header, bytes);
        let mut flags = match extra {
            None => CompletionFlags::empty(),
            Some(ImmOrInvalidate::Immediate(_)) => CompletionFlags::WITH_IMM,
            Some(ImmOrInvalidate::Invalidated(_)) => CompletionFlags::WITH_INV,
        };
        flags.set(CompletionFlags::GRH, header != 0);
        this.completions.receives.push((id, Outcome::Received { opcode: Opcode::Receive, length, flags, extra }));
        Ok(())
    }
}
