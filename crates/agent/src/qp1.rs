//! Queue pair 1 on the wire: carries the connection manager's datagrams to and from other hosts.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;

use proto::cm::Transmit;
use sys::udp::{DatagramInfo, ReceiveBatch, SendSocket};
use wire::roce::{Deth, Flow, Header, Opcode, Packet, Service, UDP_PORT};
use wire::{Gid, Psn, Qpn};

const QP1: Qpn = Qpn::new(1);
const QKEY: u32 = 0x8001_0000;

#[derive(Default)]
pub(crate) struct Qp1 {
    batch: ReceiveBatch,
    send_sockets: HashMap<Gid, SendSocket>,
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
    let addresses = if_addrs::get_if_addrs().unwrap_or_default();
    addresses.iter().find(|address| address.ip() == ip).and_then(|address| address.index).unwrap_or(0)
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
        let source = transmit.source.ip();
        if !self.send_sockets.contains_key(&transmit.source) {
            self.send_sockets.extend(
                SendSocket::new(source, interface_of(source)).map(|send_socket| (transmit.source, send_socket)),
            );
        }
        let Some(send_socket) = self.send_sockets.get(&transmit.source) else { return };
        self.psn = self.psn.plus(1);
        let header = header(self.psn);
        let (mut packet, destination) =
            (vec![0; header.packet_bytes(transmit.mad.len())], SocketAddr::new(transmit.destination.ip(), UDP_PORT));
        header.emit(transmit.mad.len(), &mut packet).copy_from_slice(&transmit.mad[..]);
        Flow { source: send_socket.address, destination }.seal(0, &mut packet);
        let _ = send_socket.send(destination, &packet, packet.len());
    }
}
