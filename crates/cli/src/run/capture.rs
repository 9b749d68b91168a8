//! Starts the file of `--capture` afresh. A forgotten file name makes the flag take the next word, often the program
//! itself, so only an empty file or one of our captures is ever replaced.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};

use wire::pcapng::file_header;

use super::Error;

/// A capture file that has been started, and what it replaced.
pub struct Started {
    path: PathBuf,
    /// An unnamed copy of the earlier contents, which goes away at `exec`. `None` if the file is new.
    earlier: Option<File>,
}

pub fn start(path: &Path) -> Result<Started, Error> {
    let started = match fs::metadata(path) {
        // A pipe whose reader has gone would raise SIGPIPE in the program, and one that is full would stop the agent.
        Ok(found) if !found.is_file() => Err(io::Error::other("it is not a regular file")),
        Ok(_) => replace(path).map(Some),
        Err(_) => File::options().append(true).create(true).open(path).and_then(write_header).map(|()| None),
    };
    // With links resolved, undoing removes the file that was made and not a link to it.
    let started = started.and_then(|earlier| Ok(Started { path: fs::canonicalize(path)?, earlier }));
    started.map_err(|cause| Error::Capture { file: path.to_owned(), cause })
}

/// The other side of a connection may be starting the same file.
fn write_header(mut file: File) -> io::Result<()> {
    file.lock()?;
    if file.metadata()?.len() == 0 { file.write_all(&file_header()) } else { Ok(()) }
}

/// Returns a copy of what the file held.
fn replace(path: &Path) -> io::Result<File> {
    let (mut file, header, mut found) = (File::open(path)?, file_header(), Vec::new());
    (&file).take(header.len() as u64).read_to_end(&mut found)?;
    if !found.is_empty() && found != header {
        return Err(io::Error::other("it holds something other than a capture of softfabric's, and is left as it is"));
    }
    let beside = path.parent().ok_or(io::ErrorKind::NotFound.into()).and_then(tempfile::tempfile_in);
    let mut earlier = beside.or_else(|_| tempfile::tempfile())?;
    file.rewind()?;
    io::copy(&mut file, &mut earlier)?;
    let emptied = File::options().append(true).open(path)?;
    emptied.set_len(0)?;
    write_header(emptied).map(|()| earlier)
}

impl Started {
    /// Puts back what was there, for a program that did not start. Only a failed `exec` shows that for certain.
    pub fn undo(self) -> Result<(), Error> {
        let undone = match self.earlier {
            Some(mut earlier) => {
                earlier.rewind().and_then(|()| io::copy(&mut earlier, &mut File::create(&self.path)?)).map(drop)
            }
            None => fs::remove_file(&self.path),
        };
        undone.map_err(|cause| Error::Capture { file: self.path, cause })
    }
}
