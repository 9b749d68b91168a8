//! Builds the programs of `tests/c` against the system's headers and libraries, as a user would.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use super::require;

/// Returns the program built from `tests/c/NAME.c` and the rig. Its name on disk changes with its sources.
pub fn compile(name: &str) -> PathBuf {
    require("cc", "gcc");
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/c");
    let sources =
        [&format!("{name}.c"), "runner.c", "rig.c", "runner.h", "rig.h", "ids.h"].map(|file| directory.join(file));
    let mut hash = DefaultHasher::new();
    sources.iter().for_each(|source| hash.write(&fs::read(source).unwrap()));
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}-{:016x}", hash.finish()));

    let lock = File::create(program.with_file_name(format!("{name}.lock"))).unwrap();
    lock.lock().unwrap();
    if !program.exists() {
        let output = Command::new("cc")
            .args(["-std=gnu11", "-D_GNU_SOURCE", "-O1", "-g", "-Wall", "-Werror", "-pthread", "-o"])
            .arg(&program)
            .args(&sources[..3])
            .args(["-lrdmacm", "-libumad", "-libverbs", "-lrt"])
            .output()
            .unwrap();
        let messages = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{name}.c does not build (it needs libibverbs-dev):\n{messages}");
    }
    program
}
