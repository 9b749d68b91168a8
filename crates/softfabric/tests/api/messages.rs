//! Immediate data, chains of buffers, and shared receive queues.

use softfabric::{Access, Done, ErrorKind, Link, Setup};

use crate::harness::{across, connected};
use crate::{LINKS, options};

#[test]
fn immediate_data_comes_with_a_send_or_a_write_and_not_after() {
    connected(
        options(),
        Setup::new,
        |side, device, client| {
            let buffer = client.send_with_immediate(device.buffer_from(b"abc")?, 0x0102_0304)?.wait()?;
            let buffer = client.write_with_immediate(buffer, side.remote(), 7)?.wait()?;
            client.send(buffer).map(drop)
        },
        |side, device, server| {
            let memory = side.expose(device, 8, Access::ReadWrite)?;
            let message = server.receive(device.buffer(8)?)?.wait()?;
            assert_eq!((&message[..], message.immediate()), (&b"abc"[..], Some(0x0102_0304)));

            server.receive(message)?;
            let Done::PeerWrote(notice, 3) = server.next_completion()?.outcome? else { panic!("no write of 3 bytes") };
            let mut written = [0; 3];
            memory.read_at(0, &mut written);
            assert_eq!((&written, notice.len(), notice.immediate()), (b"abc", 0, Some(7)));

            server.receive(notice)?;
            assert_eq!(server.next_message()?.immediate(), None);
            Ok(())
        },
    );
}

#[test]
fn iwarp_refuses_immediate_data_on_a_send_and_gives_the_buffer_back() {
    connected(
        options().link(Link::Iwarp),
        Setup::new,
        |_, device, client| {
            let error = client.send_with_immediate(device.buffer(1)?, 1).unwrap_err();
            assert_eq!((error.kind(), error.into_buffer().map(|it| it.len())), (ErrorKind::InvalidInput, Some(1)));
            Ok(())
        },
        |_, _, _| Ok(()),
    );
}

#[test]
fn a_chain_is_gathered_and_scattered_in_order() {
    for link in LINKS {
        connected(
            options().link(link),
            || Setup::new().chain_length(3),
            |side, device, client| {
                let remote = side.remote();
                let chain = client.send(device.buffer_from(b"ab")?.chain(device.buffer_from(b"cdefg")?))?.wait()?;
                let chain = client.write(chain, remote)?.wait()?;
                assert_eq!(&client.read(device.buffer(7)?, remote)?.wait()?[..], b"abcdefg");
                if link == Link::Roce {
                    let read = client.read(device.buffer(6)?.chain(device.buffer(1)?), remote)?.wait()?;
                    assert_eq!((&read[..], &read.chained()[0][..]), (&b"abcdef"[..], &b"g"[..]));
                }
                let error = client.send(chain.chain(device.buffer(1)?).chain(device.buffer(1)?)).unwrap_err();
                assert_eq!(error.into_buffer().map(|buffer| buffer.chained().len()), Some(3));
                side.meet();
                Ok(())
            },
            |side, device, server| {
                server.receive(device.buffer(4)?.chain(device.buffer(4)?.chain(device.buffer(4)?)))?;
                let _memory = side.expose(device, 7, Access::ReadWrite)?;
                let mut message = server.next_message()?;
                assert_eq!((message.total_len(), &message[..]), (7, &b"abcd"[..]));
                assert_eq!(message.unchain().iter().map(|part| &part[..]).collect::<Vec<_>>(), [&b"efg"[..], b""]);
                side.meet();
                Ok(())
            },
        );
    }
}

#[test]
fn connections_share_receives_and_one_that_is_dropped_keeps_none() {
    for link in LINKS {
        across(
            options().link(link),
            |side, device| {
                let (mut one, mut other) = (side.connect(device, Setup::new())?, side.connect(device, Setup::new())?);
                side.meet();
                other.send(device.buffer_from(b"first")?)?;

                // The read ends after the message before it has been placed.
                let remote = side.remote();
                one.send(device.buffer_from(b"unread")?)?;
                one.read(device.buffer(1)?, remote)?.wait()?;
                side.meet();
                Ok(())
            },
            |side, device| {
                let shared = device.shared_receive_queue(2, 1)?;
                let accept = || side.accept(device, Setup::new().shared_receives(&shared));
                let (mut one, mut other) = (accept()?, accept()?);
                let ids = [shared.receive(device.buffer(8)?)?, shared.receive(device.buffer(8)?)?];
                assert_eq!(shared.receive(device.buffer(8)?).unwrap_err().kind(), ErrorKind::QueueFull);
                assert_eq!(one.receive(device.buffer(8)?).unwrap_err().kind(), ErrorKind::InvalidInput);
                side.meet();
                let completion = other.next_completion()?;
                assert_eq!((completion.id, &completion.outcome?.into_buffer().unwrap()[..]), (ids[0], &b"first"[..]));

                let _memory = side.expose(device, 1, Access::Read)?;
                side.meet();
                drop(one);
                (0..2).try_for_each(|_| shared.receive(device.buffer(8)?).map(drop))
            },
        );
    }
}
