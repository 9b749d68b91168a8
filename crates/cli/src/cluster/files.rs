//! The mounts by which a cluster's files differ from the machine's: `/proc`, `/dev/shm`, parts of `/sys`, and three files of
//! `/etc`. All lie in memory, and no other mount namespace sees them.

use std::ffi::CStr;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};

use agent::cluster::{DIRECTORY, path};
use engine::Host;
use rustix::fs::{StatVfsMountFlags, statvfs};
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_bind, mount_bind_recursive};

use super::Plan;
use crate::sysfs::{SHARED_DIRECTORIES, is_ours, names};

/// The directory that comes first in `PATH`.
pub const PROGRAMS: &str = "bin";
/// The hosts, as MPICH and as Open MPI read them.
pub const NAMES: &str = "hostnames";
pub const SLOTS: &str = "hostfile";
const SHARED_MEMORY: &str = "/dev/shm";

/// Mounts a new instance of `proc` or `sysfs`. In a user namespace the kernel allows that only with the flags of the old one.
fn mount_again(kind: &str, old: &str, place: &Path) -> io::Result<()> {
    let found = statvfs(old)?.f_flag;
    let kept = [
        (StatVfsMountFlags::RDONLY, MountFlags::RDONLY),
        (StatVfsMountFlags::NOATIME, MountFlags::NOATIME),
        (StatVfsMountFlags::NODIRATIME, MountFlags::NODIRATIME),
    ];
    let flags = MountFlags::from_iter(kept.into_iter().filter(|&(had, _)| found.contains(had)).map(|(_, flag)| flag));
    Ok(mount(kind, place, kind, flags | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC, None::<&CStr>)?)
}

/// A host has its own POSIX shared memory. Directories there hold ordinary files, and stay shared.
fn renew_shared_memory(is_kept: impl Fn(&Path) -> bool) -> io::Result<()> {
    let old = File::open(SHARED_MEMORY)?;
    let hidden = PathBuf::from(format!("/proc/thread-self/fd/{}", old.as_raw_fd()));
    mount("tmpfs", SHARED_MEMORY, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, c"mode=1777")?;
    for name in names(&hidden)? {
        let (from, to) = (hidden.join(&name), Path::new(SHARED_MEMORY).join(name));
        if is_kept(&to) && fs::symlink_metadata(&from).is_ok_and(|found| found.is_dir()) {
            fs::create_dir(&to)?;
            // Its owner may have removed it since.
            let _ = mount_bind_recursive(&from, &to);
        }
    }
    Ok(())
}

/// Gives a file of `/etc` this text, if the machine has that file.
fn replace(file: &str, name: impl AsRef<Path>, text: String) -> io::Result<()> {
    fs::write(path(&name), text)?;
    if Path::new(file).exists() { Ok(mount_bind(path(name), file)?) } else { Ok(()) }
}

/// Makes what all hosts have.
pub fn set_up_cluster(plan: &Plan) -> io::Result<()> {
    let (own, hosts) = (std::env::current_exe()?, plan.hosts());
    rustix::mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    mount_again("proc", "/proc", "/proc".as_ref())?;
    renew_shared_memory(|directory| directory != Path::new(DIRECTORY))?;
    DirBuilder::new().mode(0o700).create(DIRECTORY)?;
    fs::create_dir(path(PROGRAMS))?;
    ["ssh", "softfabric"].iter().try_for_each(|name| symlink(&own, path(PROGRAMS).join(name)))?;
    fs::write(path(NAMES), String::from_iter(hosts.clone().map(|host| format!("{host}\n"))))?;
    fs::write(path(SLOTS), String::from_iter(hosts.clone().map(|host| format!("{host} slots=1\n"))))?;

    let mut table = "127.0.0.1 localhost\n::1 localhost ip6-localhost\n".to_owned();
    for host in hosts {
        table += &format!("{} {host}\n", host.addresses(0)[0]);
        table.extend(
            (1..plan.rails())
                .map(|rail| format!("{} {host}-{}\n", host.addresses(rail)[0], super::network::interface_name(rail))),
        );
    }
    replace("/etc/hosts", "hosts", table)?;
    // The machine's name servers are out of reach, and a question to nobody on loopback fails at once.
    replace("/etc/resolv.conf", "resolv.conf", "nameserver 127.0.0.1\n".into())
}

/// The directory that holds a host's own part of `/sys`.
pub fn sys_of(host: Host) -> PathBuf {
    path(format!("{host}.sys"))
}

/// Makes what one host has. The caller is in its namespaces.
pub fn set_up_host(host: Host) -> io::Result<()> {
    renew_shared_memory(|_| true)?;
    replace("/etc/hostname", format!("{host}.name"), format!("{host}\n"))?;
    // A new sysfs has this host's interfaces, but no room for our entries. So each of its own gets a place beside those.
    let (own, kernels) = (sys_of(host), sys_of(host).join("kernel"));
    fs::create_dir_all(&kernels)?;
    mount_again("sysfs", "/sys", &kernels)?;
    for directory in SHARED_DIRECTORIES {
        let shown = Path::new("/sys").join(directory);
        fs::create_dir(own.join(directory))?;
        mount_bind(own.join(directory), &shown)?;
        for name in names(&kernels.join(directory))?.into_iter().filter(|name| !is_ours(name)) {
            fs::create_dir(shown.join(&name))?;
            mount_bind(kernels.join(directory).join(&name), shown.join(name))?;
        }
    }
    Ok(rustix::mount::unmount(&kernels, UnmountFlags::DETACH)?)
}
