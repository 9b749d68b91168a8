//! Builds the drop-in library with a nested cargo, so that the binary can carry it.
//!
//! Stable cargo has no way to depend on another package's `cdylib`.

use std::error::Error;
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("cargo sets OUT_DIR")?);
    // Clippy links nothing, so it needs no library.
    println!("cargo::rerun-if-env-changed=CLIPPY_ARGS");
    let library = if env::var_os("CLIPPY_ARGS").is_some() { Vec::new() } else { build_library(&out)? };

    let mut hash = DefaultHasher::new();
    hash.write(&library);
    println!("cargo::rustc-env=SOFTFABRIC_LIBRARY_HASH={:016x}", hash.finish());
    Ok(fs::write(out.join("library.so"), library)?)
}

fn build_library(out: &Path) -> Result<Vec<u8>> {
    for entry in fs::read_dir("..")? {
        let entry = entry?;
        if entry.file_name() != "cli" && entry.file_name() != "softfabric" {
            println!("cargo::rerun-if-changed={}", entry.path().display());
        }
    }
    println!("cargo::rerun-if-changed=../../Cargo.toml");
    println!("cargo::rerun-if-changed=../../Cargo.lock");

    // The outer cargo holds the lock on its own directories. This one lies beside every OUT_DIR of the profile, so that
    // `cargo check`, `build` and `test` share one build.
    let directory = out.ancestors().nth(2).ok_or("OUT_DIR is too shallow")?.join("softfabric-library");
    let (target, profile) = (env::var("TARGET")?, env::var("PROFILE")?);
    let status = Command::new(env::var_os("CARGO").ok_or("cargo sets CARGO")?)
        .args(["build", "--locked", "--package", "softfabric-abi", "--target", &target])
        .args((profile == "release").then_some("--release"))
        .env("CARGO_TARGET_DIR", &directory)
        .env("CARGO_BUILD_BUILD_DIR", &directory)
        .status()?;
    if !status.success() {
        return Err("the drop-in library did not build".into());
    }
    Ok(fs::read(directory.join(target).join(profile).join("libsoftfabric_abi.so"))?)
}
