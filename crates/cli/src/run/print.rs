//! `softfabric env`: prints the variables that `run` would set, for whatever starts programs itself.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use super::Flags;

#[derive(clap::Args)]
pub struct Options {
    /// Who will read the output
    #[arg(long, value_enum, default_value = "shell")]
    format: Format,

    #[command(flatten)]
    flags: Flags,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Format {
    /// `export` lines, for eval "$(softfabric env)"
    Shell,
    /// NAME=VALUE lines, for an IDE's environment file or $GITHUB_ENV
    Lines,
    /// -x NAME=VALUE arguments, for mpirun $(softfabric env --format mpirun)
    Mpirun,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Run(#[from] super::Error),
    #[error("{name} would be {value:?}, which this format cannot carry: use --format shell, or `softfabric run`")]
    Unwritable { name: &'static str, value: OsString },
}

pub fn print(options: Options) -> Result<Vec<u8>, Error> {
    let line = |(name, value): (&'static str, OsString)| {
        let bytes = value.as_bytes();
        let lacks = |forbidden: &[u8]| !bytes.iter().any(|byte| forbidden.contains(byte));
        // Neither of the last two formats has a way to quote. A shell splits and expands what it substitutes.
        let (before, text) = match options.format {
            Format::Shell => ("export ", shlex::bytes::try_quote(bytes).ok()),
            Format::Lines => ("", lacks(b"\r\n").then(|| bytes.into())),
            Format::Mpirun => ("-x ", lacks(b" \t\r\n*?[").then(|| bytes.into())),
        };
        let line = text.map(|text| [before.as_bytes(), name.as_bytes(), b"=", &text, b"\n"].concat());
        line.ok_or(Error::Unwritable { name, value })
    };
    let capture = options.flags.tools.capture.clone();
    let lines = super::variables(options.flags)?.into_iter().map(line).collect::<Result<Vec<_>, _>>()?;
    capture.as_deref().map(super::capture::start).transpose()?;
    Ok(lines.concat())
}
