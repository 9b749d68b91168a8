//! MPA's framing and negotiation, and the order in which a stream sends.

use fastrand::Rng;
use softfabric_proto::iwarp::negotiate::{self, Mismatch};
use softfabric_proto::iwarp::{self, Deframer, Depths, Fault, Negotiated, ReadyToReceive, Stream};
use softfabric_proto::message::{NakReason, Target, Work};
use verbs::{ImmOrInvalidate, Operation, Remote};
use wire::Rkey;
use wire::iwarp::{
    AtomicOperation, Cause, Enhanced, Frame, FrameError, Header, MAX_PAYLOAD, Message, Readiness, Role, Segment,
    Terminate,
};

use crate::host::Host;

type Parsed = (Vec<(Header, Vec<u8>)>, Result<bool, Cause>);

fn random_segment(random: &mut Rng) -> (Header, Vec<u8>) {
    let buffer = Remote { rkey: Rkey(random.u32(..)), address: random.u64(..) };
    let (solicited, word, long) = (random.bool(), random.u32(..), random.u64(..));
    let swap = AtomicOperation::CompareSwap { compare: long, compare_mask: 1, swap: !long, swap_mask: 2 };
    let messages = [
        Message::Write(buffer),
        Message::ReadResponse(buffer),
        Message::Send { solicited, invalidate: None },
        Message::Send { solicited, invalidate: Some(Rkey(word)) },
        Message::Terminate(Terminate { cause: Cause(word as u16), quotes: 0 }),
        Message::ReadRequest { sink: buffer, length: word, source: Remote::default() },
        Message::Immediate { solicited, data: long },
        Message::AtomicRequest {
            id: word,
            word: buffer,
            operation: AtomicOperation::FetchAdd { add: long, boundaries: 3 },
        },
        Message::AtomicRequest { id: word, word: buffer, operation: swap },
        Message::AtomicResponse { id: word, original: long },
    ];
    let kind = random.usize(..messages.len());
    let longest = if kind < 5 { random.choice([0, 5, 300, MAX_PAYLOAD as usize]).unwrap() } else { 0 };
    let mut payload = vec![0; random.usize(..=longest)];
    random.fill(&mut payload);
    let (sequence, offset) = messages[kind].queue().map_or((0, 0), |_| (random.u32(..), random.u32(..)));
    (Header { message: messages[kind], is_last: kind >= 5 || random.bool(), sequence, offset }, payload)
}

fn random_stream(random: &mut Rng) -> (Vec<(Header, Vec<u8>)>, Vec<u8>) {
    let (segments, mut bytes): (Vec<_>, _) = ((0..12).map(|_| random_segment(random)).collect(), Vec::new());
    segments.iter().for_each(|(header, payload)| Segment { header: *header, payload }.emit(&mut bytes));
    (segments, bytes)
}

fn parse(mut bytes: &[u8], mut next_length: impl FnMut() -> usize) -> Parsed {
    let (mut deframer, mut segments) = (Deframer::default(), Vec::new());
    while !bytes.is_empty() {
        let piece = bytes.split_off(..next_length().min(bytes.len())).unwrap();
        let fed = deframer.feed(piece, |segment| {
            segments.push((segment.header, segment.payload.to_vec()));
            Ok(())
        });
        if let Err(cause) = fed {
            return (segments, Err(cause));
        }
    }
    (segments, Ok(deframer.is_between_fpdus()))
}

#[test]
fn a_stream_parses_the_same_however_it_is_split() {
    for seed in 0..200 {
        let random = &mut Rng::with_seed(seed);
        let (segments, bytes) = random_stream(random);
        for longest in [1, 7, 1500, 200_000] {
            assert!(parse(&bytes, || random.usize(..=longest)) == (segments.clone(), Ok(true)), "seed {seed}");
        }
    }
}

#[test]
fn a_damaged_stream_stops_at_the_same_place_however_it_is_split() {
    for seed in 0..500 {
        let random = &mut Rng::with_seed(seed);
        let (segments, mut bytes) = random_stream(random);
        let reach = if random.bool() { bytes.len() } else { 24 };
        bytes[random.usize(..reach)] ^= 1 << random.u8(..8);
        let whole = parse(&bytes, || usize::MAX);
        assert!(whole.1 != Ok(true) && segments.starts_with(&whole.0) && whole.0.len() < segments.len(), "seed {seed}");
        assert!(parse(&bytes, || random.usize(..100)) == whole, "seed {seed}");
    }
}

const DEPTHS: Depths = Depths { ird: 4, ord: 8 };

#[test]
fn a_frame_is_whole_only_with_its_last_byte() {
    let frame = negotiate::request(2, DEPTHS, b"private");
    let bytes = frame.encode();
    for length in 0..bytes.len() {
        assert_eq!(Frame::parse(Role::Request, &bytes[..length]), Ok(None));
        assert!(length + Frame::missing(Role::Request, &bytes[..length]).unwrap() <= bytes.len());
    }
    assert_eq!(Frame::parse(Role::Request, &bytes), Ok(Some(frame)));
    assert_eq!(Frame::parse(Role::Reply, &bytes), Err(FrameError::Key));
}

#[test]
fn both_sides_settle_on_the_older_revision() {
    for (active, passive, ready_to_receive) in [(2, 2, Some(ReadyToReceive::Write)), (2, 1, None), (1, 2, None)] {
        let (reply, terms) = negotiate::accept(&negotiate::request(active, DEPTHS, &[]), passive, DEPTHS, &[]);
        let concluded = negotiate::conclude(DEPTHS, &reply).unwrap();
        assert_eq!(
            (reply.revision, terms.ready_to_receive, concluded.ready_to_receive),
            (active.min(passive), ready_to_receive, ready_to_receive)
        );
        assert_eq!(concluded.depths.ord, if ready_to_receive.is_some() { DEPTHS.ird } else { DEPTHS.ord });
    }
}

#[test]
fn a_reply_with_markers_or_a_greeting_that_was_not_offered_is_refused() {
    let reply = negotiate::accept(&negotiate::request(2, DEPTHS, &[]), 2, DEPTHS, &[]).0;
    assert_eq!(negotiate::conclude(DEPTHS, &Frame { wants_markers: true, ..reply.clone() }), Err(Mismatch::Markers));
    let enhanced = Some(Enhanced { ird: 1, ord: 1, readiness: Some(Readiness { send: true, ..Readiness::default() }) });
    assert_eq!(negotiate::conclude(DEPTHS, &Frame { enhanced, ..reply }), Err(Mismatch::Readiness));
}

fn sent_for(terms: Negotiated, requests: &[Work]) -> usize {
    let mut stream = Stream::new(terms);
    requests.iter().for_each(|&work| stream.post(work, Remote::default()));
    std::iter::from_fn(|| stream.poll_segment()).count()
}

#[test]
fn requests_wait_for_the_read_depth_a_fence_and_the_active_side() {
    let terms = Negotiated { is_active: true, depths: Depths { ird: 0, ord: 2 }, ready_to_receive: None };
    let (read, send) =
        (Work::new(Operation::Read(Remote::default()), 8), Work::new(Operation::Send(ImmOrInvalidate::None), 8));
    assert_eq!(sent_for(terms, &[read, send, read, read, send]), 3);
    assert_eq!(sent_for(terms, &[read, Work { fence: true, ..send }]), 1);
    assert_eq!(sent_for(Negotiated { ready_to_receive: Some(ReadyToReceive::Read), ..terms }, &[read, read]), 2);
    assert_eq!(sent_for(Negotiated { is_active: false, ..terms }, &[send]), 0);
}

/// Serves sends and writes, and issues nothing that has a response.
impl iwarp::Host for Host {
    fn target(&mut self) -> &mut impl Target {
        self
    }

    fn update(&mut self, _: Remote, _: AtomicOperation) -> Result<u64, NakReason> {
        Err(NakReason::Access)
    }

    fn deliver(&mut self, _: usize, _: u32, _: &[u8]) -> Result<(), NakReason> {
        Err(NakReason::Operation)
    }
}

fn carry(from: &mut Stream, to: &mut Stream, host: &mut Host) -> Result<(), Fault> {
    std::iter::from_fn(|| from.poll_segment()).try_for_each(|sent| {
        to.handle_segment(Segment { header: sent.header, payload: &vec![7; sent.length as usize] }, host)
    })
}

#[test]
fn each_ready_to_receive_message_frees_the_passive_side_and_takes_no_receive() {
    for ready_to_receive in [ReadyToReceive::Write, ReadyToReceive::Read, ReadyToReceive::Send].map(Some) {
        let depths = Depths { ird: 0, ord: 0 };
        let [mut active, mut passive] =
            [true, false].map(|is_active| Stream::new(Negotiated { is_active, depths, ready_to_receive }));
        let mut host = Host { receives: 1, ..Host::default() };
        passive.post(Work::new(Operation::Send(ImmOrInvalidate::None), 3), Remote::default());
        assert!(passive.poll_segment().is_none());
        assert_eq!(carry(&mut active, &mut passive, &mut Host::default()), Ok(()));
        assert_eq!(carry(&mut passive, &mut active, &mut host), Ok(()));
        assert_eq!(host.received[0].1, [7; 3]);
    }
}

#[test]
fn segments_out_of_place_end_the_stream() {
    let (send, terms) = (
        Message::Send { solicited: false, invalidate: None },
        Negotiated { is_active: false, depths: DEPTHS, ready_to_receive: None },
    );
    let cases = [
        (send, 2, 0, Cause::SEQUENCE),
        (send, 1, 8, Cause::OFFSET),
        (Message::ReadResponse(Remote::default()), 0, 0, Cause::OPCODE),
        (Message::AtomicResponse { id: 0, original: 0 }, 1, 0, Cause::OPCODE),
    ];
    for (message, sequence, offset, cause) in cases {
        let segment = Segment { header: Header { message, is_last: true, sequence, offset }, payload: &[] };
        let mut host = Host { receives: 1, ..Host::default() };
        assert_eq!(Stream::new(terms).handle_segment(segment, &mut host), Err(Fault::Protocol(cause)));
    }
}
