//! Requests, their buffers and their failures.

use softfabric::{Access, Done, ErrorKind, Remote, Setup};

use crate::{LINKS, connect, listening, options, pair};

fn pattern(length: usize, seed: u64) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(seed);
    std::iter::repeat_with(|| random.u8(..)).take(length).collect()
}

#[test]
fn every_kind_of_request_moves_every_byte() {
    for link in LINKS {
        let (device, mut client, mut server) = pair(options().link(link));
        for length in [0, 1, 32, 33, 5000, (1 << 20) + 1] {
            let (bytes, memory) = (pattern(length, 1), device.expose(length + 2, Access::ReadWrite).unwrap());
            server.receive(device.buffer(length + 1).unwrap()).unwrap();
            let buffer = client.send(device.buffer_from(&bytes).unwrap()).unwrap().wait().unwrap();
            assert!(server.next_message().unwrap()[..] == bytes);

            let middle = memory.remote().part(1, length as u64).unwrap();
            client.write(buffer, middle).unwrap().wait().unwrap();
            let whole = client.read(device.buffer(length + 2).unwrap(), memory.remote()).unwrap().wait().unwrap();
            let mut seen = vec![1; length + 2];
            memory.read_at(0, &mut seen);
            assert!(whole[..] == seen && seen == [&[0], &bytes[..], &[0]].concat(), "{length} bytes on {link:?}");
        }
        let word = device.expose(8, Access::ReadWrite).unwrap();
        word.write_at(0, &5_u64.to_ne_bytes());
        assert_eq!(client.compare_swap(word.remote(), 4, 9).unwrap().wait().unwrap(), 5);
        assert_eq!(client.compare_swap(word.remote(), 5, 7).unwrap().wait().unwrap(), 5);
        assert_eq!(client.fetch_add(word.remote(), 1).unwrap().wait().unwrap(), 7);
    }
}

/// Small requests end within their call and the others later, yet each buffer must come back with its own id.
#[test]
fn a_full_pipeline_of_mixed_requests_completes_in_order() {
    const DEPTH: usize = 4;
    for link in LINKS {
        let (device, listener) = listening(options().link(link));
        let (mut client, _server) = connect(&device, &listener, [Setup::new().depth(DEPTH as u32), Setup::new()]);
        let memory = device.expose(128, Access::ReadWrite).unwrap();
        let (counter, place) = (memory.remote(), memory.remote().part(8, 100).unwrap());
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
    }
}

#[test]
fn a_request_past_the_depth_is_refused_and_keeps_its_buffer() {
    let (device, listener) = listening(options());
    let (mut client, mut server) = connect(&device, &listener, [Setup::new().depth(1), Setup::new()]);
    let first = client.send(device.buffer_from(b"first").unwrap()).unwrap().id();
    let error = client.send(device.buffer_from(b"second").unwrap()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::QueueFull);

    // The first has been waiting for this.
    assert_eq!(&server.receive(device.buffer(9).unwrap()).unwrap().wait().unwrap()[..], b"first");
    assert_eq!(client.next_completion().unwrap().id, first);
    client.send(error.into_buffer().unwrap()).unwrap();
    assert_eq!(&server.receive(device.buffer(9).unwrap()).unwrap().wait().unwrap()[..], b"second");
}

#[test]
fn a_failed_request_says_why_and_gives_its_buffer_back() {
    let (device, mut client, _server) = pair(options());
    let memory = device.expose(8, Access::Read).unwrap();
    let error = client.write(device.buffer_from(b"nine byte").unwrap(), memory.remote()).unwrap_err();
    assert!(error.to_string().contains("9 bytes do not fit"), "{error}");

    let error = client.write(device.buffer_from(b"denied").unwrap(), memory.remote()).unwrap().wait().unwrap_err();
    assert!(error.kind() == ErrorKind::RemoteAccess && error.to_string().contains("REMOTE_WRITE"), "{error:?}");
    let buffer = error.into_buffer().unwrap();
    assert_eq!(&buffer[..], b"denied");
    let next = client.read(buffer, memory.remote()).and_then(|read| read.wait()).unwrap_err();
    assert_eq!(next.kind(), ErrorKind::Disconnected);
}

#[test]
fn a_peer_reaches_neither_dropped_memory_nor_more_than_was_exposed() {
    for is_dropped in [false, true] {
        let (device, mut client, _server) = pair(options());
        let memory = device.expose(8, Access::ReadWrite).unwrap();
        let forged = Remote { length: 9, ..memory.remote() };
        let _kept = (!is_dropped).then_some(memory);
        let write = client.write(device.buffer(if is_dropped { 8 } else { 9 }).unwrap(), forged).unwrap();
        assert_eq!(write.wait().unwrap_err().kind(), ErrorKind::RemoteAccess);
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
