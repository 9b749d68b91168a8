//! With `--each`, starts each line of a program's output with its host's name.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::Stdio;
use std::thread::JoinHandle;

use engine::Host;

/// A longer line is broken.
const LONGEST_LINE: u64 = 1 << 20;

/// Returns the stream for the program, and the thread that copies it to `out` until every writer has closed it.
pub fn labelled(host: Host, mut out: impl Write + Send + 'static) -> io::Result<(Stdio, JoinHandle<()>)> {
    let (reader, writer) = io::pipe()?;
    let copy = move || {
        let (mut reader, label) = (BufReader::new(reader), format!("{host}: "));
        loop {
            let mut line = label.clone().into_bytes();
            if !(&mut reader).take(LONGEST_LINE).read_until(b'\n', &mut line).is_ok_and(|length| length != 0) {
                return;
            }
            line.extend((line.last() != Some(&b'\n')).then_some(b'\n'));
            // If our reader has gone, the program's next write tells it so.
            if out.write_all(&line).is_err() {
                return;
            }
        }
    };
    Ok((writer.into(), std::thread::Builder::new().spawn(copy)?))
}
