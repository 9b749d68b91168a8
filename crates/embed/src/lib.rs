//! Puts the drop-in library into the command.
//!
//! Cargo builds a `cdylib` before the packages that depend on it, but stable Cargo does not tell them where it is, and
//! runs their build scripts before it exists. So the library's linker writes a dependency file, which names its output,
//! and this macro reads that file while the command compiles.

use std::hash::{DefaultHasher, Hasher};
use std::{env, fs, io};

use proc_macro::TokenStream;

/// Expands to the library's bytes and their hash, as `(&[u8], &str)`. `cargo check` builds no library, and gets no bytes.
#[proc_macro]
pub fn library(_: TokenStream) -> TokenStream {
    let is_linking = env::args_os().any(|word| {
        word.to_str().and_then(|word| word.strip_prefix("--emit=")).is_some_and(|kinds| kinds.contains("link"))
    });
    let code = match find_library() {
        Ok((path, hash)) => format!("(include_bytes!({path:?}), \"{hash:016x}\")"),
        Err(error) if is_linking => format!("compile_error!({:?})", format!("cannot read the library: {error}")),
        Err(_) => "(&[], \"\")".to_owned(),
    };
    code.parse().expect("each of these is an expression")
}

fn find_library() -> io::Result<(String, u64)> {
    let rules = fs::read_to_string(env::var_os("SOFTFABRIC_LIBRARY_DEPFILE").ok_or(io::ErrorKind::NotFound)?)?;
    let path = first_target(&rules).ok_or(io::ErrorKind::InvalidData)?;
    let mut hash = DefaultHasher::new();
    hash.write(&fs::read(&path)?);
    Ok((path, hash.finish()))
}

/// The shared object that Make's rules start with.
fn first_target(rules: &str) -> Option<String> {
    let (stem, _) = rules.split_once(".so:")?;
    Some(stem.replace("\\ ", " ").replace("\\#", "#").replace("$$", "$") + ".so")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_target_may_have_the_characters_that_make_escapes() {
        let rules = "/my\\ work/\\#1/$$a:b/lib.so: \\\n /lib/libc.so\n\n/lib/libc.so:\n";
        assert_eq!(super::first_target(rules).unwrap(), "/my work/#1/$a:b/lib.so");
    }
}
