//! Why a call on an rsocket failed.

use rustix::io::Errno;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// An answer that a kernel's socket gives too, and that needs no explaining.
    #[error(transparent)]
    Socket(#[from] Errno),
    #[error(transparent)]
    Verbs(#[from] engine::Error),
    #[error(transparent)]
    Cm(#[from] engine::cm::Error),
}

impl Error {
    pub fn errno(&self) -> Errno {
        match self {
            Self::Socket(errno) => *errno,
            Self::Verbs(error) => Errno::from_raw_os_error(error.errno()),
            Self::Cm(error) => Errno::from_raw_os_error(error.errno()),
        }
    }

    /// For a failure outside any call of the program's, whose errno a later call returns.
    pub(crate) fn report(self) -> Errno {
        if !matches!(self, Self::Socket(_)) {
            engine::report("rsocket", &self);
        }
        self.errno()
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::Socket(Errno::from_io_error(&error).unwrap_or(Errno::IO))
    }
}
