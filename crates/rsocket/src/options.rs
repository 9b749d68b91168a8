//! Socket options, and the flags of `fcntl`.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::os::fd::AsFd;
use std::time::Duration;

use engine::cm::{IdOption, Route};
use libc::*;
use rustix::io::Errno;
use wire::Gid;
use zerocopy::{FromBytes, IntoBytes};

use crate::sizes::Sizes;
use crate::socket::{Inner, Kind, Patience};
use crate::stream::State;
use crate::{Result, Socket, kernel};

const SOL_RDMA: c_int = 0x10000;
const RDMA_SQSIZE: c_int = 0;
const RDMA_RQSIZE: c_int = 1;
const RDMA_INLINE: c_int = 2;
const RDMA_IOMAPSIZE: c_int = 3;
const RDMA_ROUTE: c_int = 4;

/// The size of `struct ibv_path_data`, and the offsets of its fields.
mod path_data {
    pub const SIZE: usize = 72;
    pub const DGID: usize = 16;
    pub const SGID: usize = 32;
    pub const LIDS: usize = 48;
    pub const FLOW_AND_HOPS: usize = 52;
    pub const TRAFFIC_CLASS: usize = 56;
}

/// Options that a program reads back as it set them, with their first values. Three of them act on the id. The others
/// change nothing on a reliable connection that never delays a send.
const REMEMBERED: [(c_int, c_int, &[c_int]); 10] = [
    (SOL_SOCKET, SO_REUSEADDR, &[0]),
    (SOL_SOCKET, SO_KEEPALIVE, &[0]),
    (SOL_SOCKET, SO_OOBINLINE, &[0]),
    (SOL_SOCKET, SO_LINGER, &[1, 0]),
    (IPPROTO_IP, IP_TOS, &[0]),
    (IPPROTO_IPV6, IPV6_V6ONLY, &[0]),
    (IPPROTO_TCP, TCP_NODELAY, &[0]),
    (IPPROTO_TCP, TCP_KEEPIDLE, &[7200]),
    (IPPROTO_TCP, TCP_KEEPINTVL, &[75]),
    (IPPROTO_TCP, TCP_KEEPCNT, &[9]),
];

fn first_value(level: c_int, name: c_int) -> Result<&'static [u8]> {
    Ok(REMEMBERED.iter().find(|known| (known.0, known.1) == (level, name)).ok_or(Errno::NOPROTOOPT)?.2.as_bytes())
}

#[derive(Clone)]
pub struct Options {
    pub sizes: Sizes,
    pub send_timeout: Duration,
    pub receive_timeout: Duration,
    status_flags: c_int,
    descriptor_flags: c_int,
    remembered: BTreeMap<(c_int, c_int), Vec<u8>>,
}

impl Options {
    pub fn new(flagged_type: c_int) -> Self {
        Self {
            sizes: Sizes::defaults(),
            send_timeout: Duration::ZERO,
            receive_timeout: Duration::ZERO,
            status_flags: if flagged_type & SOCK_NONBLOCK == 0 { 0 } else { O_NONBLOCK },
            descriptor_flags: if flagged_type & SOCK_CLOEXEC == 0 { 0 } else { FD_CLOEXEC },
            remembered: BTreeMap::new(),
        }
    }

    pub fn is_nonblocking(&self) -> bool {
        self.status_flags & O_NONBLOCK != 0
    }

    pub(crate) fn patience(&self, message_flags: c_int, timeout: Duration) -> Patience {
        match timeout {
            _ if self.is_nonblocking() || message_flags & MSG_DONTWAIT != 0 => Patience::None,
            Duration::ZERO => Patience::Unlimited,
            _ => Patience::Limited(timeout),
        }
    }

    fn size(&mut self, level: c_int, name: c_int) -> Option<&mut u32> {
        Some(match (level, name) {
            (SOL_SOCKET, SO_SNDBUF) => &mut self.sizes.send_buffer,
            (SOL_SOCKET, SO_RCVBUF) => &mut self.sizes.receive_buffer,
            (SOL_RDMA, RDMA_SQSIZE) => &mut self.sizes.send_queue,
            (SOL_RDMA, RDMA_RQSIZE) => &mut self.sizes.receive_queue,
            (SOL_RDMA, RDMA_INLINE) => &mut self.sizes.inline,
            (SOL_RDMA, RDMA_IOMAPSIZE) => &mut self.sizes.mappings,
            _ => return None,
        })
    }

    fn timeout(&mut self, level: c_int, name: c_int) -> Option<&mut Duration> {
        match (level, name) {
            (SOL_SOCKET, SO_SNDTIMEO) => Some(&mut self.send_timeout),
            (SOL_SOCKET, SO_RCVTIMEO) => Some(&mut self.receive_timeout),
            _ => None,
        }
    }
}

fn parse<T: FromBytes>(value: &[u8]) -> Result<T> {
    Ok(T::read_from_prefix(value).map_err(|_| Errno::INVAL)?.0)
}

impl Inner {
    /// Whether its sizes can no longer change.
    fn has_queues(&self) -> bool {
        match &self.kind {
            Kind::Stream(stream) => !matches!(stream.state, State::Unconnected | State::Listening(_)),
            Kind::Datagram(datagram) => datagram.queues.is_some(),
            Kind::Closed => true,
        }
    }
}

impl Socket {
    pub fn fcntl(&self, command: c_int, argument: c_int) -> Result<c_int> {
        let options = &mut self.lock().options;
        match command {
            F_GETFL => return Ok(options.status_flags | O_RDWR),
            F_GETFD => return Ok(options.descriptor_flags),
            F_SETFL if argument & O_ASYNC != 0 => return Err(Errno::OPNOTSUPP.into()),
            F_SETFL => options.status_flags = argument & O_NONBLOCK,
            F_SETFD => options.descriptor_flags = argument & FD_CLOEXEC,
            _ => return Err(Errno::OPNOTSUPP.into()),
        }
        Ok(0)
    }

    pub fn set_option(&self, level: c_int, name: c_int, value: &[u8]) -> Result<()> {
        let inner = &mut *self.lock();
        let has_queues = inner.has_queues();
        if level == SOL_RDMA && has_queues {
            return Err(Errno::INVAL.into());
        }
        if let Some(size) = inner.options.size(level, name) {
            // Linux doubles the size of a buffer, and programs expect to read that back.
            let wanted = parse::<u32>(value)?.saturating_mul(if level == SOL_SOCKET { 2 } else { 1 });
            *size = if has_queues { *size } else { wanted };
            inner.options.sizes = inner.options.sizes.within_limits();
            return Ok(());
        }
        if let Some(timeout) = inner.options.timeout(level, name) {
            let [seconds, microseconds] = parse::<[c_long; 2]>(value)?;
            let microseconds = u32::try_from(microseconds).ok().filter(|&count| count < 1_000_000).ok_or(Errno::DOM)?;
            *timeout = Duration::new(seconds.max(0) as u64, microseconds * 1000);
            return Ok(());
        }
        if let Kind::Datagram(datagram) = &inner.kind {
            return Ok(kernel::set_option(datagram.udp.as_fd(), level, name, value)?);
        }
        let stream = inner.stream()?;
        let is_idle = matches!(stream.state, State::Unconnected) && stream.id.route()?.source.is_none();
        match (level, name) {
            (SOL_RDMA, RDMA_ROUTE) => {
                let record = parse::<[u8; path_data::SIZE]>(value)?;
                stream.wanted_destination = Some(Gid(parse(&record[path_data::DGID..])?));
                return Ok(stream.id.set_option(IdOption::TrafficClass(record[path_data::TRAFFIC_CLASS]))?);
            }
            (IPPROTO_TCP, TCP_MAXSEG | TCP_CONGESTION) => return Ok(()),
            (SOL_SOCKET, SO_REUSEADDR) if is_idle => {
                stream.id.set_option(IdOption::ReuseAddress(parse::<c_int>(value)? != 0))?
            }
            (IPPROTO_IPV6, IPV6_V6ONLY) => stream.id.set_option(IdOption::Ipv6Only(parse::<c_int>(value)? != 0))?,
            (IPPROTO_IP, IP_TOS) => stream.id.set_option(IdOption::TrafficClass(parse::<c_int>(value)? as u8))?,
            _ => {}
        }
        let value = value.get(..first_value(level, name)?.len()).ok_or(Errno::INVAL)?;
        inner.options.remembered.insert((level, name), value.to_vec());
        Ok(())
    }

    pub fn option(&self, level: c_int, name: c_int) -> Result<Vec<u8>> {
        let inner = &mut *self.refresh(false);
        if let Some(size) = inner.options.size(level, name) {
            return Ok(size.as_bytes().to_vec());
        }
        if let Some(timeout) = inner.options.timeout(level, name) {
            return Ok([timeout.as_secs() as c_long, timeout.subsec_micros() as c_long].as_bytes().to_vec());
        }
        if let Kind::Datagram(datagram) = &inner.kind {
            return Ok(kernel::option(datagram.udp.as_fd(), level, name)?);
        }
        if let Some(value) = inner.options.remembered.get(&(level, name)) {
            return Ok(value.clone());
        }
        let stream = inner.stream()?;
        let number = match (level, name) {
            (SOL_SOCKET, SO_ERROR) => stream.take_error().map_or(0, Errno::raw_os_error),
            (SOL_SOCKET, SO_TYPE) => SOCK_STREAM,
            (SOL_SOCKET, SO_PROTOCOL) => IPPROTO_TCP,
            (SOL_SOCKET, SO_DOMAIN) if self.wildcard.is_ipv4() => AF_INET,
            (SOL_SOCKET, SO_DOMAIN) => AF_INET6,
            (SOL_SOCKET, SO_ACCEPTCONN) => matches!(stream.state, State::Listening(_)).into(),
            (IPPROTO_TCP, TCP_MAXSEG) => stream.id.route()?.path.map_or(2048, |path| path.mtu.bytes() as c_int),
            (IPPROTO_TCP, TCP_CONGESTION) => return Ok(b"rsocket\0".to_vec()),
            (IPPROTO_TCP, TCP_INFO) => return Ok(tcp_info(&stream.state)),
            (SOL_RDMA, RDMA_ROUTE) => return Ok(path_record(stream.id.route()?)),
            _ => return Ok(first_value(level, name)?.to_vec()),
        };
        Ok(number.as_bytes().to_vec())
    }
}

/// `struct tcp_info`, of which only the first field, the state, has a meaning here.
fn tcp_info<A>(state: &State<A>) -> Vec<u8> {
    let mut info = vec![0; 232];
    info[0] = match state {
        State::Connected | State::Accepting(_) => 1,
        State::Connecting => 2,
        State::Unconnected | State::Failed => 7,
        State::Listening(_) => 10,
    };
    info
}

/// `struct ibv_path_data`, or nothing while there is no path.
fn path_record(route: Route) -> Vec<u8> {
    /// `IBV_PATH_FLAG_GMP`, `IBV_PATH_FLAG_PRIMARY` and `IBV_PATH_FLAG_BIDIRECTIONAL`.
    const FLAGS: u32 = 0b10_1011;
    const EXACTLY: u8 = 2 << 6;
    const ONE_REVERSIBLE_PATH: u8 = 0x81;
    let Some(path) = route.path else { return Vec::new() };
    let (from, to) = route.subnet.map_or((path.source, path.destination), |ib| (ib.from.gid(), ib.to.gid()));
    let (lids, rate) = route.subnet.map_or(([0; 2], 0), |ib| ([ib.to.lid.to_be(), ib.from.lid.to_be()], ib.rate));
    let [mtu, rate, lifetime] =
        [path.mtu.code() as u8, rate, path.ack_timeout.saturating_sub(1)].map(|it| it | EXACTLY);
    let mut record = vec![0; path_data::SIZE];
    let mut put = |offset: usize, bytes: &[u8]| record[offset..][..bytes.len()].copy_from_slice(bytes);
    put(0, FLAGS.as_bytes());
    put(path_data::DGID, &to.0);
    put(path_data::SGID, &from.0);
    put(path_data::LIDS, lids.as_bytes());
    put(path_data::FLOW_AND_HOPS, &(path.flow_label << 8 | u32::from(path.hop_limit)).to_be_bytes());
    // The default partition and service level 0 lie between.
    put(path_data::TRAFFIC_CLASS, &[path.traffic_class, ONE_REVERSIBLE_PATH, 0xff, 0xff, 0, 0, mtu, rate, lifetime]);
    record
}
