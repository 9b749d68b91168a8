//! Unreliable datagrams.

use std::collections::HashMap;

use softfabric::{Buffer, DatagramSocket, Device, Done, ErrorKind, Link, Peer, Result, Setup};

use crate::harness::{Part, Side, across, in_processes, with_device};
use crate::options;

fn next_datagram(socket: &mut DatagramSocket) -> Result<(Buffer, Peer)> {
    loop {
        if let Done::ReceivedFrom(buffer, peer) = socket.next_completion()?.outcome? {
            return Ok((buffer, *peer));
        }
    }
}

fn number_in(bytes: &[u8]) -> u32 {
    u32::from_ne_bytes(bytes.try_into().unwrap())
}

/// Returns a socket, and the number of the other side's.
fn introduced(side: &Side, device: &Device, setup: Setup) -> Result<(DatagramSocket, u32)> {
    let socket = device.datagram_socket(setup)?;
    side.tell(&socket.number().to_ne_bytes());
    Ok((socket, number_in(&side.hear())))
}

#[test]
fn a_datagram_can_be_answered_and_one_without_a_receive_is_lost() {
    across(
        options(),
        |side, device| {
            let (mut client, server) = introduced(side, device, Setup::new().depth(3))?;
            let peer = client.peer([127, 0, 0, 1], server)?;
            client.send_to(device.buffer_from(b"lost")?, &peer)?;
            assert!(matches!(client.next_completion()?.outcome?, Done::Sent(_)));
            side.meet();
            for round in 0..10 {
                client.receive(device.buffer(4)?)?;
                side.meet();
                client.send_with_immediate_to(device.buffer_from(b"ping")?, &peer, round)?;
                let (answer, sender) = next_datagram(&mut client)?;
                assert_eq!((&answer[..], answer.immediate(), sender.number()), (&b"ping"[..], None, server));
            }
            side.meet();
            Ok(())
        },
        |side, device| {
            let (mut server, client) = introduced(side, device, Setup::new())?;
            side.meet();
            for round in 0..10 {
                server.receive(device.buffer(4)?)?;
                side.meet();
                let (message, sender) = next_datagram(&mut server)?;
                assert_eq!((&message[..], message.immediate(), sender.number()), (&b"ping"[..], Some(round), client));
                server.send_to(message, &sender)?;
            }
            side.meet();
            Ok(())
        },
    );
}

#[test]
fn datagrams_from_two_processes_at_once_each_come_in_the_buffer_of_their_id() {
    const ROUNDS: u32 = 100;
    const BURST: u32 = 64;
    let datagram = |sender: u32, number: u32| {
        [sender.to_ne_bytes(), number.to_ne_bytes()].concat().repeat([1, 4, 100][number as usize % 3])
    };
    let receive = |side: &Side, device: &Device| {
        let mut socket = device.datagram_socket(Setup::new().depth(2 * BURST))?;
        side.tell(&socket.number().to_ne_bytes());
        let mut due: HashMap<_, _> = side.hear().chunks(4).map(|sender| (number_in(sender), 0)).collect();
        let mut buffers = (0..2 * BURST).map(|_| device.buffer(800)).collect::<Result<Vec<_>>>()?;
        for _ in 0..ROUNDS {
            let mut posted = HashMap::new();
            for buffer in buffers.drain(..) {
                let address = buffer.as_ptr();
                posted.insert(socket.receive(buffer)?, address);
            }
            // The senders wait for this, as a datagram that finds no receive is lost.
            side.tell(&[]);
            while !posted.is_empty() {
                let completion = socket.next_completion()?;
                let Done::ReceivedFrom(buffer, sender) = completion.outcome? else { panic!("it sent nothing") };
                assert_eq!(posted.remove(&completion.id), Some(buffer.as_ptr()));
                let number = due.get_mut(&sender.number()).unwrap();
                assert_eq!(buffer[..], datagram(sender.number(), *number));
                *number += 1;
                buffers.push(buffer);
            }
        }
        Ok(())
    };
    let send = |side: &Side, device: &Device| {
        let (mut socket, receiver) = introduced(side, device, Setup::new().depth(BURST))?;
        let peer = socket.peer([127, 0, 0, 1], receiver)?;
        for round in 0..ROUNDS {
            let burst = (0..BURST).map(|index| device.buffer_from(&datagram(socket.number(), round * BURST + index)));
            let burst = burst.collect::<Result<Vec<_>>>()?;
            side.hear();
            burst.into_iter().try_for_each(|buffer| socket.send_to(buffer, &peer).map(drop))?;
            (0..BURST).try_for_each(|_| socket.next_completion()?.outcome.map(drop))?;
        }
        Ok(())
    };
    let receiver: Part<'_> = &|side| with_device(side, &options(), |device| receive(side, device));
    let sender: Part<'_> = &|side| with_device(side, &options(), |device| send(side, device));
    in_processes(&[receiver, sender, sender]);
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
