//! The memory and the receive queue behind a responder.

use softfabric_proto::message::*;
use verbs::{Access, Atomic, Remote};
use wire::Rkey;

pub const RKEY: Rkey = Rkey(0x1234);

pub fn remote(address: usize) -> Remote {
    Remote { rkey: RKEY, address: address as u64 }
}

#[derive(Default)]
pub struct Host {
    pub memory: Vec<u8>,
    pub receives: usize,
    pub claimed: Option<Vec<u8>>,
    pub received: Vec<(Received, Vec<u8>)>,
    /// Bytes written, plus one for each atomic or flush: shows anything done twice.
    pub effects: usize,
}

impl Host {
    fn range(&mut self, remote: Remote, length: usize) -> Result<&mut [u8], NakReason> {
        let start = remote.address as usize;
        self.memory.get_mut(start..start + length).filter(|_| remote.rkey == RKEY).ok_or(NakReason::Access)
    }
}

impl Target for Host {
    fn check(&mut self, _: Access, remote: Remote, length: u32) -> Result<(), NakReason> {
        if length == 0 { Ok(()) } else { self.range(remote, length as usize).map(drop) }
    }

    fn write(&mut self, remote: Remote, bytes: &[u8]) -> Result<(), NakReason> {
        self.range(remote, bytes.len())?.copy_from_slice(bytes);
        self.effects += bytes.len();
        Ok(())
    }

    fn atomic(&mut self, remote: Remote, atomic: Atomic) -> Result<u64, NakReason> {
        if !remote.address.is_multiple_of(8) {
            return Err(NakReason::InvalidRequest);
        }
        let word = self.range(remote, 8)?;
        let old = u64::from_le_bytes((&*word).try_into().unwrap());
        word.copy_from_slice(&atomic.apply(old).to_le_bytes());
        self.effects += 1;
        Ok(old)
    }

    fn atomic_write(&mut self, remote: Remote, bytes: [u8; 8]) -> Result<(), NakReason> {
        self.write(remote, &bytes)
    }

    fn flush(&mut self, remote: Remote, length: Option<u32>, placement: Access) -> Result<(), NakReason> {
        self.effects += 1;
        self.check(placement, remote, length.unwrap_or(0))
    }

    fn claim_receive(&mut self) -> Result<bool, NakReason> {
        assert!(self.claimed.is_none(), "one receive at a time");
        if self.receives > 0 {
            self.receives -= 1;
            self.claimed = Some(Vec::new());
        }
        Ok(self.claimed.is_some())
    }

    fn place(&mut self, offset: u32, bytes: &[u8]) -> Result<(), NakReason> {
        let buffer = self.claimed.as_mut().unwrap();
        buffer.resize(offset as usize, 0);
        buffer.extend(bytes);
        Ok(())
    }

    fn finish(&mut self, received: Received) -> Result<(), NakReason> {
        let mut buffer = self.claimed.take().unwrap();
        buffer.truncate(if received.written { 0 } else { received.length as usize });
        self.received.push((received, buffer));
        Ok(())
    }
}

/// The datagrams of a run whose payload starts at `bytes`.
pub fn datagrams(run: Run, bytes: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    (0..run.packets).map(move |packet| {
        let (header, payload) = (run.header(packet), run.payload as usize);
        assert_eq!(header.packet_bytes(payload), run.packet_bytes(), "a run's packets are of one size");
        let mut datagram = vec![0; run.packet_bytes()];
        header.emit(payload, &mut datagram).copy_from_slice(&bytes[packet as usize * payload..][..payload]);
        datagram
    })
}
