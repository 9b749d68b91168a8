//! Queue pair 1 on the wire: carries the connection manager's datagrams to and from other hosts.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;

use proto::cm::Transmit;
use sys::network::Network;
use sys::udp::{DatagramInfo, IpFields, ReceiveBatch, SendSocket};
use wire::roce::{Deth, Flow, Header, Opcode, Packet, Service, UDP_PORT};
use wire::{Gid, Psn, Qpn};

const QP1: Qpn = Qpn::new(1);
const QKEY: u32 = 0x8001_0000;
const MAX_SOCKETS: usize = 64;

#[derive(Default)]
pub(crate) struct Qp1 {
    batch: ReceiveBatch,
    /// By source, and by the process that a packet is for, as a receiver's kernel steers one socket's packets together.
    send_sockets: HashMap<(Gid, usize), SendSocket>,
    psn: Psn,
}

fn mad<'a>(arrived: &DatagramInfo, datagram: &'a [u8]) -> Option<&'a [u8]> {
    let Packet { header, payload } = Packet::parse(datagram).ok()?;
    Flow { source: arrived.from, destination: SocketAddr::new(arrived.to, UDP_PORT) }.verify(datagram)?;
    ((header.service, header.destination, header.deth.qkey.get()) == (Service::Ud, QP1, QKEY)).then_some(payload)
}

pub(crate) fn header(psn: Psn) -> Header {
    Header {
        deth: Deth { qkey: QKEY.into(), source: QP1.get().into() },
        ..Header::new(Service::Ud, Opcode::SendOnly, QP1, psn)
    }
}

fn interface_of(ip: IpAddr) -> u32 {
    Network::read().ok().and_then(|network| Some(network.interface_of(ip)?.index)).unwrap_or(0)
}

impl Qp1 {
    /// Gives `take` the source, destination and bytes of each datagram in one batch, or `None` for a packet that is not
    /// one. Returns whether there was a batch.
    pub fn receive(&mut self, socket: BorrowedFd<'_>, mut take: impl FnMut(Option<(Gid, Gid, &[u8])>)) -> bool {
        let received = self.batch.fill(socket);
        for (arrived, datagram) in self.batch.datagrams().filter(|(arrived, _)| !arrived.to.is_multicast()) {
            take(mad(arrived, datagram).map(|mad| (arrived.from.ip().into(), arrived.to.into(), mad)));
        }
        received
    }

    /// What cannot be sent is lost, and the connection manager's timers deal with that.
    pub fn send(&mut self, transmit: &Transmit) {
        self.psn = self.psn.plus(1);
        self.send_packet((transmit.source, transmit.destination), &header(self.psn), &transmit.mad[..]);
    }

    pub fn send_packet(&mut self, (source, destination): (Gid, Gid), header: &Header, payload: &[u8]) {
        let key = (source, shm::process_of(header.destination));
        if !self.send_sockets.contains_key(&key) {
            if self.send_sockets.len() == MAX_SOCKETS {
                self.send_sockets.clear();
            }
            let opened = SendSocket::new(source.ip(), interface_of(source.ip()));
            self.send_sockets.extend(opened.map(|send_socket| (key, send_socket)));
        }
        let Some(send_socket) = self.send_sockets.get(&key) else { return };
        let (mut packet, destination) =
            (vec![0; header.packet_bytes(payload.len())], SocketAddr::new(destination.ip(), UDP_PORT));
        header.emit(payload.len(), &mut packet).copy_from_slice(payload);
        Flow { source: send_socket.address, destination }.seal(0, &mut packet);
        if send_socket.send(destination, IpFields::default(), &packet, packet.len()).is_err() {
            // The address may have moved to another interface, so the next packet gets a new socket.
            self.send_sockets.remove(&key);
        }
    }
}
