//! Unreliable datagrams.

use std::fmt;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use engine::cm::UDP_QKEY;
use engine::{AddressAttributes, AddressHandle, Destination, GRH_LENGTH, ImmOrInvalidate, Operation, Port, Transport};
use wire::Qpn;
use wire::cm::PortSpace;

use crate::deadline::Deadline;
use crate::handshake::CmId;
use crate::queues::{PostedSend, Queues, WaitFor};
use crate::{Buffer, Completion, Device, Error, RequestId, Result, Setup};

/// A datagram socket that can be sent to: its port, and its number there.
#[derive(Clone, Copy, Debug)]
pub struct Peer {
    address: AddressAttributes,
    qpn: Qpn,
}

impl Peer {
    /// Its [`DatagramSocket::number`].
    pub fn number(&self) -> u32 {
        self.qpn.get()
    }

    /// A header that names no way back gives a peer to which sending fails.
    pub(crate) fn sender_of(device: &Device, completion: &engine::Completion, header: &[u8; GRH_LENGTH]) -> Self {
        let address = if device.0.context.settings().node.is_some() {
            AddressAttributes { lid: completion.source_lid, port: Port::FIRST, ..AddressAttributes::default() }
        } else {
            device.0.context.port(Port::FIRST.into()).and_then(|port| port.reply_to(header)).unwrap_or_default()
        };
        Self { address, qpn: completion.source }
    }
}

/// A UD queue pair, with the Q_Key of `rdma_cm`'s datagrams. A datagram holds up to [`Path::mtu`](crate::Path::mtu) bytes,
/// and is lost if it finds no receive.
///
/// ```
/// use softfabric::{Device, Done, Setup};
///
/// let device = Device::private()?;
/// let mut receiver = device.datagram_socket(Setup::new().receive(device.buffer(64)?))?;
/// let mut sender = device.datagram_socket(Setup::new())?;
///
/// let peer = sender.peer([127, 0, 0, 1], receiver.number())?;
/// sender.send_to(device.buffer_from(b"hello")?, &peer)?;
/// let Done::ReceivedFrom(message, from) = receiver.next_completion()?.outcome? else { unreachable!() };
/// assert_eq!((&message[..], from.number()), (&b"hello"[..], sender.number()));
/// # Ok::<(), softfabric::Error>(())
/// ```
pub struct DatagramSocket {
    queues: Queues,
    pub(crate) device: Device,
}

impl DatagramSocket {
    pub(crate) fn new(device: &Device, setup: Setup) -> Result<Self> {
        if !setup.private_data.is_empty() || setup.shared.is_some() {
            return Err(Error::invalid("a datagram socket takes neither private data nor shared receives"));
        }
        let mut socket = Self { queues: Queues::new(device, &setup, Transport::Ud)?, device: device.clone() };
        CmId::new(device, PortSpace::Udp)?.id.prepare(&socket.queues.qp)?;
        setup.receives.into_iter().try_for_each(|buffer| socket.receive(buffer).map(drop))?;
        Ok(socket)
    }

    /// The number of its queue pair, which a sender must learn by some other means.
    pub fn number(&self) -> u32 {
        self.queues.qp.qpn.get()
    }

    /// Finds the way to the socket with this number on the host with this address.
    pub fn peer(&self, host: impl Into<IpAddr>, number: u32) -> Result<Peer> {
        engine::Error::at_most("the number", number, 0xff_ffff_u32, "a 24-bit field")?;
        let (cm_id, qpn) = (CmId::resolve(&self.device, PortSpace::Udp, (host.into(), 0).into())?, Qpn::new(number));
        Ok(Peer { address: cm_id.id.address_of(qpn)?, qpn })
    }

    /// Posts the buffer as a receive, which ends as [`Done::ReceivedFrom`](crate::Done::ReceivedFrom).
    pub fn receive(&mut self, buffer: Buffer) -> Result<RequestId> {
        self.queues.post_receive(buffer)
    }

    /// Sends the buffer as one datagram, which must fit the port's MTU.
    pub fn send_to(&mut self, buffer: Buffer, peer: &Peer) -> Result<RequestId> {
        self.post(buffer, peer, ImmOrInvalidate::None)
    }

    /// As [`Self::send_to`]. The peer finds `immediate` in [`Buffer::immediate`].
    pub fn send_with_immediate_to(&mut self, buffer: Buffer, peer: &Peer, immediate: u32) -> Result<RequestId> {
        self.post(buffer, peer, ImmOrInvalidate::Immediate(immediate.to_be()))
    }

    fn post(&mut self, buffer: Buffer, peer: &Peer, extra: ImmOrInvalidate) -> Result<RequestId> {
        let handle = || {
            // The device would drop a longer one and still complete it.
            let mtu = self.device.0.context.port(engine::Port::FIRST.into())?.mtu().bytes();
            engine::Error::at_most("a datagram's length", buffer.len() as u64, mtu.into(), "the port's MTU")?;
            Ok(AddressHandle::new(&self.device.0.domain, peer.address)?)
        };
        match buffer.check_device(&self.device).and_then(|()| handle()) {
            Ok(handle) => {
                let destination = Destination::Datagram { address: handle.address, qpn: peer.qpn, qkey: UDP_QKEY };
                self.queues.post(PostedSend::Send(buffer), Operation::Send(extra), destination)
            }
            Err(error) => Err(error.with_buffer(Some(buffer))),
        }
    }

    /// Blocks until a request ends.
    pub fn next_completion(&mut self) -> Result<Completion> {
        let deadline = Deadline::new(&self.device);
        loop {
            match self.try_next()? {
                Some(completion) => return Ok(completion),
                None => deadline.sleep(self.as_fd(), "completion")?,
            }
        }
    }

    /// As [`Self::next_completion`], but never blocks. After `None`, the descriptor turns readable when it is worth calling
    /// again.
    pub fn try_next(&mut self) -> Result<Option<Completion>> {
        if let Some(completion) = self.poll()? {
            return Ok(Some(completion));
        }
        self.queues.arm();
        self.poll()
    }

    /// As [`Self::try_next`], for a thread that spins: it is faster, and leaves the descriptor alone.
    pub fn poll(&mut self) -> Result<Option<Completion>> {
        self.queues.take(WaitFor::Any)
    }
}

impl AsFd for DatagramSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queues.channel.fd.as_fd()
    }
}

impl AsRawFd for DatagramSocket {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl fmt::Debug for DatagramSocket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DatagramSocket").field(&self.number()).finish()
    }
}
