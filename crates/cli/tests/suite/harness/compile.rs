//! Builds the programs of `tests/c` against the system's headers and libraries, as a user would.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use super::require;

/// What a family of programs is built with.
pub struct Recipe {
    pub compiler: &'static str,
    /// The sources and headers beside each program's own.
    pub files: &'static [&'static str],
    pub libraries: &'static [&'static str],
    pub package: &'static str,
}

const VERBS: Recipe = Recipe {
    compiler: "cc",
    files: &["runner.c", "rig.c", "runner.h", "rig.h", "ids.h", "kinds.h", "gpu.h", "cuda_driver.h"],
    libraries: &["-lrdmacm", "-libumad", "-libverbs", "-lrt"],
    package: "libibverbs-dev",
};

/// Returns the program built from `tests/c/NAME.c` and the verbs rig.
pub fn compile(name: &str) -> PathBuf {
    VERBS.build(name)
}

impl Recipe {
    /// Returns the program built from `tests/c/NAME.c`. Its name on disk changes with its sources and libraries.
    pub fn build(&self, name: &str) -> PathBuf {
        require("cc", "gcc");
        require(self.compiler, self.package);
        let (directory, own) = (Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/c"), format!("{name}.c"));
        let sources: Vec<_> = [&*own].iter().chain(self.files).map(|file| directory.join(file)).collect();
        let mut hash = DefaultHasher::new();
        sources.iter().for_each(|source| hash.write(&fs::read(source).unwrap()));
        self.libraries.iter().for_each(|flag| hash.write(flag.as_bytes()));
        let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}-{:016x}", hash.finish()));

        let lock = File::create(program.with_file_name(format!("{name}.lock"))).unwrap();
        lock.lock().unwrap();
        if !program.exists() {
            let output = Command::new(self.compiler)
                .args(["-std=gnu11", "-D_GNU_SOURCE", "-O1", "-g", "-Wall", "-Werror", "-pthread", "-o"])
                .arg(&program)
                .args(sources.iter().filter(|source| source.extension().is_some_and(|extension| extension == "c")))
                .args(self.libraries)
                .output()
                .unwrap();
            let messages = String::from_utf8_lossy(&output.stderr);
            assert!(output.status.success(), "{name}.c does not build (it needs {}):\n{messages}", self.package);
        }
        program
    }
}
