//! The variables by which each MPI starts its ranks on all hosts and uses RDMA. They rule things out rather than in, so
//! that options on `mpirun`'s command line still work.

use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, Stdio};

use super::files;
use crate::run::Variable;

/// Whether the MPICH beside this program, or else the one in `PATH`, has been built for libfabric.
fn mpich_has_libfabric(program: Option<&OsString>) -> bool {
    const TOOL: &str = "mpichversion";
    let beside =
        program.map(|program| Path::new(program).with_file_name(TOOL)).and_then(|tool| which::which(tool).ok());
    let ask = |tool| Command::new(tool).arg("--device").stdin(Stdio::null()).output().ok();
    let answer = beside.or_else(|| which::which(TOOL).ok()).and_then(ask);
    answer.is_some_and(|answer| String::from_utf8_lossy(&answer.stdout).contains("ofi"))
}

pub fn variables(program: Option<&OsString>) -> Vec<Variable> {
    let path = |name: &str| agent::cluster::path(name).display().to_string();
    let (slots, ssh) = (path(files::SLOTS), path(&format!("{}/ssh", files::PROGRAMS)));
    let placement = [
        // Open MPI 4. The hosts share the machine's cores, so ranks that were bound would all be on the first.
        ("OMPI_MCA_orte_default_hostfile", &*slots),
        ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
        ("OMPI_MCA_rmaps_base_mapping_policy", "node"),
        ("OMPI_MCA_hwloc_base_binding_policy", "none"),
        // Open MPI 5.
        ("PRTE_MCA_prte_default_hostfile", &slots),
        ("PRTE_MCA_rmaps_default_mapping_policy", "node:oversubscribe"),
        ("PRTE_MCA_hwloc_default_binding_policy", "none"),
        ("OMPI_MCA_mpi_yield_when_idle", "1"),
        // MPICH.
        ("HYDRA_HOST_FILE", &path(files::NAMES)),
        ("HYDRA_LAUNCHER", "ssh"),
        ("HYDRA_LAUNCHER_EXEC", &ssh),
        // The stand-in for `ssh` passes variables on. Hydra would also copy those that name the first host.
        ("HYDRA_ENV", "none"),
    ];
    let transport = [
        // Distributions rule libfabric out in Open MPI's own files, and these lists replace theirs.
        ("OMPI_MCA_pml", "^ucx"),
        ("OMPI_MCA_osc", "^ucx"),
        ("OMPI_MCA_mtl", "^psm,psm2"),
        ("OMPI_MCA_btl", "^uct,openib"),
        // For a user who chooses TCP. Open MPI 5 takes an interface's IPv6 address, and then finds no way within a host.
        ("OMPI_MCA_btl_tcp_disable_family", "6"),
        // For a user who chooses UCX, which Open MPI takes only on the cards that it knows.
        ("OMPI_MCA_pml_ucx_tls", "any"),
        ("OMPI_MCA_pml_ucx_devices", "any"),
        // MPICH ranks this provider as high as ours, and takes the first.
        ("FI_PROVIDER", "^sockets"),
    ];
    let providers =
        ["OMPI_MCA_mtl_ofi_provider_include", "OMPI_MCA_btl_ofi_provider_include"].map(|name| (name, "softfabric"));
    let provider = providers.into_iter().filter(|_| std::env::var_os("FI_PROVIDER").is_none());
    // An MPICH fails if this names what it lacks. It then uses UCX, which finds the device by itself.
    let netmod = mpich_has_libfabric(program).then_some(("MPIR_CVAR_CH4_NETMOD", "ofi"));
    placement
        .into_iter()
        .chain(transport)
        .chain(provider)
        .chain(netmod)
        .map(|(name, value)| (name, value.into()))
        .collect()
}
