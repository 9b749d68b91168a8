//! Netlink's messages and attributes.

use netlink_packet_core::{
    DefaultNla, Emitable, NLA_F_NESTED, NLM_F_ACK, NLM_F_DUMP, NLM_F_MULTIPART, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR,
    NetlinkBuffer, NetlinkHeader, NlasIterator, Parseable, parse_u32,
};
use rustix::io::Errno;

fn encode(item: &impl Emitable) -> Vec<u8> {
    let mut bytes = vec![0; item.buffer_len()];
    item.emit(&mut bytes);
    bytes
}

/// A list of attributes that is being written.
#[derive(Clone, Default)]
pub struct Attributes(Vec<u8>);

impl Attributes {
    pub fn bytes(mut self, kind: u16, value: &[u8]) -> Self {
        self.0.extend(encode(&DefaultNla::new(kind, value.into())));
        self
    }

    pub fn u8(self, kind: u16, value: u8) -> Self {
        self.bytes(kind, &[value])
    }

    pub fn u32(self, kind: u16, value: u32) -> Self {
        self.bytes(kind, &value.to_ne_bytes())
    }

    pub fn u64(self, kind: u16, value: u64) -> Self {
        self.bytes(kind, &value.to_ne_bytes())
    }

    pub fn text(self, kind: u16, value: &str) -> Self {
        self.bytes(kind, &[value.as_bytes(), &[0]].concat())
    }

    pub fn optional_u32(self, kind: u16, value: Option<u32>) -> Self {
        value.into_iter().fold(self, |list, value| list.u32(kind, value))
    }

    pub fn and(self, more: &Self) -> Self {
        Self([&self.0[..], &more.0].concat())
    }

    /// An attribute of the first kind, with one of the second for each entry.
    pub fn table(self, [kind, of_entry]: [u16; 2], entries: impl IntoIterator<Item = Self>) -> Self {
        let table =
            entries.into_iter().fold(Self::default(), |table, entry| table.bytes(of_entry | NLA_F_NESTED, &entry.0));
        self.bytes(kind | NLA_F_NESTED, &table.0)
    }
}

pub struct Request<'a> {
    header: NetlinkHeader,
    attributes: &'a [u8],
}

/// The requests in a datagram, up to the first that is malformed.
pub fn requests(mut bytes: &[u8]) -> impl Iterator<Item = Request<'_>> {
    let all = std::iter::from_fn(move || {
        let message = NetlinkBuffer::new_checked(bytes).ok()?;
        bytes = bytes.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        Some(Request { header: NetlinkHeader::parse(&message).ok()?, attributes: message.payload() })
    });
    all.filter(|request| request.has(NLM_F_REQUEST))
}

impl Request<'_> {
    pub fn kind(&self) -> u16 {
        self.header.message_type
    }

    fn has(&self, flags: u16) -> bool {
        self.header.flags & flags != 0
    }

    pub fn is_dump(&self) -> bool {
        self.has(NLM_F_DUMP)
    }

    pub fn u32(&self, wanted: u16) -> Option<u32> {
        let found = NlasIterator::new(self.attributes).map_while(Result::ok).find(|found| found.kind() == wanted)?;
        parse_u32(found.value()).ok()
    }

    /// The datagrams that answer it, for the socket with this port.
    pub fn answer(&self, port: u32, outcome: Result<Vec<Attributes>, Errno>) -> Vec<Vec<u8>> {
        let flags = if self.is_dump() && outcome.is_ok() { NLM_F_MULTIPART } else { 0 };
        let message = |kind: u16, body: &[u8]| {
            let mut header = self.header;
            header.length = (header.buffer_len() + body.len()) as u32;
            (header.message_type, header.flags, header.port_number) = (kind, flags, port);
            [&encode(&header), body].concat()
        };
        let status = |errno: i32| message(NLMSG_ERROR, &[&(-errno).to_ne_bytes()[..], &encode(&self.header)].concat());
        match outcome {
            Err(errno) => vec![status(errno.raw_os_error())],
            Ok(lists) => {
                let end = if self.is_dump() {
                    Some(message(NLMSG_DONE, &[0; 4]))
                } else {
                    self.has(NLM_F_ACK).then(|| status(0))
                };
                lists.iter().map(|list| message(self.kind(), &list.0)).chain(end).collect()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_gives_its_attributes_and_one_that_is_cut_short_gives_nothing() {
        let body = Attributes::default().text(2, "soft0").u32(1, 7).0;
        let bytes = [&36_u32.to_ne_bytes()[..], &5_u16.to_ne_bytes(), &1_u16.to_ne_bytes(), &[0; 8], &body].concat();
        let found: Vec<_> = requests(&bytes).map(|request| (request.kind(), request.u32(1), request.u32(3))).collect();
        assert_eq!(found, [(5, Some(7), None)]);
        assert!((0..bytes.len()).all(|cut| requests(&bytes[..cut]).next().is_none()));
    }
}
