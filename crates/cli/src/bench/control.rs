//! What the two sides tell each other outside verbs: one line of JSON for each message, over any byte stream.

use std::io::{BufRead, BufReader, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Error;

const LONGEST_LINE: u64 = 4096;

pub struct Dialogue<S>(BufReader<S>);

impl<S: Read + Write> Dialogue<S> {
    pub fn new(stream: S) -> Self {
        Self(BufReader::new(stream))
    }

    pub fn say(&mut self, message: &impl Serialize) -> Result<(), Error> {
        let mut line = serde_json::to_vec(message).map_err(Error::Dialogue)?;
        line.push(b'\n');
        let stream = self.0.get_mut();
        stream.write_all(&line).and_then(|()| stream.flush()).map_err(|_| Error::PeerGone)
    }

    pub fn hear<T: DeserializeOwned>(&mut self) -> Result<T, Error> {
        let mut line = Vec::new();
        match self.0.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line) {
            Ok(1..) => serde_json::from_slice(&line).map_err(Error::Dialogue),
            _ => Err(Error::PeerGone),
        }
    }

    /// Returns once the other side has called it too.
    pub fn meet(&mut self) -> Result<(), Error> {
        self.say(&())?;
        self.hear()
    }
}
