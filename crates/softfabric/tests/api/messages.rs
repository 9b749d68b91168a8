//! Immediate data, chains of buffers, and shared receive queues.

use softfabric::{Access, Done, ErrorKind, Link, Result, Setup};

use crate::{LINKS, connect, listening, options, pair};

#[test]
fn immediate_data_comes_with_a_send_or_a_write_and_not_after() -> Result<()> {
    let (device, mut client, mut server) = pair(options());
    let memory = device.expose(8, Access::ReadWrite)?;
    server.receive(device.buffer(8)?)?;
    let buffer = client.send_with_immediate(device.buffer_from(b"abc")?, 0x0102_0304)?.wait()?;
    let message = server.next_message()?;
    assert_eq!((&message[..], message.immediate()), (&b"abc"[..], Some(0x0102_0304)));

    server.receive(message)?;
    let buffer = client.write_with_immediate(buffer, memory.remote(), 7)?.wait()?;
    let Done::PeerWrote(notice, 3) = server.next_completion()?.outcome? else { panic!("no write of 3 bytes") };
    let mut written = [0; 3];
    memory.read_at(0, &mut written);
    assert_eq!((&written, notice.len(), notice.immediate()), (b"abc", 0, Some(7)));

    server.receive(notice)?;
    client.send(buffer)?;
    assert_eq!(server.next_message()?.immediate(), None);
    Ok(())
}

#[test]
fn iwarp_refuses_immediate_data_on_a_send_and_gives_the_buffer_back() -> Result<()> {
    let (device, mut client, _server) = pair(options().link(Link::Iwarp));
    let error = client.send_with_immediate(device.buffer(1)?, 1).unwrap_err();
    assert_eq!((error.kind(), error.into_buffer().map(|buffer| buffer.len())), (ErrorKind::InvalidInput, Some(1)));
    Ok(())
}

#[test]
fn a_chain_is_gathered_and_scattered_in_order() -> Result<()> {
    for link in LINKS {
        let (device, listener) = listening(options().link(link));
        let (mut client, mut server) = connect(&device, &listener, [3, 3].map(|most| Setup::new().chain_length(most)));
        server.receive(device.buffer(4)?.chain(device.buffer(4)?.chain(device.buffer(4)?)))?;
        let chain = client.send(device.buffer_from(b"ab")?.chain(device.buffer_from(b"cdefg")?))?.wait()?;
        let mut message = server.next_message()?;
        assert_eq!((message.total_len(), &message[..]), (7, &b"abcd"[..]));
        assert_eq!(message.unchain().iter().map(|part| &part[..]).collect::<Vec<_>>(), [&b"efg"[..], b""]);

        let memory = device.expose(7, Access::ReadWrite)?;
        let chain = client.write(chain, memory.remote())?.wait()?;
        assert_eq!(&client.read(device.buffer(7)?, memory.remote())?.wait()?[..], b"abcdefg");
        if link == Link::Roce {
            let read = client.read(device.buffer(6)?.chain(device.buffer(1)?), memory.remote())?.wait()?;
            assert_eq!((&read[..], &read.chained()[0][..]), (&b"abcdef"[..], &b"g"[..]));
        }
        let error = client.send(chain.chain(device.buffer(1)?).chain(device.buffer(1)?)).unwrap_err();
        assert_eq!(error.into_buffer().map(|buffer| buffer.chained().len()), Some(3));
    }
    Ok(())
}

#[test]
fn connections_share_receives_and_one_that_is_dropped_keeps_none() -> Result<()> {
    for link in LINKS {
        let (device, listener) = listening(options().link(link));
        let shared = device.shared_receive_queue(2, 1)?;
        let [mut one, mut other] =
            [(); 2].map(|()| connect(&device, &listener, [Setup::new(), Setup::new().shared_receives(&shared)]));
        let ids = [shared.receive(device.buffer(8)?)?, shared.receive(device.buffer(8)?)?];
        assert_eq!(shared.receive(device.buffer(8)?).unwrap_err().kind(), ErrorKind::QueueFull);
        assert_eq!(one.1.receive(device.buffer(8)?).unwrap_err().kind(), ErrorKind::InvalidInput);

        other.0.send(device.buffer_from(b"first")?)?;
        let completion = other.1.next_completion()?;
        assert_eq!((completion.id, &completion.outcome?.into_buffer().unwrap()[..]), (ids[0], &b"first"[..]));

        // The read ends after the message before it has been placed.
        let memory = device.expose(1, Access::Read)?;
        one.0.send(device.buffer_from(b"unread")?)?;
        one.0.read(device.buffer(1)?, memory.remote())?.wait()?;
        drop(one);
        (0..2).try_for_each(|_| shared.receive(device.buffer(8)?).map(drop))?;
    }
    Ok(())
}
