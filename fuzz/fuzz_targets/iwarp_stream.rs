//! No TCP stream makes the iWARP parsers panic, and how it is split changes nothing.
#![no_main]

use proto::iwarp::Deframer;
use wire::iwarp::{Cause, Frame, Header, Role, Segment};

type Segments = Vec<(Header, Vec<u8>)>;

fn parse<'a>(mut pieces: impl Iterator<Item = &'a [u8]>) -> (Segments, Result<(), Cause>) {
    let (mut deframer, mut segments) = (Deframer::default(), Vec::new());
    let outcome = pieces.try_for_each(|piece| {
        deframer.feed(piece, |segment| {
            segments.push((segment.header, segment.payload.to_vec()));
            Ok(())
        })
    });
    (segments, outcome)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&step, bytes)) = input.split_first() else { return };
    let step = usize::from(step) + 1;
    assert_eq!(parse(bytes.chunks(step)), parse([bytes].into_iter()));
    // Few inputs have a good CRC, so each is also taken as a segment and given one.
    if let Ok(segment) = Segment::parse(&bytes[..bytes.len().min(u16::MAX.into())]) {
        let mut fpdu = Vec::new();
        segment.emit(&mut fpdu);
        assert_eq!(parse(fpdu.chunks(step)), (vec![(segment.header, segment.payload.to_vec())], Ok(())));
    }
    if let Ok(Some(frame)) = Frame::parse(Role::Request, &[b"MPA ID Req Frame", bytes].concat()) {
        assert_eq!(Frame::parse(Role::Request, &frame.encode()), Ok(Some(frame)));
    }
});
