//! The bytes that a program may add to a connection manager message.

/// How many bytes of private data fit. The first five are whole fields; the RDMA CM's IP header shortens two of them.
pub mod limit {
    use crate::cm::IpHeader;

    pub const REQ: usize = 92;
    pub const REP: usize = 196;
    pub const REJ: usize = 148;
    pub const SIDR_REQ: usize = 216;
    pub const SIDR_REP: usize = 136;

    /// `rdma_connect` in `RDMA_PS_TCP`.
    pub const CONNECT: usize = REQ - IpHeader::BYTES;
    /// `rdma_connect` in `RDMA_PS_UDP`.
    pub const CONNECT_DATAGRAM: usize = SIDR_REQ - IpHeader::BYTES;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{length} bytes of private data exceed the limit of {limit}")]
pub struct TooLong {
    pub length: usize,
    pub limit: usize,
}

/// A whole field, padded with zeros. No message says how much of it the sender filled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PrivateData<const N: usize>(pub [u8; N]);

impl<const N: usize> PrivateData<N> {
    pub const EMPTY: Self = Self([0; N]);

    pub fn new(data: &[u8]) -> Result<Self, TooLong> {
        Self::with_prefix(&[], data)
    }

    pub(super) fn with_prefix(prefix: &[u8], data: &[u8]) -> Result<Self, TooLong> {
        let mut field = [0; N];
        let (head, rest) = field.split_at_mut(prefix.len());
        head.copy_from_slice(prefix);
        let too_long = TooLong { length: data.len(), limit: rest.len() };
        rest.get_mut(..data.len()).ok_or(too_long)?.copy_from_slice(data);
        Ok(Self(field))
    }
}
