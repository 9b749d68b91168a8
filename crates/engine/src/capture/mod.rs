//! The file of `run --capture`. `link::capture` writes this process's packets to it, and the agent those of the
//! connection manager.

pub mod stream;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, Mutex, Once, Weak};

use agent::Capture;
use sys::{PerProcess, Unpoisoned};
use wire::pcapng::file_header;

use crate::error::{Error, Result};
use crate::report::report;

/// The file that this process was told to record in. It is added to, as other processes may be recording there.
pub fn own_file() -> Result<Option<OwnedFd>> {
    let Some(path) = std::env::var_os("SOFTFABRIC_CAPTURE").filter(|path| !path.is_empty()) else { return Ok(None) };
    Ok(Some(open(path.as_ref()).map_err(Error::system("open the capture file"))?.into()))
}

/// Writes to nothing but an empty file or one of our captures.
fn open(path: &Path) -> io::Result<File> {
    // A disk looks empty, a pipe whose reader has gone would raise SIGPIPE, and one that is full would stop the agent.
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return Err(io::Error::other("it is not a regular file"));
    }
    let (file, header) = (File::options().read(true).append(true).create(true).open(path)?, file_header());
    let mut file = File::from(sys::above_standard_streams(file.into())?);
    // The other side of a connection may be starting the same file.
    if file.metadata()?.len() == 0 {
        file.lock()?;
        if file.metadata()?.len() == 0 {
            file.write_all(&header)?;
        }
        file.unlock()?;
    }
    let mut found = vec![0; header.len()];
    if file.read_exact_at(&mut found, 0).is_ok() && found == header {
        Ok(file)
    } else {
        Err(io::Error::other("it holds something other than a capture of softfabric's"))
    }
}

/// One value for each file, however many peers record in it.
pub fn share(file: OwnedFd) -> io::Result<Arc<Capture>> {
    static OPEN: PerProcess<Mutex<Vec<Weak<Capture>>>> = PerProcess::new();
    let (fresh, mut open) = (Arc::new(Capture::new(file)?), OPEN.get().locked());
    open.retain(|known| known.strong_count() != 0);
    let known = open.iter().filter_map(Weak::upgrade).find(|known| known.identity == fresh.identity);
    open.extend(known.is_none().then(|| Arc::downgrade(&fresh)));
    Ok(known.unwrap_or(fresh))
}

/// The program goes on when its capture cannot.
pub fn report_once(outcome: io::Result<()>) {
    static TOLD: Once = Once::new();
    if let Err(error) = outcome {
        TOLD.call_once(|| report("capture", format_args!("packets are missing from the file: {error}")));
    }
}
