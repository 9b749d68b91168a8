//! Declares the symbol version nodes of every library that this one replaces, and chooses the linker.
//!
//! The nodes are empty: `export!` puts each symbol into its node with a `.symver` directive.

#[path = "../embed/depfile.rs"]
mod depfile;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let families = [
        ("IBVERBS_1.", 0..=18),
        ("IBVERBS_PRIVATE_", 25..=79),
        ("RDMACM_1.", 0..=5),
        ("IBUMAD_1.", 0..=4),
        ("MLX5_1.", 0..=27),
        ("MLX5_1.25.", 1..=1),
        ("EFA_1.", 0..=7),
    ];
    let nodes = families.into_iter().flat_map(|(stem, numbers)| numbers.map(move |n| format!("{stem}{n} {{}};\n")));
    let script = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("versions.map");
    fs::write(&script, nodes.collect::<String>())?;

    let arguments = [
        &format!("--version-script={}", script.display()),
        // Once preloaded, the library answers to this name, whatever a program's RPATH says.
        "-soname=libibverbs.so.1",
        // The progress thread outlives a `dlclose`.
        "-znodelete",
        // From this the `embed` crate learns where Cargo has put the library.
        &format!("--dependency-file={}", depfile::path().display()),
    ];
    for argument in arguments {
        println!("cargo::rustc-cdylib-link-arg=-Xlinker");
        println!("cargo::rustc-cdylib-link-arg={argument}");
    }

    // GNU ld refuses a second version script beside rustc's own, and only some toolchains use lld by default.
    println!("cargo::rustc-cdylib-link-arg=-fuse-ld=lld");
    if let Some(directory) = bundled_lld() {
        println!("cargo::rustc-cdylib-link-arg=-B{}", directory.display());
    } else if Command::new("ld.lld").arg("--version").output().is_err() {
        println!("cargo::warning=this Rust toolchain has no rust-lld, so linking needs lld: apt install lld");
    }
    println!("cargo::rerun-if-changed=build.rs");
    Ok(())
}

/// The directory in which rustup's toolchains have an `ld.lld`. Some distributions leave it out.
fn bundled_lld() -> Option<PathBuf> {
    let output = Command::new(env::var_os("RUSTC")?).args(["--print", "sysroot"]).output().ok()?;
    let sysroot = String::from_utf8(output.stdout).ok()?;
    let directory = Path::new(sysroot.trim_end()).join("lib/rustlib").join(env::var_os("HOST")?).join("bin/gcc-ld");
    directory.join("ld.lld").exists().then_some(directory)
}
