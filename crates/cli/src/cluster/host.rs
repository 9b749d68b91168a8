//! One host: its namespaces, its processes, and the files of its devices.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex};

use agent::Monitor;
use engine::{Host, Settings};
use intercept::Device;
use rustix::fs::{Mode, OFlags};
use rustix::thread::{UnshareFlags, move_into_link_name_space};
use sys::Unpoisoned;

use super::network::{Bridges, Interfaces};
use super::{Error, Plan, files};

pub fn unshare(flags: UnshareFlags) -> io::Result<()> {
    // SAFETY: only unsharing the table of descriptors is unsafe, and no caller asks for that.
    Ok(unsafe { rustix::thread::unshare_unsafe(flags - UnshareFlags::FILES) }?)
}

pub struct Namespaces {
    network: File,
    mounts: File,
    name: File,
    ipc: File,
    /// The cluster's working directory, whose path its user may have no right to follow.
    pub directory: Option<OwnedFd>,
}

impl Namespaces {
    /// Moves the calling thread into new ones.
    fn new() -> io::Result<Self> {
        unshare(UnshareFlags::NEWNET | UnshareFlags::NEWNS | UnshareFlags::NEWUTS | UnshareFlags::NEWIPC)?;
        let open = |kind| File::open(format!("/proc/thread-self/ns/{kind}"));
        let directory = rustix::fs::open(".", OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok();
        Ok(Self { network: open("net")?, mounts: open("mnt")?, name: open("uts")?, ipc: open("ipc")?, directory })
    }

    /// For a child between `fork` and `exec`.
    pub fn enter(&self) -> io::Result<()> {
        let all = [&self.network, &self.mounts, &self.name, &self.ipc];
        Ok(all.into_iter().try_for_each(|namespace| move_into_link_name_space(namespace.as_fd(), None))?)
    }
}

/// A host that is up.
pub struct Machine {
    pub host: Host,
    pub namespaces: Arc<Namespaces>,
    pub interfaces: Mutex<Interfaces>,
    /// Those of each device.
    pub settings: Vec<Settings>,
    /// Held while its part of `/sys` is written.
    writing: Mutex<()>,
}

impl Machine {
    pub fn new(plan: &Plan, host: Host, bridges: &Bridges, settings: Vec<Settings>) -> Result<Self, Error> {
        let make = || {
            let namespaces = Namespaces::new().map_err(Error::system("make a host's namespaces"))?;
            rustix::system::sethostname(host.to_string().as_bytes()).map_err(Error::system("name a host"))?;
            let interfaces = Interfaces::new(plan, host, bridges, namespaces.network.as_fd());
            let interfaces = interfaces.map_err(Error::system("give a host its interfaces (the kernel needs veth)"))?;
            files::set_up_host(host).map_err(Error::system("mount a host's /sys and /dev/shm"))?;
            interfaces.wait_until_running().map_err(Error::system("bring a host's interfaces up"))?;
            Ok(Self {
                host,
                namespaces: Arc::new(namespaces),
                interfaces: Mutex::new(interfaces),
                settings,
                writing: Mutex::default(),
            })
        };
        on_new_thread(make)?
    }

    pub fn fabric(&self) -> &agent::Fabric {
        &self.settings[0].fabric
    }

    /// Runs `work` on a thread that has the host's network.
    pub fn visit<T: Send, E: Into<Error>>(&self, work: impl FnOnce() -> Result<T, E> + Send) -> Result<T, Error> {
        on_new_thread(|| {
            move_into_link_name_space(self.namespaces.network.as_fd(), None).map_err(Error::system("enter a host"))?;
            work().map_err(Into::into)
        })?
    }

    /// The ids of its processes, which are those that have its name.
    pub fn processes(&self) -> Vec<libc::pid_t> {
        let (own, all) = (
            self.namespaces.name.metadata().map(|it| it.ino()).ok(),
            fs::read_dir("/proc").into_iter().flatten().flatten(),
        );
        // A process whose first thread has ended has no namespaces of its own, but its other threads have.
        let is_here = |process: &fs::DirEntry| {
            let mut threads = fs::read_dir(process.path().join("task")).into_iter().flatten().flatten();
            threads.find_map(|thread| fs::metadata(thread.path().join("ns/uts")).ok()).map(|it| it.ino()) == own
        };
        all.filter_map(|entry| entry.file_name().to_str()?.parse().ok().filter(|&pid| pid != 1 && is_here(&entry)))
            .collect()
    }

    /// `None` unless it is on a subnet.
    pub fn subnet(&self) -> Result<Option<Monitor>, Error> {
        let monitor = self.fabric().spans_hosts().then(|| Monitor::connect(self.fabric())).transpose();
        Ok(monitor.map_err(engine::Error::from)?.flatten())
    }

    /// Brings its devices' files under `/sys` up to date.
    pub fn write_devices(&self) -> Result<(), Error> {
        let (_alone, monitor) = (self.writing.locked(), self.subnet()?);
        let describe = |settings| Device::of(settings, monitor.as_ref().map(Monitor::subnet)).transpose();
        self.visit(|| {
            let devices = self.settings.iter().filter_map(describe).collect::<engine::Result<Vec<_>>>()?;
            crate::sysfs::write_devices(&files::sys_of(self.host), &devices)
                .map_err(Error::system("write a host's /sys"))
        })
    }
}

/// Namespaces belong to a thread, so work that changes them gets its own.
fn on_new_thread<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T, Error> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work).map_err(Error::system("start a thread"))?;
        Ok(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}
