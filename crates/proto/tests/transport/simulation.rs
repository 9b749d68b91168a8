//! A requester and a responder, joined by links with a rate, a delay, a buffer and seeded faults.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use softfabric_proto::message::{Route, Work};
use softfabric_proto::rc::*;
use wire::roce::{Packet, Service};
use wire::{Mtu, Psn, Qpn};

use crate::host::{Host, datagrams};

/// About what one core gets through a veth pair with GSO: 4 GB/s at an MTU of 1 KiB.
pub const PER_PACKET: Duration = Duration::from_nanos(250);

pub struct Network {
    pub rng: fastrand::Rng,
    pub loss: f64,
    pub duplication: f64,
    pub reordering: f64,
    pub delay: Duration,
    /// In packets, each way.
    pub buffer: u32,
    pub carried: usize,
    free_at: [Instant; 2],
    flying: BTreeMap<(Instant, usize), Vec<u8>>,
}

impl Network {
    fn send(&mut self, now: Instant, direction: usize, datagram: Vec<u8>) {
        self.carried += 1;
        let leaves = self.free_at[direction].max(now) + PER_PACKET;
        if leaves - now > PER_PACKET * self.buffer {
            return;
        }
        self.free_at[direction] = leaves;
        if self.rng.f64() < self.duplication {
            let later = leaves + self.delay * self.rng.u32(1..100);
            self.flying.insert((later, usize::MAX - self.carried), datagram.clone());
        }
        if self.rng.f64() >= self.loss {
            let delays = if self.rng.f64() < self.reordering { self.rng.u32(2..10) } else { 1 };
            self.flying.insert((leaves + self.delay * delays, self.carried), datagram);
        }
    }
}

pub fn config(mtu: Mtu) -> RequesterConfig {
    let route = Route { service: Service::Rc, peer: Qpn::new(7), mtu };
    RequesterConfig { route, sq_psn: Psn::new(0xff_fff0), timeout: 14, retry_cnt: 7, rnr_retry: 7, max_rd_atomic: 16 }
}

pub struct Simulation {
    pub now: Instant,
    pub network: Network,
    pub requester: Requester,
    pub responder: Responder,
    pub host: Host,
    /// Each request's local memory.
    pub buffers: Vec<Vec<u8>>,
    pub results: Vec<Result<(), Failure>>,
    /// How likely the responder's program is to post a receive at each step.
    pub posting: f64,
}

impl Simulation {
    pub fn new(config: RequesterConfig, seed: u64, memory: Vec<u8>) -> Self {
        let now = Instant::now();
        let RequesterConfig { route, sq_psn: rq_psn, max_rd_atomic: max_dest_rd_atomic, .. } = config;
        Self {
            now,
            network: Network {
                rng: fastrand::Rng::with_seed(seed),
                loss: 0.0,
                duplication: 0.0,
                reordering: 0.0,
                delay: Duration::from_micros(5),
                buffer: 100_000,
                carried: 0,
                free_at: [now; 2],
                flying: BTreeMap::new(),
            },
            requester: Requester::new(config),
            responder: Responder::new(ResponderConfig { route, rq_psn, min_rnr_timer: 1, max_dest_rd_atomic }),
            host: Host { memory, ..Host::default() },
            buffers: Vec::new(),
            results: Vec::new(),
            posting: 1.0,
        }
    }

    pub fn post(&mut self, work: Work, buffer: Vec<u8>) {
        assert_eq!(self.requester.post(work), RequestId(self.buffers.len() as u64));
        self.buffers.push(buffer);
    }

    /// Runs until every request has completed, and returns how long that took.
    pub fn run(&mut self) -> Duration {
        let start = self.now;
        loop {
            self.transmit();
            while let Some(Completion { request, result }) = self.requester.poll_completion() {
                assert_eq!(request.0, self.results.len() as u64);
                self.results.push(result);
            }
            if self.results.len() == self.buffers.len() {
                return self.now - start;
            }
            assert!(self.now - start < Duration::from_secs(20), "no end in sight: {:?}", self.requester);
            if self.host.receives == 0 && self.network.rng.f64() < self.posting {
                self.host.receives = 1;
            }
            let arrival = self.network.flying.keys().next().map(|key| key.0);
            self.now = arrival.into_iter().chain(self.requester.poll_timeout()).min().expect("something is pending");
            if arrival == Some(self.now) {
                let (_, datagram) = self.network.flying.pop_first().unwrap();
                self.deliver(&Packet::parse(&datagram).unwrap());
            }
            self.requester.handle_timeout(self.now);
        }
    }

    fn transmit(&mut self) {
        while let Some((request, run)) = self.requester.poll_run(self.now, 64) {
            for datagram in datagrams(run, &self.buffers[request.0 as usize][run.offset as usize..]) {
                self.network.send(self.now, 0, datagram);
            }
        }
        while let Ok(Some(Response { run, source, .. })) = self.responder.poll_response(64, &mut self.host) {
            for datagram in datagrams(run, &self.host.memory[source.address as usize..]) {
                self.network.send(self.now, 1, datagram);
            }
        }
        if self.responder.ack_need() >= AckNeed::Asked
            && let Some(header) = self.responder.poll_ack()
        {
            let mut datagram = vec![0; header.packet_bytes(0)];
            header.emit(0, &mut datagram);
            self.network.send(self.now, 1, datagram);
        }
    }

    fn deliver(&mut self, packet: &Packet) {
        if !packet.header.opcode.kind().is_response() {
            // The requester hears of a violation from the NAK.
            let _ = self.responder.handle_request(packet, &mut self.host);
            return;
        }
        match self.requester.handle_response(self.now, packet) {
            Some(Delivery::Bytes { request, offset }) => {
                self.buffers[request.0 as usize][offset as usize..][..packet.payload.len()]
                    .copy_from_slice(packet.payload);
            }
            Some(Delivery::Atomic { request, original }) => {
                self.buffers[request.0 as usize] = original.to_le_bytes().into()
            }
            None => {}
        }
    }
}
