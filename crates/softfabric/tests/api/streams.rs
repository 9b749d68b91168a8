//! Steady streams of requests. Only these last long enough for the same-host link to put them in its ring.

use std::collections::VecDeque;
use std::time::{Duration, Instant};
use std::{env, thread};

use softfabric::{Access, Buffer, Completion, Connection, Device, Done, RequestId, Result, Setup};

use crate::harness::{Side, connected};
use crate::{LINKS, TIMEOUT, options};

const DEPTH: usize = 64;
const STREAM: u64 = 5000;
/// The link has one way for what fits a slot of its ring, another for what fits the ring, and a third for the rest.
const LENGTHS: [usize; 4] = [8, 200, 5000, 40_000];

fn deep() -> Setup {
    Setup::new().depth(DEPTH as u32)
}

fn numbered(number: u64, length: usize) -> Vec<u8> {
    number.to_ne_bytes().repeat(length / 8)
}

/// A side that spins is one that the link can leave requests to.
fn spin(connection: &mut Connection) -> Result<Completion> {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        if let Some(completion) = connection.poll()? {
            return Ok(completion);
        }
        assert!(Instant::now() < deadline, "no completion came");
        thread::yield_now();
    }
}

/// Keeps the queue full of requests, and checks that they end in order. Each buffer is used again as soon as it is back.
fn stream(
    (device, connection): (&Device, &mut Connection),
    (count, length): (u64, usize),
    post: impl Fn(&mut Connection, Buffer, u64) -> Result<RequestId>,
    check: impl Fn(&Done, u64),
) -> Result<()> {
    let (mut in_flight, mut spare) = (VecDeque::new(), None);
    for number in 0..count + DEPTH as u64 {
        if let Some(oldest) = number.checked_sub(DEPTH as u64) {
            let completion = spin(connection)?;
            assert_eq!(Some(completion.id), in_flight.pop_front());
            spare = completion.outcome.inspect(|done| check(done, oldest))?.into_buffer();
        }
        if number < count {
            let mut buffer = spare.take().map_or_else(|| device.buffer(length), Ok)?;
            buffer.set_len(length);
            buffer.copy_from_slice(&numbered(number, length));
            in_flight.push_back(post(connection, buffer, number)?);
        }
    }
    Ok(())
}

fn receive(connection: &mut Connection, mut buffer: Buffer, _: u64) -> Result<RequestId> {
    buffer.fill(0xff);
    Ok(connection.receive(buffer)?.id())
}

/// Polls, with nothing to complete, until the client's one message says that its stream has ended.
fn poll_until_told(device: &Device, server: &mut Connection) -> Result<()> {
    server.receive(device.buffer(1)?)?;
    spin(server)?.outcome.map(drop)
}

fn say_ended(side: &Side, device: &Device, client: &mut Connection) -> Result<()> {
    client.send(device.buffer(1)?)?.wait().map(|_| side.meet())
}

/// `API_TEST_MESSAGES=N` sends another number of them.
#[test]
fn a_buffer_that_is_used_again_after_each_send_never_changes_a_message() {
    let count: u64 = env::var("API_TEST_MESSAGES").map_or(20_000, |text| text.parse().expect("a number of messages"));
    connected(
        options(),
        deep,
        |_, device, client| {
            let mut buffer = device.buffer(8)?;
            for number in 0..count {
                buffer.copy_from_slice(&number.to_ne_bytes());
                buffer = client.send(buffer)?.wait()?;
            }
            Ok(())
        },
        |_, device, server| {
            (0..DEPTH).try_for_each(|_| server.receive(device.buffer(8)?).map(drop))?;
            for number in 0..count {
                let message = spin(server)?.outcome?.into_buffer().unwrap();
                assert_eq!(u64::from_ne_bytes(message[..].try_into().unwrap()), number);
                server.receive(message)?;
                // The pause leaves the sender with requests that the receiver has not taken.
                if number % 1000 == 999 {
                    thread::sleep(Duration::from_millis(1));
                }
            }
            Ok(())
        },
    );
}

#[test]
fn a_stream_of_sends_arrives_whole_and_in_order() {
    let immediate = |number: u64| number.is_multiple_of(3).then_some(number as u32);
    for length in LENGTHS {
        let send = |client: &mut Connection, buffer, number| match immediate(number) {
            Some(data) => Ok(client.send_with_immediate(buffer, data)?.id()),
            None => Ok(client.send(buffer)?.id()),
        };
        let is_sent = |done: &Done, _| assert!(matches!(done, Done::Sent(_)));
        let is_received = |done: &Done, number| {
            let Done::Received(message) = done else { panic!("{done:?}") };
            assert!(message[..] == numbered(number, length), "message {number} of {length} bytes is wrong");
            assert_eq!(message.immediate(), immediate(number));
        };
        connected(
            options(),
            deep,
            |_, device, client| stream((device, client), (STREAM, length), send, is_sent),
            |_, device, server| stream((device, server), (STREAM, length), receive, is_received),
        );
    }
}

#[test]
fn each_write_of_a_stream_has_landed_when_its_immediate_data_comes() {
    const COUNT: u64 = 1000;
    for length in LENGTHS {
        connected(
            options(),
            deep,
            |side, device, client| {
                let remote = side.remote();
                let write = |client: &mut Connection, buffer, number| {
                    let place = remote.part(number * length as u64, length as u64).unwrap();
                    Ok(client.write_with_immediate(buffer, place, number as u32)?.id())
                };
                stream((device, client), (COUNT, length), write, |done, _| assert!(matches!(done, Done::Written(_))))
            },
            |side, device, server| {
                let memory = side.expose(device, COUNT as usize * length, Access::ReadWrite)?;
                stream((device, server), (COUNT, 8), receive, |done, number| {
                    let Done::PeerWrote(notice, written) = done else { panic!("{done:?}") };
                    assert_eq!((notice.immediate(), *written as usize), (Some(number as u32), length));
                    let mut found = vec![0xff; length];
                    memory.read_at(number as usize * length, &mut found);
                    assert!(found == numbered(number, length), "write {number} of {length} bytes is wrong");
                })
            },
        );
    }
}

#[test]
fn a_stream_of_reads_finds_what_a_stream_of_writes_left() {
    const PLACES: u64 = 100;
    for (link, length) in LINKS.into_iter().flat_map(|link| LENGTHS.map(|length| (link, length))) {
        let last_written = |number| numbered(STREAM - PLACES + number % PLACES, length);
        connected(
            options().link(link),
            deep,
            |side, device, client| {
                let remote = side.remote();
                let place = |number| remote.part(number % PLACES * length as u64, length as u64).unwrap();
                let write = |client: &mut Connection, buffer, number| Ok(client.write(buffer, place(number))?.id());
                stream((device, client), (STREAM, length), write, |done, _| assert!(matches!(done, Done::Written(_))))?;
                let read = |client: &mut Connection, buffer, number| Ok(client.read(buffer, place(number))?.id());
                stream((device, client), (STREAM, length), read, |done, number| {
                    let is_right = matches!(done, Done::Read(buffer) if buffer[..] == last_written(number));
                    assert!(is_right, "read {number} of {length} bytes on {link:?} is wrong");
                })?;
                say_ended(side, device, client)
            },
            |side, device, server| {
                let memory = side.expose(device, PLACES as usize * length, Access::ReadWrite)?;
                poll_until_told(device, server)?;
                let mut found = vec![0; PLACES as usize * length];
                memory.read_at(0, &mut found);
                assert!(found == (0..PLACES).flat_map(last_written).collect::<Vec<_>>());
                side.meet();
                Ok(())
            },
        );
    }
}

#[test]
fn each_atomic_of_a_stream_runs_once_and_in_its_turn() {
    for link in LINKS {
        connected(
            options().link(link),
            deep,
            |side, device, client| {
                let word = side.remote();
                let count_on = |client: &mut Connection, _, number: u64| match number % 2 {
                    0 => Ok(client.fetch_add(word, 1)?.id()),
                    _ => Ok(client.compare_swap(word, number, number + 1)?.id()),
                };
                stream((device, client), (STREAM, 8), count_on, |done, number| {
                    assert!(matches!(done, Done::Fetched(old) if *old == number), "atomic {number} gave {done:?}");
                })?;
                say_ended(side, device, client)
            },
            |side, device, server| {
                let (word, mut found) = (side.expose(device, 8, Access::ReadWrite)?, [0; 8]);
                poll_until_told(device, server)?;
                word.read_at(0, &mut found);
                assert_eq!(u64::from_ne_bytes(found), STREAM);
                side.meet();
                Ok(())
            },
        );
    }
}
