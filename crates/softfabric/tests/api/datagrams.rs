//! Unreliable datagrams.

use softfabric::{Buffer, DatagramSocket, Done, ErrorKind, Link, Peer, Result, Setup};

use crate::options;

fn next_datagram(socket: &mut DatagramSocket) -> Result<(Buffer, Peer)> {
    loop {
        if let Done::ReceivedFrom(buffer, peer) = socket.next_completion()?.outcome? {
            return Ok((buffer, *peer));
        }
    }
}

#[test]
fn a_datagram_can_be_answered_and_one_without_a_receive_is_lost() -> Result<()> {
    let device = options().open()?;
    let (mut client, mut server) =
        (device.datagram_socket(Setup::new().depth(3))?, device.datagram_socket(Setup::new())?);
    let peer = client.peer([127, 0, 0, 1], server.number())?;
    client.send_to(device.buffer_from(b"lost")?, &peer)?;
    assert!(matches!(client.next_completion()?.outcome?, Done::Sent(_)));
    for round in 0..10 {
        server.receive(device.buffer(4)?)?;
        client.receive(device.buffer(4)?)?;
        client.send_with_immediate_to(device.buffer_from(b"ping")?, &peer, round)?;
        let (message, sender) = next_datagram(&mut server)?;
        assert_eq!((&message[..], message.immediate(), sender.number()), (&b"ping"[..], Some(round), client.number()));
        server.send_to(message, &sender)?;
        let (answer, sender) = next_datagram(&mut client)?;
        assert_eq!((&answer[..], answer.immediate(), sender.number()), (&b"ping"[..], None, server.number()));
    }
    Ok(())
}

#[test]
fn a_datagram_above_the_mtu_is_refused_and_its_buffer_returned() -> Result<()> {
    let device = options().open()?;
    let mut socket = device.datagram_socket(Setup::new())?;
    let peer = socket.peer([127, 0, 0, 1], socket.number())?;
    let error = socket.send_to(device.buffer_from(&[7; 4097])?, &peer).unwrap_err();
    assert_eq!(error.into_buffer().map(|buffer| buffer.len()), Some(4097));
    Ok(())
}

#[test]
fn iwarp_has_no_datagrams() -> Result<()> {
    let error = options().link(Link::Iwarp).open()?.datagram_socket(Setup::new()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    Ok(())
}
