//! Requests, their buffers and their failures.

use softfabric::{Access, Connection, Device, Done, ErrorKind, Remote, Setup};

use crate::harness::{Side, connected, exposing};
use crate::{LINKS, options};

fn pattern(length: usize, seed: u64) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(seed);
    std::iter::repeat_with(|| random.u8(..)).take(length).collect()
}

#[test]
fn every_kind_of_request_moves_every_byte() {
    const LENGTHS: [usize; 6] = [0, 1, 32, 33, 5000, (1 << 20) + 1];
    let framed = |length| [&[0], &pattern(length, 1)[..], &[0]].concat();
    for link in LINKS {
        connected(
            options().link(link),
            Setup::new,
            |side, device, client| {
                for length in LENGTHS {
                    let remote = side.remote();
                    let buffer = client.send(device.buffer_from(&pattern(length, 1))?)?.wait()?;
                    client.write(buffer, remote.part(1, length as u64).unwrap())?.wait()?;
                    let whole = client.read(device.buffer(length + 2)?, remote)?.wait()?;
                    assert!(whole[..] == framed(length), "{length} bytes on {link:?}");
                    side.meet();
                }
                let word = side.remote();
                side.meet();
                assert_eq!(client.compare_swap(word, 4, 9)?.wait()?, 5);
                assert_eq!(client.compare_swap(word, 5, 7)?.wait()?, 5);
                assert_eq!(client.fetch_add(word, 1)?.wait()?, 7);
                side.meet();
                Ok(())
            },
            |side, device, server| {
                for length in LENGTHS {
                    server.receive(device.buffer(length + 1)?)?;
                    let memory = side.expose(device, length + 2, Access::ReadWrite)?;
                    assert!(server.next_message()?[..] == pattern(length, 1));
                    side.meet();
                    let mut seen = vec![1; length + 2];
                    memory.read_at(0, &mut seen);
                    assert!(seen == framed(length), "{length} bytes on {link:?}");
                }
                let word = side.expose(device, 8, Access::ReadWrite)?;
                word.write_at(0, &5_u64.to_ne_bytes());
                side.meet();
                // The word must last until the client has done with it.
                side.meet();
                Ok(())
            },
        );
    }
}

/// Small requests end within their call and the others later, yet each buffer must come back with its own id.
#[test]
fn a_full_pipeline_of_mixed_requests_completes_in_order() {
    const DEPTH: usize = 4;
    for link in LINKS {
        let client = |side: &Side, device: &Device, client: &mut Connection| {
            let counter = side.remote();
            let place = counter.part(8, 100).unwrap();
            let (mut random, mut expected, mut additions) =
                (fastrand::Rng::with_seed(7), std::collections::VecDeque::new(), 0);
            for turn in 0..2000_u64 {
                while expected.len() == DEPTH || !expected.is_empty() && random.bool() {
                    let (completion, (id, mark)) = (client.next_completion().unwrap(), expected.pop_front().unwrap());
                    let found = match completion.outcome.unwrap() {
                        Done::Written(buffer) => u64::from_ne_bytes(buffer[..8].try_into().unwrap()),
                        Done::Fetched(old) => old,
                        other => panic!("{other:?}"),
                    };
                    assert_eq!((completion.id, found), (id, mark));
                }
                expected.push_back(if random.u8(..8) == 0 {
                    additions += 1;
                    (client.fetch_add(counter, 1).unwrap().id(), additions - 1)
                } else {
                    let bytes = turn.to_ne_bytes().repeat(if random.u8(..8) == 0 { 12 } else { 1 });
                    (client.write(device.buffer_from(&bytes).unwrap(), place).unwrap().id(), turn)
                });
            }
            side.meet();
            Ok(())
        };
        connected(options().link(link), || Setup::new().depth(DEPTH as u32), client, exposing(128, Access::ReadWrite));
    }
}

#[test]
fn a_request_past_the_depth_is_refused_and_keeps_its_buffer() {
    connected(
        options(),
        || Setup::new().depth(1),
        |side, device, client| {
            let first = client.send(device.buffer_from(b"first")?)?.id();
            let error = client.send(device.buffer_from(b"second")?).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::QueueFull);
            // The first has been waiting for the receive that follows this.
            side.meet();
            assert_eq!(client.next_completion()?.id, first);
            client.send(error.into_buffer().unwrap()).map(drop)
        },
        |side, device, server| {
            side.meet();
            assert_eq!(&server.receive(device.buffer(9)?)?.wait()?[..], b"first");
            assert_eq!(&server.receive(device.buffer(9)?)?.wait()?[..], b"second");
            Ok(())
        },
    );
}

#[test]
fn a_failed_request_says_why_and_gives_its_buffer_back() {
    connected(
        options(),
        Setup::new,
        |side, device, client| {
            let remote = side.remote();
            let error = client.write(device.buffer_from(b"nine byte")?, remote).unwrap_err();
            assert!(error.to_string().contains("9 bytes do not fit"), "{error}");

            let error = client.write(device.buffer_from(b"denied")?, remote)?.wait().unwrap_err();
            assert!(error.kind() == ErrorKind::RemoteAccess && error.to_string().contains("REMOTE_WRITE"), "{error:?}");
            let buffer = error.into_buffer().unwrap();
            assert_eq!(&buffer[..], b"denied");
            let next = client.read(buffer, remote).and_then(|read| read.wait()).unwrap_err();
            assert_eq!(next.kind(), ErrorKind::Disconnected);
            side.meet();
            Ok(())
        },
        exposing(8, Access::Read),
    );
}

#[test]
fn a_peer_reaches_neither_dropped_memory_nor_more_than_was_exposed() {
    for is_dropped in [false, true] {
        connected(
            options(),
            Setup::new,
            |side, device, client| {
                let forged = Remote { length: 9, ..side.remote() };
                side.meet();
                let write = client.write(device.buffer(if is_dropped { 8 } else { 9 })?, forged)?;
                assert_eq!(write.wait().unwrap_err().kind(), ErrorKind::RemoteAccess);
                side.meet();
                Ok(())
            },
            |side, device, _| {
                let _kept = (!is_dropped).then_some(side.expose(device, 8, Access::ReadWrite)?);
                side.meet();
                // What is kept must last until the client has done with it.
                side.meet();
                Ok(())
            },
        );
    }
}

#[test]
#[should_panic(expected = "pass the end of 8 exposed bytes")]
fn a_copy_stays_inside_exposed_memory() {
    options().open().unwrap().expose(8, Access::Read).unwrap().read_at(1, &mut [0; 8]);
}

#[test]
fn threads_that_write_exposed_memory_at_once_lose_no_bytes_and_tear_no_word() {
    let memory = options().open().unwrap().expose(27, Access::ReadWrite).unwrap();
    std::thread::scope(|scope| {
        // The threads' own ranges meet inside the third word. Both threads also write the whole first word.
        for (own, mark) in [(8..19, 0x55), (19..27, 0xaa)] {
            let memory = &memory;
            scope.spawn(move || {
                let mut seen = [0; 27];
                for round in 0..200_000_u32 {
                    let bytes = &[round as u8; 11][..own.len()];
                    memory.write_at(0, &[mark; 8]);
                    memory.write_at(own.start, bytes);
                    memory.read_at(0, &mut seen);
                    assert_eq!(&seen[own.clone()], bytes);
                    assert_eq!(seen[..8], [seen[0]; 8]);
                }
            });
        }
    });
}
