//! Where the library's linker writes its dependency file. The build scripts of the library and of the command both
//! include this, because Cargo passes no metadata from a `cdylib` to its dependents.

use std::env;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

/// There is one for each target, profile and checkout.
pub fn path() -> PathBuf {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let shared = out.ancestors().find(|directory| directory.ends_with("build")).expect("OUT_DIR lies under `build`");
    let mut checkout = DefaultHasher::new();
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().hash(&mut checkout);
    shared.join(format!("softfabric-library-{:016x}.d", checkout.finish()))
}
