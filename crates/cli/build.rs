//! Tells `embed::library!` how to find the drop-in library.

#[path = "../embed/depfile.rs"]
mod depfile;

fn main() {
    println!("cargo::rustc-env=SOFTFABRIC_LIBRARY_DEPFILE={}", depfile::path().display());
    println!("cargo::rerun-if-changed=build.rs");
}
