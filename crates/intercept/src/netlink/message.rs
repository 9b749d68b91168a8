//! Netlink's messages and attributes.

use rustix::io::Errno;

const HEADER: usize = 16;
const ERROR: u16 = libc::NLMSG_ERROR as u16;
const DONE: u16 = libc::NLMSG_DONE as u16;
const NESTED: u16 = 1 << 15;

/// A list of attributes that is being written.
#[derive(Clone, Default)]
pub struct Attributes(Vec<u8>);

impl Attributes {
    pub fn bytes(mut self, kind: u16, value: &[u8]) -> Self {
        self.0.extend([(4 + value.len() as u16).to_ne_bytes(), kind.to_ne_bytes()].as_flattened());
        self.0.extend(value);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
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
        let table = entries.into_iter().fold(Self::default(), |table, entry| table.bytes(of_entry | NESTED, &entry.0));
        self.bytes(kind | NESTED, &table.0)
    }
}

#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub kind: u16,
    flags: u16,
    sequence: u32,
    whole: &'a [u8],
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

/// The requests in a datagram, up to the first that is malformed.
pub fn requests(mut bytes: &[u8]) -> impl Iterator<Item = Request<'_>> {
    let all = std::iter::from_fn(move || {
        let whole = bytes.get(..u32::from_ne_bytes(field(bytes, 0)?) as usize).filter(|whole| whole.len() >= HEADER)?;
        bytes = bytes.get(whole.len().next_multiple_of(4)..).unwrap_or_default();
        let [kind, flags] = [field(whole, 4)?, field(whole, 6)?].map(u16::from_ne_bytes);
        Some(Request { kind, flags, sequence: u32::from_ne_bytes(field(whole, 8)?), whole })
    });
    all.filter(|request| request.has(libc::NLM_F_REQUEST))
}

impl Request<'_> {
    fn has(&self, flags: i32) -> bool {
        i32::from(self.flags) & flags != 0
    }

    pub fn is_dump(&self) -> bool {
        self.has(libc::NLM_F_DUMP)
    }

    pub fn u32(&self, wanted: u16) -> Option<u32> {
        let mut rest = &self.whole[HEADER..];
        loop {
            let [length, kind] = [field(rest, 0)?, field(rest, 2)?].map(u16::from_ne_bytes);
            let value = rest.get(4..length.into())?;
            if kind == wanted {
                return field(value, 0).map(u32::from_ne_bytes);
            }
            rest = rest.get(usize::from(length).next_multiple_of(4)..)?;
        }
    }

    /// The datagrams that answer it, for the socket with this port.
    pub fn answer(&self, port: u32, outcome: Result<Vec<Attributes>, Errno>) -> Vec<Vec<u8>> {
        let flags = if self.is_dump() && outcome.is_ok() { libc::NLM_F_MULTI as u16 } else { 0 };
        let message = |kind: u16, body: &[u8]| {
            let (length, sequence) = (((HEADER + body.len()) as u32).to_ne_bytes(), self.sequence.to_ne_bytes());
            [&length[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &sequence, &port.to_ne_bytes(), body].concat()
        };
        let status = |errno: i32| message(ERROR, &[&(-errno).to_ne_bytes(), &self.whole[..HEADER]].concat());
        match outcome {
            Err(errno) => vec![status(errno.raw_os_error())],
            Ok(lists) => {
                let end = if self.is_dump() {
                    Some(message(DONE, &[0; 4]))
                } else {
                    self.has(libc::NLM_F_ACK).then(|| status(0))
                };
                lists.iter().map(|list| message(self.kind, &list.0)).chain(end).collect()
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
        let found: Vec<_> = requests(&bytes).map(|request| (request.kind, request.u32(1), request.u32(3))).collect();
        assert_eq!(found, [(5, Some(7), None)]);
        assert!((0..bytes.len()).all(|cut| requests(&bytes[..cut]).next().is_none()));
    }
}
