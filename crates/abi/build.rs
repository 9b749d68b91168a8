//! Declares the symbol version nodes of every library that this one stands in for.
//!
//! The nodes are empty: `export!` puts each symbol into its node with a `.symver` directive.

use std::path::PathBuf;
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
    ];
    for argument in arguments {
        println!("cargo::rustc-cdylib-link-arg=-Xlinker");
        println!("cargo::rustc-cdylib-link-arg={argument}");
    }
    // GNU ld refuses a second version script beside rustc's own. Only on x86-64 is lld the default.
    if env::var("CARGO_CFG_TARGET_ARCH").as_deref() != Ok("x86_64") {
        println!("cargo::rustc-cdylib-link-arg=-fuse-ld=lld");
    }
    println!("cargo::rerun-if-changed=build.rs");
    Ok(())
}
