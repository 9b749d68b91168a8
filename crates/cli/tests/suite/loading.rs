//! However a program finds its RDMA libraries, it gets ours.

use std::process::Command;

use crate::harness::{Fabric, Process, require};

const NAMES: [&str; 4] = ["libibverbs.so.1", "libibverbs.so", "librdmacm.so.1", "librdmacm.so"];

/// Builds `loader.c` as conda would: with an RPATH, which beats `LD_LIBRARY_PATH`, to copies of the real libraries.
fn with_its_own_copies(fabric: &Fabric, flags: &[&str]) -> String {
    require("cc", "gcc");
    let script = format!(
        "mkdir lib; for name in {}; do cp -L $(cc -print-file-name=$name) lib; done
         cc -D_GNU_SOURCE -Wall -Werror -o loader {}/tests/c/loader.c \"$@\" '-Wl,--disable-new-dtags,-rpath,$ORIGIN/lib'",
        NAMES.join(" "),
        env!("CARGO_MANIFEST_DIR")
    );
    Process::start(Command::new("sh").current_dir(fabric.home()).args(["-ec", &script, "sh"]).args(flags)).succeed();
    format!("{}/loader", fabric.home().display())
}

fn assert_all_ours(output: &str, count: usize) {
    let ours = output.lines().filter(|line| line.ends_with("/libsoftfabric-dropin.so soft0"));
    assert_eq!(ours.count(), count, "{output}");
}

#[test]
fn dlopen_by_either_name_or_a_full_path_and_dlvsym_get_ours_despite_an_rpath() {
    let fabric = Fabric::new();
    let (loader, copy) =
        (with_its_own_copies(&fabric, &[]), format!("{}/lib/libibverbs.so.1", fabric.home().display()));
    assert_all_ours(&fabric.start(&[&[&*loader, &*copy], &NAMES[..]].concat()).succeed().stdout, 5);
}

#[test]
fn a_program_linked_to_its_own_copies_gets_ours() {
    let fabric = Fabric::new();
    let loader = with_its_own_copies(&fabric, &["-DLINKED", "-Wl,--no-as-needed", "-Llib", "-lrdmacm", "-libverbs"]);
    assert_all_ours(&fabric.start(&[&loader, "librdmacm.so.1"]).succeed().stdout, 2);
}

/// A RUNPATH counts only for the object that calls `dlopen`, so this fails if the loader takes us for the caller.
#[test]
fn dlopen_of_another_library_still_searches_the_callers_runpath() {
    let fabric = Fabric::new();
    let script = "mkdir lib; cc -shared -o lib/libplugin.so -xc /dev/null
                  cc -D_GNU_SOURCE -o loader \"$1\" '-Wl,--enable-new-dtags,-rpath,$ORIGIN/lib'";
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/c/loader.c");
    Process::start(Command::new("sh").current_dir(fabric.home()).args(["-ec", script, "sh", source])).succeed();
    let output = fabric.start(&["./loader", "libplugin.so", "libabsent.so"]).succeed().stdout;
    let lines: Vec<_> = output.lines().collect();
    assert!(lines[0].contains("lib/libplugin.so: undefined symbol") && lines[1].contains("cannot open"), "{output}");
}
