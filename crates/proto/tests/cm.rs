//! Two connection managers, joined by a network that can lose, double or delay a message.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use softfabric_proto::cm::{Cm, Error, Event, MAX_LINGERING, Request, State, Transmit};
use wire::cm::*;
use wire::{Gid, Mtu, Psn, Qpn};

const GIDS: [Gid; 2] = [Gid([1; 16]), Gid([2; 16])];
const SERVICE: ServiceId = ServiceId::new(PortSpace::Tcp, 7174);

fn endpoint(qpn: u32) -> Endpoint {
    let (qpn, receive_psn) = (Qpn::new(qpn), Psn::new(0xabcdef));
    Endpoint {
        guid: 9,
        qpn,
        receive_psn,
        responder_resources: 4,
        initiator_depth: 3,
        rnr_retry: 5,
        flow_control: true,
        srq: true,
        ece: wire::cm::Ece { vendor_id: 0x12_3456, options: 0x789a_bcde },
    }
}

fn req(qpn: u32) -> Req {
    let [source, destination] = GIDS;
    Req {
        service: SERVICE,
        transport: Transport::Rc,
        endpoint: endpoint(qpn),
        path: Path {
            source,
            destination,
            mtu: Mtu::Bytes1024,
            flow_label: 0x12345,
            traffic_class: 8,
            hop_limit: 64,
            ack_timeout: 14,
        },
        retry_count: 6,
        response_timeout: 16,
        max_retries: 15,
        private: PrivateData::new(b"hello").unwrap(),
    }
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    Lost,
    Doubled(Duration),
    Late(Duration),
}

#[derive(Clone, Debug, PartialEq)]
enum Heard<'a> {
    Request(&'a Request),
    Event(Event),
}

fn padded(data: &[u8], length: usize) -> Vec<u8> {
    [data, &vec![0; length - data.len()]].concat()
}

struct Net {
    now: Instant,
    hosts: [Cm; 2],
    flying: BTreeMap<(Instant, usize), Transmit>,
    sent: usize,
    fault: Option<(usize, Fault)>,
    requests: [Vec<Request>; 2],
    log: [Vec<Event>; 2],
}

impl Net {
    fn new(fault: Option<(usize, Fault)>) -> Self {
        let hosts = [Cm::new(u32::MAX - 1), Cm::new(77)];
        let (flying, requests, log) = Default::default();
        Self { now: Instant::now(), hosts, flying, sent: 0, fault, requests, log }
    }

    /// Runs for `limit`, with `program` answering each request and event.
    fn run(&mut self, limit: Duration, mut program: impl FnMut(&mut Cm, Instant, CommId, &Heard)) {
        let end = self.now + limit;
        loop {
            for ((host, requests), log) in self.hosts.iter_mut().zip(&mut self.requests).zip(&mut self.log) {
                host.handle_timeout(self.now);
                while let Some((id, request)) = host.poll_request() {
                    requests.push(request);
                    program(host, self.now, id, &Heard::Request(&request));
                }
                while let Some((id, event)) = host.poll_event() {
                    log.push(event.clone());
                    program(host, self.now, id, &Heard::Event(event));
                }
                while let Some(transmit) = host.poll_transmit() {
                    let delays = match self.fault.filter(|&(index, _)| index == self.sent) {
                        None => vec![Duration::ZERO],
                        Some((_, Fault::Lost)) => vec![],
                        Some((_, Fault::Doubled(delay))) => vec![Duration::ZERO, delay],
                        Some((_, Fault::Late(delay))) => vec![delay],
                    };
                    self.flying
                        .extend(delays.into_iter().map(|delay| ((self.now + delay, self.sent), transmit.clone())));
                    self.sent += 1;
                }
            }
            let arrival = self.flying.keys().next().map(|key| key.0);
            let next = self.hosts.iter().filter_map(Cm::poll_timeout).chain(arrival).min();
            self.now = next.unwrap_or(end).min(end);
            if arrival == Some(self.now) {
                let Transmit { source, destination, mad } = self.flying.pop_first().unwrap().1;
                self.hosts[usize::from(destination == GIDS[1])]
                    .handle_mad(self.now, source, destination, &mad)
                    .unwrap();
            } else if self.now == end {
                return;
            }
        }
    }
}

const LONG: Duration = Duration::from_secs(600);

/// Accepts everything, and lets go of what has ended.
fn willing(cm: &mut Cm, now: Instant, id: CommId, heard: &Heard) {
    match heard {
        Heard::Request(Request::Connection(req)) => {
            cm.accept(now, id, endpoint(req.endpoint.qpn.get()), b"welcome").unwrap()
        }
        Heard::Request(Request::Lookup { .. }) => cm.accept_lookup(now, id, Qpn::new(5), 6, b"here").unwrap(),
        Heard::Event(Event::Reply { .. }) => cm.establish(id).unwrap(),
        Heard::Event(Event::Disconnected) => cm.disconnect(now, id).unwrap(),
        Heard::Event(Event::TimewaitExit | Event::Rejected { .. } | Event::Unreachable) => cm.release(now, id),
        Heard::Event(_) => {}
    }
}

/// A network for each way of harming one of the first messages.
fn faulty_nets() -> impl Iterator<Item = Net> {
    (0..1000).map(|seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let delay = Duration::from_millis(rng.u64(1..450));
        let fault = [Fault::Lost, Fault::Doubled(delay), Fault::Late(delay)][rng.usize(..3)];
        Net::new(Some((rng.usize(..7), fault)))
    })
}

fn reasons(log: &[Event]) -> Vec<u16> {
    log.iter()
        .filter_map(|event| if let Event::Rejected { reason, .. } = event { Some(*reason) } else { None })
        .collect()
}

#[test]
fn a_connection_opens_and_closes_once_whatever_happens_to_one_message() {
    for (round, mut net) in faulty_nets().enumerate() {
        let (active_closes, passive_closes) = [(true, false), (false, true), (true, true)][round % 3];
        net.hosts[0].connect(net.now, req(1));
        net.run(LONG, |cm, now, id, event| {
            willing(cm, now, id, event);
            let Heard::Event(event) = event else { return };
            if matches!(event, Event::Reply { .. }) && active_closes || *event == Event::Established && passive_closes {
                cm.disconnect(now, id).unwrap();
            }
        });
        // It comes if the harmed message was the DREQ or the DREP.
        net.log.iter_mut().for_each(|log| log.retain(|event| *event != Event::DisconnectUnanswered));
        let reply = Event::Reply { endpoint: endpoint(1), private: padded(b"welcome", limit::REP) };
        assert_eq!(net.log[0], [reply, Event::Disconnected, Event::TimewaitExit], "{:?}", net.fault);
        assert_eq!(net.requests[1], [Request::Connection(req(1))], "{:?}", net.fault);
        let passive = [Event::Established, Event::Disconnected, Event::TimewaitExit];
        assert_eq!(net.log[1], passive, "{:?}", net.fault);
        assert!(net.hosts.iter().all(Cm::is_empty));
    }
}

#[test]
fn a_rejection_is_decided_and_heard_once_whatever_happens_to_one_message() {
    for mut net in faulty_nets() {
        net.hosts[0].connect(net.now, req(1));
        net.run(LONG, |cm, now, id, _| {
            let _ = cm.reject(now, id, RejectReason::InvalidServiceId, b"no");
            cm.release(now, id);
        });
        assert_eq!(net.log[0], [Event::Rejected { reason: 8, private: padded(b"no", limit::REJ) }]);
        assert_eq!((net.requests[1].len(), net.log[1].len()), (1, 0));
        assert!(net.hosts.iter().all(Cm::is_empty));
    }
}

#[test]
fn a_lookup_is_answered_once_whatever_happens_to_one_message() {
    for mut net in faulty_nets() {
        net.hosts[0].lookup(net.now, GIDS[0], GIDS[1], SERVICE, PrivateData::EMPTY);
        net.run(LONG, willing);
        let private = padded(b"here", limit::SIDR_REP);
        assert_eq!(net.log[0], [Event::LookupReply { status: 0, qpn: Qpn::new(5), qkey: 6, private }]);
        assert_eq!((net.requests[1].len(), net.log[1].len()), (1, 0));
    }
}

#[test]
fn a_slow_program_is_waited_for_but_not_for_ever() {
    let mut net = Net::new(None);
    let id = net.hosts[0].connect(net.now, req(1));
    net.run(LONG, |_, _, _, _| {});
    assert_eq!(net.hosts[0].state(id), Some(State::ReqSent));
    net.run(2 * LONG, |_, _, _, _| {});
    assert_eq!(net.log[0], [Event::Unreachable]);
    assert_eq!(reasons(&net.log[1]), [4]);
}

#[test]
fn releasing_an_id_in_any_state_tells_the_peer_at_once() {
    type When = fn(&Heard) -> bool;
    let cases: [(When, usize, Option<u16>); 3] = [
        (|event| matches!(event, Heard::Request(_)), 0, Some(28)),
        (|event| matches!(event, Heard::Event(Event::Reply { .. })), 1, Some(28)),
        (|event| *event == Heard::Event(Event::Established), 0, None),
    ];
    for (when, survivor, reason) in cases {
        let mut net = Net::new(None);
        net.hosts[0].connect(net.now, req(1));
        net.run(
            Duration::ZERO,
            |cm, now, id, event| if when(event) { cm.release(now, id) } else { willing(cm, now, id, event) },
        );
        let expected =
            reason.map_or(Event::Disconnected, |reason| Event::Rejected { reason, private: vec![0; limit::REJ] });
        assert_eq!(net.log[survivor].last(), Some(&expected));
    }
    let mut net = Net::new(None);
    let id = net.hosts[0].connect(net.now, req(1));
    net.hosts[0].release(net.now, id);
    net.run(Duration::ZERO, willing);
    assert_eq!((net.log[0].len(), reasons(&net.log[1])), (0, vec![4]));
}

#[test]
fn a_disconnect_that_the_peers_program_never_answers_times_out() {
    let mut net = Net::new(None);
    let as_linux = Req { response_timeout: Req::RESPONSE_TIMEOUT, max_retries: Req::MAX_RETRIES, ..req(1) };
    let id = net.hosts[0].connect(net.now, as_linux);
    net.run(LONG, willing);
    net.hosts[0].disconnect(net.now, id).unwrap();
    net.run(Duration::from_secs(60), |_, _, _, _| ());
    assert_eq!(net.log[0][1..], [Event::DisconnectUnanswered]);
    net.run(LONG, |_, _, _, _| ());
    assert_eq!(net.log[0][2..], [Event::DisconnectTimedOut, Event::TimewaitExit]);
    assert_eq!(net.log[1][1..], [Event::Disconnected]);
}

#[test]
fn a_restarted_peer_that_reuses_a_queue_pair_number_ends_the_stale_connection() {
    let mut net = Net::new(None);
    net.hosts[0].connect(net.now, req(1));
    net.run(LONG, willing);
    net.hosts[0] = Cm::new(1000);
    net.hosts[0].connect(net.now, req(1));
    net.run(LONG, willing);
    assert_eq!(reasons(&net.log[0]), [10]);
    assert_eq!(net.log[1][1..], [Event::Disconnected, Event::TimewaitExit]);
}

#[test]
fn notify_stands_in_for_a_lost_rtu_and_too_much_private_data_changes_nothing() {
    let mut net = Net::new(Some((2, Fault::Lost)));
    net.hosts[0].connect(net.now, req(1));
    net.run(Duration::ZERO, |cm, now, id, event| {
        if let Heard::Request(_) = event {
            let refused = cm.accept(now, id, endpoint(1), &[0; 197]);
            assert_eq!(refused, Err(Error::PrivateData(TooLong { length: 197, limit: 196 })));
        }
        willing(cm, now, id, event);
    });
    let passive = CommId(78);
    assert_eq!(net.hosts[1].notify(passive), Ok(()));
    assert_eq!(net.hosts[1].poll_event(), Some((passive, Event::Established)));
    assert_eq!(net.hosts[1].notify(passive), Err(Error::WrongState(State::Established)));
}

#[test]
fn one_manager_holds_both_ends_of_ten_thousand_connections() {
    let mut net = Net::new(None);
    for qpn in 1..=10_000 {
        let mut req = Req { transport: Transport::Xrc, ..req(qpn) };
        req.path.destination = GIDS[0];
        net.hosts[0].connect(net.now, req);
    }
    net.run(LONG, willing);
    assert_eq!(net.log[0].iter().filter(|&event| *event == Event::Established).count(), 10_000);
}

#[test]
fn refused_requests_are_remembered_up_to_a_limit() {
    let (mut net, count) = (Net::new(None), MAX_LINGERING + 100);
    for qpn in 0..count {
        net.hosts[0].connect(net.now, req(qpn as u32));
    }
    net.run(Duration::ZERO, |cm, now, id, _| cm.release(now, id));
    assert_eq!((reasons(&net.log[0]).len(), net.hosts[1].len()), (count, MAX_LINGERING));
    net.run(LONG, willing);
    assert!(net.hosts.iter().all(Cm::is_empty));
}

#[test]
fn a_request_has_its_fields_where_the_specification_puts_them() {
    let mad =
        Message { transaction: 1, sender: CommId(2), receiver: CommId(0), body: Body::Req(req(0x010203)) }.encode();
    assert_eq!(mad[..4], [1, 7, 2, 3]);
    let fields = [1, 2, 3, 4, 0, 0, 0, 3, 0, 0, 0, 0x81, 0xab, 0xcd, 0xef, 0x86, 0xff, 0xff, 0x35, 0xf8];
    assert_eq!(mad[24 + 32..][..20], fields);
    assert_eq!(mad[24 + 88..][..8], [0x12, 0x34, 0x50, 0, 8, 64, 0, 0x70]);
    assert_eq!(&mad[24 + 140..][..5], b"hello");
    assert_eq!(Message::decode(&mad[..255]), Err(DecodeError::Truncated(255)));
}
