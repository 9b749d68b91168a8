//! The out-of-band channel between the two sides: one line of JSON for each message, over any byte stream.

use std::io::{BufRead, BufReader, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Error;

const MAX_LINE: u64 = 4096;

pub struct ControlChannel<S>(BufReader<S>);

impl<S: Read + Write> ControlChannel<S> {
    pub fn new(stream: S) -> Self {
        Self(BufReader::new(stream))
    }

    pub fn send(&mut self, message: &impl Serialize) -> Result<(), Error> {
        let mut line = serde_json::to_vec(message).map_err(Error::Control)?;
        line.push(b'\n');
        let stream = self.0.get_mut();
        stream.write_all(&line).and_then(|()| stream.flush()).map_err(|_| Error::PeerGone)
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T, Error> {
        let mut line = Vec::new();
        match self.0.by_ref().take(MAX_LINE).read_until(b'\n', &mut line) {
            Ok(1..) => serde_json::from_slice(&line).map_err(Error::Control),
            _ => Err(Error::PeerGone),
        }
    }

    /// Returns once the other side has called it too.
    pub fn barrier(&mut self) -> Result<(), Error> {
        self.send(&())?;
        self.receive()
    }
}
