use std::time::{Duration, Instant};

use softfabric_proto::message::*;
use softfabric_proto::rc::*;
use verbs::{Access, Atomic, ImmOrInvalidate, Operation};
use wire::roce::{Aeth, Header, Nak, Opcode, Packet, Reth, Service, Syndrome};
use wire::{Mtu, Psn};

use crate::host::{Host, RKEY, datagrams, remote};
use crate::simulation::{PER_PACKET, Simulation, config};

const MEMORY: usize = 1 << 15;

fn random_bytes(rng: &mut fastrand::Rng, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    rng.fill(&mut bytes);
    bytes
}

fn random_work(rng: &mut fastrand::Rng, model: &Host) -> Work {
    let length = [0, rng.u32(..64), 512 * rng.u32(1..5), rng.u32(..4000), rng.u32(..16_000)][rng.usize(..5)];
    let (place, word) = (remote(rng.usize(..MEMORY / 2)), 8 * rng.usize(..4));
    let compare = u64::from_le_bytes(model.memory[word..][..8].try_into().unwrap()) ^ rng.u64(..2);
    let tag = [ImmOrInvalidate::None, ImmOrInvalidate::Immediate(rng.u32(..)), ImmOrInvalidate::Invalidate(RKEY)]
        [rng.usize(..3)];
    let (operation, length) = match rng.u8(..14) {
        0..3 => (Operation::Send(tag), length),
        3..6 => (Operation::Write(place, rng.bool().then(|| rng.u32(..))), length),
        6..9 => (Operation::Read(place), length),
        9 => (Operation::Atomic(remote(word), Atomic::FetchAdd(rng.u64(..))), 8),
        10 => (Operation::Atomic(remote(word), Atomic::CompareSwap { compare, swap: rng.u64(..) }), 8),
        11 => (Operation::AtomicWrite(remote(word)), 8),
        12 => (Operation::Flush { remote: place, length: Some(length), placement: Access::FLUSH_GLOBAL }, 0),
        _ => (Operation::Invalidate(RKEY), 0),
    };
    Work { signalled: rng.bool(), solicited: rng.bool(), ..Work::new(operation, length) }
}

/// Does `work` straight on `model`, and returns what its buffer should hold afterwards.
fn perform(model: &mut Host, work: &Work, buffer: &[u8]) -> Vec<u8> {
    let received = |written, tag| Received { written, length: work.length, tag, solicited: work.solicited };
    match work.operation {
        Operation::Send(tag) => model.received.push((received(false, tag), buffer.into())),
        Operation::Write(place, immediate) => {
            model.write(place, buffer).unwrap();
            model.received.extend(immediate.map(|data| (received(true, ImmOrInvalidate::Immediate(data)), Vec::new())));
        }
        Operation::AtomicWrite(place) => model.write(place, buffer).unwrap(),
        Operation::Read(place) => return model.memory[place.address as usize..][..buffer.len()].into(),
        Operation::Atomic(place, atomic) => return model.atomic(place, atomic).unwrap().to_le_bytes().into(),
        Operation::Flush { .. } => model.effects += 1,
        Operation::Bind(_) | Operation::Invalidate(_) => {}
    }
    buffer.into()
}

#[test]
fn every_byte_arrives_once_and_in_order_despite_loss_duplication_and_reordering() {
    for seed in 0..1000 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let mut config = config(Mtu::ALL[rng.usize(..3)]);
        (config.sq_psn, config.max_rd_atomic) = (Psn::new(rng.u32(..200).wrapping_neg()), rng.u8(1..5));
        config.route.service = [Service::Rc, Service::Xrc][rng.usize(..2)];
        let mut model = Host { memory: random_bytes(rng, MEMORY), ..Host::default() };
        let mut simulation = Simulation::new(config, seed, model.memory.clone());
        let network = &mut simulation.network;
        [network.loss, network.duplication, network.reordering] = [(); 3].map(|()| [0.0, 0.01, 0.1][rng.usize(..3)]);
        simulation.posting = [1.0, 0.05][rng.usize(..2)];

        let (mut expected, mut reading) = (Vec::new(), false);
        for _ in 0..40 {
            let mut work = random_work(rng, &model);
            // Only a fence keeps a later request from changing what a read returns.
            match work.operation {
                Operation::Read(_) => reading = true,
                Operation::Write(..) | Operation::Atomic(..) | Operation::AtomicWrite(_) => {
                    work.fence = std::mem::take(&mut reading)
                }
                _ => {}
            }
            let buffer = random_bytes(rng, work.length as usize);
            expected.push(perform(&mut model, &work, &buffer));
            simulation.post(work, buffer);
            if rng.u8(..16) == 0 {
                simulation.run();
            }
        }
        simulation.run();
        assert_eq!(simulation.results, [Ok(()); 40], "seed {seed}");
        assert!(simulation.buffers == expected, "seed {seed}: local memory");
        assert!(simulation.host.memory == model.memory, "seed {seed}: remote memory");
        assert!(simulation.host.received == model.received, "seed {seed}: receives");
        assert_eq!(simulation.host.effects, model.effects, "seed {seed}");
    }
}

const BULK_PACKETS: u32 = 32 << 10;

fn bulk_operations() -> [Operation; 2] {
    [Operation::Write(remote(0), None), Operation::Read(remote(0))]
}

/// Moves 32 MiB with no retries to spend. Returns the share of the link's rate that it reached.
fn bulk(operation: Operation, prepare: impl FnOnce(&mut Simulation)) -> (f64, Simulation) {
    let mut simulation =
        Simulation::new(RequesterConfig { retry_cnt: 0, ..config(Mtu::Bytes1024) }, 1, vec![1; 1 << 20]);
    prepare(&mut simulation);
    for _ in 0..32 {
        simulation.post(Work::new(operation, 1 << 20), vec![2; 1 << 20]);
    }
    let took = simulation.run();
    assert_eq!(simulation.results, [Ok(()); 32]);
    ((PER_PACKET * BULK_PACKETS).div_duration_f64(took), simulation)
}

#[test]
fn one_percent_loss_keeps_a_quarter_of_the_rate_and_ten_percent_finishes() {
    for operation in bulk_operations() {
        let [clean, light, _] =
            [0.0, 0.01, 0.1].map(|loss| bulk(operation, |simulation| simulation.network.loss = loss).0);
        assert!(clean > 0.95 && light > clean / 4.0, "{operation:?}: {clean} and {light}");
    }
}

#[test]
fn a_small_socket_buffer_costs_little() {
    for operation in bulk_operations() {
        // Linux charges about 2.3 KiB of the 208 for a datagram of 1 KiB.
        let (rate, simulation) = bulk(operation, |simulation| simulation.network.buffer = 90);
        let carried = simulation.network.carried;
        assert!(rate > 0.8 && carried < BULK_PACKETS as usize * 5 / 4, "{operation:?}: {rate}, {carried} packets");
    }
}

#[test]
fn the_window_grows_to_megabytes_on_a_long_clean_path() {
    for operation in bulk_operations() {
        let (_, simulation) = bulk(operation, |simulation| simulation.network.delay = Duration::from_micros(500));
        assert_eq!(simulation.requester.window(), 4096);
    }
}

fn two_requests(
    config: RequesterConfig,
    first: Operation,
    prepare: impl FnOnce(&mut Simulation),
) -> (Failure, Duration) {
    let mut simulation = Simulation::new(config, 1, vec![0; 64]);
    prepare(&mut simulation);
    simulation.post(Work::new(first, 8), vec![0; 8]);
    simulation.post(Work::new(Operation::Write(remote(0), None), 8), vec![1; 8]);
    let took = simulation.run();
    assert_eq!((simulation.results[1], simulation.host.effects), (Err(Failure::Flushed), 0));
    (simulation.results[0].unwrap_err(), took)
}

#[test]
fn a_silent_peer_fails_a_request_after_its_retries_at_the_floor() {
    let config = RequesterConfig { timeout: 1, retry_cnt: 2, ..config(Mtu::Bytes256) };
    let outcome =
        two_requests(config, Operation::Send(ImmOrInvalidate::None), |simulation| simulation.network.loss = 1.0);
    assert_eq!(outcome, (Failure::RetryExceeded { retries: 2 }, 3 * ACK_TIMEOUT_FLOOR));
}

#[test]
fn a_missing_receive_fails_a_send_after_its_rnr_retries() {
    let config = RequesterConfig { rnr_retry: 3, ..config(Mtu::Bytes256) };
    let (failure, took) =
        two_requests(config, Operation::Send(ImmOrInvalidate::None), |simulation| simulation.posting = 0.0);
    assert_eq!(failure, Failure::RnrRetryExceeded { retries: 3 });
    assert_eq!(took.as_micros() / 10, 4 + 3, "four round trips and three waits, of 10 µs each");
}

#[test]
fn a_refusal_reaches_the_requester_with_its_cause_even_over_a_lossy_link() {
    for (operation, cause) in [
        (Operation::Write(remote(60), None), Failure::RemoteAccess),
        (Operation::Read(remote(60)), Failure::RemoteAccess),
        (Operation::Atomic(remote(4), Atomic::FetchAdd(1)), Failure::InvalidRequest),
    ] {
        for seed in 0..20 {
            let lossy = |simulation: &mut Simulation| {
                simulation.network.rng.seed(seed);
                simulation.network.loss = 0.3;
            };
            assert_eq!(two_requests(config(Mtu::Bytes256), operation, lossy).0, cause);
        }
    }
}

#[test]
fn unsignalled_sends_draw_few_acks() {
    let mut simulation = Simulation::new(config(Mtu::Bytes1024), 1, Vec::new());
    for index in 0..320 {
        simulation
            .post(Work { signalled: index == 319, ..Work::new(Operation::Send(ImmOrInvalidate::None), 1) }, vec![1]);
    }
    simulation.run();
    assert!((321..=340).contains(&simulation.network.carried), "{}", simulation.network.carried);
}

#[test]
fn an_idle_queue_pair_is_small() {
    let bytes = size_of::<Requester>() + size_of::<Responder>();
    assert!(bytes <= 512, "{bytes}");
}

/// A responder with one resource, and two reads from a requester that believes in more.
fn responder_and_reads() -> (Responder, Host, Vec<Vec<u8>>) {
    let config = config(Mtu::Bytes256);
    let mut requester = Requester::new(config);
    let reads = (0..2).flat_map(|_| {
        requester.post(Work::new(Operation::Read(remote(0)), 1024));
        datagrams(requester.poll_run(Instant::now(), 1).unwrap().1, &[])
    });
    let config =
        ResponderConfig { route: config.route, rq_psn: config.sq_psn, min_rnr_timer: 1, max_dest_rd_atomic: 1 };
    (Responder::new(config), Host { memory: vec![0; 1024], ..Host::default() }, reads.collect())
}

#[test]
fn one_read_too_many_is_refused_after_the_responses_before_it() {
    let (mut responder, mut host, reads) = responder_and_reads();
    let results = [0, 1].map(|index| responder.handle_request(&Packet::parse(&reads[index]).unwrap(), &mut host));
    assert_eq!(results, [Ok(()), Err(Violation::TooManyReads(1))]);
    assert_eq!(responder.poll_ack(), None);
    let runs = std::iter::from_fn(|| responder.poll_response(64, &mut host).unwrap());
    assert_eq!(runs.map(|response| response.run.packets).collect::<Vec<_>>(), [1, 2, 1]);
    assert_eq!(responder.poll_ack().unwrap().aeth.syndrome(), Syndrome::Nak(Nak::InvalidRequest));
}

#[test]
fn a_region_that_goes_in_the_middle_of_a_read_draws_a_nak_at_that_packet() {
    let (mut responder, mut host, reads) = responder_and_reads();
    responder.handle_request(&Packet::parse(&reads[0]).unwrap(), &mut host).unwrap();
    let first = responder.poll_response(1, &mut host).unwrap().unwrap().run.psn();
    host.memory.clear();
    assert_eq!(responder.poll_response(1, &mut host).unwrap_err(), Violation::Refused(NakReason::Access));
    let nak = responder.poll_ack().unwrap();
    assert_eq!((nak.psn, nak.aeth.syndrome()), (first.plus(1), Syndrome::Nak(Nak::RemoteAccess)));
}

#[test]
fn a_first_answer_whose_bytes_cannot_be_read_draws_a_nak() {
    let (mut responder, mut host, reads) = responder_and_reads();
    responder.handle_request(&Packet::parse(&reads[0]).unwrap(), &mut host).unwrap();
    let last = std::iter::from_fn(|| responder.poll_response(64, &mut host).unwrap()).last().unwrap();
    assert_eq!(responder.withdraw_response(&last), Err(Violation::Refused(NakReason::Access)));
    let nak = responder.poll_ack().unwrap();
    assert_eq!((nak.psn, nak.aeth.syndrome()), (last.run.psn(), Syndrome::Nak(Nak::RemoteAccess)));
}

#[test]
fn a_late_duplicate_of_a_read_outlives_its_region_in_silence() {
    for goes_before_the_check in [true, false] {
        let (mut responder, mut host, reads) = responder_and_reads();
        let packets_for = |responder: &mut Responder, host: &mut Host, read: &[u8]| {
            responder.handle_request(&Packet::parse(read).unwrap(), host).unwrap();
            std::iter::from_fn(|| responder.poll_response(64, host).unwrap()).map(|it| it.run.packets).sum::<u32>()
        };
        assert_eq!(packets_for(&mut responder, &mut host, &reads[0]), 4);
        responder.handle_request(&Packet::parse(&reads[0]).unwrap(), &mut host).unwrap();
        if goes_before_the_check {
            assert!(responder.poll_response(64, &mut Host::default()).unwrap().is_none());
        } else {
            let response = responder.poll_response(64, &mut host).unwrap().unwrap();
            assert_eq!(responder.withdraw_response(&response), Ok(()));
        }
        assert_eq!((responder.response_srq(), responder.poll_ack()), (None, None));
        assert_eq!(packets_for(&mut responder, &mut host, &reads[1]), 4);
    }
}

#[test]
fn random_packets_near_the_expected_psn_never_panic_either_side() {
    let rng = &mut fastrand::Rng::with_seed(1);
    let (mut violations, mut failures) = (0, 0);
    for _ in 0..5000 {
        let config = config(Mtu::Bytes256);
        let Simulation { mut requester, mut responder, mut host, now, .. } =
            Simulation::new(config, 0, vec![0; MEMORY]);
        host.receives = 2;
        for _ in 0..20 {
            requester.post(random_work(rng, &host));
            requester.poll_run(now, 8);
            let (opcode, psn) = (Opcode::ALL[rng.usize(..Opcode::ALL.len())], config.sq_psn.plus(rng.u32(..4)));
            let length = [0, 8, 256, 700, u32::MAX][rng.usize(..5)];
            let header = Header {
                reth: Reth { address: rng.u64(..16).into(), rkey: RKEY.0.into(), length: length.into() },
                aeth: Aeth::new(Syndrome::Reserved(rng.u8(..0x68)), 0),
                ..Header::new(Service::Rc, opcode, config.route.peer, psn)
            };
            let packet = Packet { header, payload: &[0; 300][..[0, 8, 256, 300][rng.usize(..4)]] };
            requester.handle_response(now, &packet);
            violations += usize::from(responder.handle_request(&packet, &mut host).is_err());
            while let Some(Response { run, source, .. }) = responder.poll_response(2, &mut host).unwrap() {
                assert!(source.address + u64::from(run.packets * run.payload) <= 16 + 700);
            }
            failures += std::iter::from_fn(|| requester.poll_completion()).filter(|done| done.result.is_err()).count();
        }
    }
    assert!((1000..=5000).contains(&violations) && failures > 1000, "{violations} and {failures}");
}

#[test]
fn congestion_halves_the_window_once_in_a_round_trip() {
    let mut requester = Requester::new(config(Mtu::Bytes1024));
    requester.post(Work::new(Operation::Write(remote(0), None), 1 << 20));
    assert!(requester.poll_run(Instant::now(), 16).is_some());
    let before = requester.window();
    requester.handle_congestion();
    requester.handle_congestion();
    assert_eq!(requester.window(), before / 2);
}
