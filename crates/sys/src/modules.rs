//! Which file of this process some code came from.

use std::ffi::{CStr, c_int, c_void};

struct Search {
    address: usize,
    found: Option<(String, usize)>,
}

/// The program or library that holds an address, and where in memory that file starts. Unlike `dladdr`, it does not wait
/// for a thread that is in a library's constructor.
pub fn module_at(address: usize) -> Option<(String, usize)> {
    unsafe extern "C" fn visit(module: *mut libc::dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
        // SAFETY: the loader describes a file that stays loaded meanwhile, and passes on the pointer that it was given.
        let (module, headers, name, search) = unsafe {
            let module = &*module;
            let headers = std::slice::from_raw_parts(module.dlpi_phdr, module.dlpi_phnum.into());
            (module, headers, CStr::from_ptr(module.dlpi_name), &mut *search.cast::<Search>())
        };
        let segments = headers.iter().filter(|header| header.p_type == libc::PT_LOAD).map(|header| {
            let start = module.dlpi_addr.wrapping_add(header.p_vaddr) as usize;
            start & !(crate::page_size() - 1)..start + header.p_memsz as usize
        });
        if segments.clone().any(|segment| segment.contains(&search.address)) {
            // The loader has no name for the program itself.
            let path = if name.is_empty() { std::env::args_os().next() } else { None };
            let path = path.as_deref().map_or(name.to_string_lossy(), |path| path.to_string_lossy()).into_owned();
            search.found = segments.map(|segment| segment.start).min().map(|start| (path, start));
        }
        search.found.is_some().into()
    }
    let mut search = Search { address, found: None };
    // SAFETY: `visit` takes the pointer for what it is, and only during the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    search.found
}
