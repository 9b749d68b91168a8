//! The library's symbols and their versions. A change of linker can drop the versions without an error.

use std::collections::BTreeSet;
use std::process::Command;

use crate::harness::{Fabric, require};

fn output_of(program: &str, arguments: &[&str]) -> String {
    let output = Command::new(program).args(arguments).output().unwrap();
    assert!(output.status.success(), "{program} {arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The symbols that a library defines, as `name` or `name@@VERSION`. Superseded versions are left out.
fn exports(library: &str) -> BTreeSet<String> {
    require("readelf", "binutils");
    let table = output_of("readelf", &["--wide", "--dyn-syms", library]);
    let defined = table.lines().filter_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, _, _, "FUNC" | "OBJECT", "GLOBAL" | "WEAK", _, section, name] if section.parse::<u16>().is_ok() => {
            Some(name)
        }
        _ => None,
    });
    defined.filter(|name| name.contains("@@") || !name.contains('@')).map(str::to_owned).collect()
}

fn our_exports() -> BTreeSet<String> {
    let fabric = Fabric::new();
    exports(fabric.start(&["printenv", "LD_PRELOAD"]).succeed().stdout.trim())
}

#[test]
fn every_symbol_of_the_system_libraries_is_exported_with_its_version() {
    let ours = our_exports();
    for library in ["libibverbs.so.1", "librdmacm.so.1", "libibumad.so.3", "libmlx5.so.1", "libefa.so.1"] {
        let path = output_of("cc", &[&format!("-print-file-name={library}")]);
        assert!(path.starts_with('/'), "this test needs {library}: apt install ibverbs-providers");
        let theirs = exports(path.trim());
        assert!(!theirs.is_empty());
        // The number of the private interface changes with each release, so we export its symbols unversioned.
        let wanted = theirs.iter().map(|name| name.split("@@IBVERBS_PRIVATE_").next().unwrap());
        let missing: Vec<_> = wanted.filter(|name| !ours.contains(*name)).collect();
        assert!(missing.is_empty(), "missing from {library}: {missing:?}");
    }
}

#[test]
fn the_public_symbols_of_newer_releases_are_exported() {
    let ours = our_exports();
    let newer = [
        ("IBVERBS_1.15", "ibv_alloc_dmah ibv_dealloc_dmah ibv_reg_mr_ex"),
        ("IBVERBS_1.16", "ibv_dm_export_dmabuf_fd ibv_query_port_speed"),
        ("IBVERBS_1.17", "ibv_alloc_buf ibv_free_buf ibv_reg_buf_mr"),
        ("IBVERBS_1.18", "_ibv_query_comp_cntr_caps ibv_create_comp_cntr ibv_export_buf_dmabuf_fd"),
        ("RDMACM_1.4", "rdma_query_addrinfo rdma_resolve_addrinfo rdma_write_cm_event"),
        ("RDMACM_1.5", "repoll_create repoll_ctl repoll_wait"),
        ("MLX5_1.27", "mlx5dv_var_import"),
        ("EFA_1.7", "efadv_create_comp_cntr"),
    ];
    let wanted = newer.iter().flat_map(|(node, names)| names.split(' ').map(move |name| format!("{name}@@{node}")));
    let missing: Vec<_> = wanted.filter(|name| !ours.contains(name)).collect();
    assert!(missing.is_empty(), "missing: {missing:?}");
}

/// The library is preloaded into every child, where a stray name would replace the program's own.
#[test]
fn nothing_is_exported_but_rdma_names_and_the_c_librarys_calls_on_paths_sockets_pages_and_children() {
    let stems = [
        "open",
        "access",
        "stat",
        "dir",
        "link",
        "xattr",
        "realpath",
        "canonicalize",
        "glob",
        "socket",
        "send",
        "wait",
    ];
    let c_library = exports(output_of("cc", &["-print-file-name=libc.so.6"]).trim());
    let is_path_call = |name: &str| {
        stems.iter().any(|stem| name.contains(stem))
            && (name.contains("xstat") || c_library.iter().any(|theirs| theirs.starts_with(&format!("{name}@@"))))
    };
    let page_calls = "brk free madvise malloc_trim mmap mmap64 mprotect mremap munmap pkey_mprotect realloc sbrk shmat shmdt syscall";
    let families = ["ibv_", "rdma_", "umad_", "verbs_", "mlx5dv_", "efadv_", "ioctl_final_num_attrs", "execute_ioctl"];
    let is_rsocket = |name: &str| name.starts_with('r') && name.contains("@@RDMACM_");
    let strays: Vec<_> = our_exports()
        .into_iter()
        .filter(|name| !is_rsocket(name) && !is_path_call(name) && !families.iter().any(|f| name.contains(f)))
        .filter(|name| name != "fi_prov_ini" && !page_calls.split(' ').any(|call| call == name))
        .collect();
    assert!(strays.is_empty(), "{strays:?}");
}
