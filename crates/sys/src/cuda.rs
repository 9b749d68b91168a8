//! Memory of NVIDIA's GPUs, reached through the CUDA driver that the program has loaded itself.
//!
//! Copies run on a stream of our own, which never waits for the program's kernels: one of those may be waiting for the
//! very message. For the same reason the data path makes no call that allocates or frees, as those may wait for the GPU.

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};
use std::{fmt, ptr};

use crate::{Direction, Extent, PerProcess, Scratch, Span, Unpoisoned, with_enough_stack};

/// A copy goes in pieces of this size, so that the GPU moves one while the processor moves another.
const PIECE: usize = 128 << 10;
/// Programs round a range out to whole pages, which may reach this far past the GPU's mappings.
const LONGEST_GAP: u64 = 64 << 10;
const GAP_STEP: u64 = 256;

const STREAM_NON_BLOCKING: c_uint = 1;
const OUT_OF_MEMORY: c_int = 2;
const INVALID_VALUE: c_int = 1;
const HOST_MEMORY: u64 = 1;
/// Of `CUpointer_attribute`: the context, the type of memory, the device, the allocation's start and size, the mapping's
/// start and size, and the id of the physical block.
const ATTRIBUTES: [c_int; 8] = [1, 2, 9, 11, 12, 19, 18, 20];

type Handle = usize;

/// A call of the driver's that failed.
#[derive(Clone, Copy, Debug)]
pub struct Error {
    call: &'static str,
    code: c_int,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} gave CUDA error {}", self.call, self.code)
    }
}

macro_rules! driver {
    ($($method:ident = $symbol:literal ($($argument:ident: $type:ty),*);)+) => {
        struct Driver {
            $($method: unsafe extern "C" fn($($type),*) -> c_int,)+
        }

        impl Driver {
            /// # Safety
            /// The handle is the CUDA driver's.
            unsafe fn find(library: *mut c_void) -> Option<Self> {
                Some(Self {$(
                    // SAFETY: the symbol has this signature in `cuda.h`, and null becomes `None`.
                    $method: unsafe {
                        let symbol = libc::dlsym(library, concat!($symbol, "\0").as_ptr().cast());
                        std::mem::transmute::<*mut c_void, Option<unsafe extern "C" fn($($type),*) -> c_int>>(symbol)
                    }?,
                )+})
            }

            $(
                /// # Safety
                /// The arguments are as the driver's manual asks.
                unsafe fn $method(&self, $($argument: $type),*) -> Result<(), Error> {
                    // SAFETY: passed on.
                    match unsafe { (self.$method)($($argument),*) } {
                        0 => Ok(()),
                        code => Err(Error { call: $symbol, code }),
                    }
                }
            )+
        }
    };
}

driver! {
    attributes = "cuPointerGetAttributes"(count: c_uint, kinds: *const c_int, places: *const *mut u64, address: u64);
    primary_context = "cuDevicePrimaryCtxRetain"(context: *mut Handle, device: c_int);
    context_id = "cuCtxGetId"(context: Handle, id: *mut u64);
    push_context = "cuCtxPushCurrent_v2"(context: Handle);
    pop_context = "cuCtxPopCurrent_v2"(context: *mut Handle);
    create_stream = "cuStreamCreate"(stream: *mut Handle, flags: c_uint);
    pin = "cuMemHostRegister_v2"(address: usize, length: usize, flags: c_uint);
    start_copy = "cuMemcpyAsync"(to: u64, from: u64, length: usize, stream: Handle);
    wait = "cuStreamSynchronize"(stream: Handle);
}

/// The driver, once the program has loaded one for CUDA 12 or later.
fn driver() -> Option<&'static Driver> {
    const NAME: &CStr = c"libcuda.so.1";
    static FOUND: OnceLock<Driver> = OnceLock::new();
    FOUND.get().or_else(|| {
        // SAFETY: this loads nothing. The handle is never closed, so the functions stay.
        let found = unsafe {
            let library = libc::dlopen(NAME.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            let found = if library.is_null() { None } else { Driver::find(library) };
            // The program must not find a message of ours.
            libc::dlerror();
            found
        }?;
        Some(FOUND.get_or_init(|| found))
    })
}

/// Whether this process could have GPU memory that we can serve.
pub fn is_loaded() -> bool {
    driver().is_some()
}

/// What the driver knows of an address.
struct Pointer {
    /// Zero for memory that the program has mapped itself, with `cuMemMap`.
    context: Handle,
    device: c_int,
    is_host: bool,
    /// Where its allocation or its mapping ends, whichever is first. No copy may go past that.
    end: u64,
    mapping: Range<u64>,
    block: u64,
}

impl Driver {
    fn describe(&self, address: u64) -> Option<Pointer> {
        let mut values = [0; ATTRIBUTES.len()];
        let places = values.each_mut().map(ptr::from_mut);
        // SAFETY: there is a place for each attribute, and none is wider than a word.
        unsafe { self.attributes(ATTRIBUTES.len() as c_uint, ATTRIBUTES.as_ptr(), places.as_ptr(), address) }.ok()?;
        let [context, kind, device, start, size, mapping_start, mapping_size, block] = values;
        let mapping = Some(mapping_start..mapping_start + mapping_size).filter(|mapping| mapping.contains(&address));
        let mapping = mapping.unwrap_or(start..start + size);
        let (context, device, end) = (context as Handle, device as c_int, mapping.end.min(start + size));
        (kind != 0 && end > address).then_some(Pointer {
            context,
            device,
            is_host: kind == HOST_MEMORY,
            end,
            mapping,
            block,
        })
    }

    /// # Safety
    /// The context is one that the driver has given.
    unsafe fn in_context<T>(&self, context: Handle, action: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        // SAFETY: passed on. The thread's own context is back in place afterwards.
        unsafe {
            self.push_context(context)?;
            let outcome = action();
            self.pop_context(&mut 0).and(outcome)
        }
    }

    /// The copier for a pointer's context. It is made at the first registration and then kept, as freeing may wait for the
    /// GPU. Its context is known by an id that is never reused, so one that the program has destroyed is not used again.
    fn copier(&self, pointer: &Pointer) -> Result<Arc<Mutex<Copier>>, Error> {
        #[derive(Default)]
        struct Known {
            primary: Vec<(c_int, Handle)>,
            copiers: Vec<(u64, Arc<Mutex<Copier>>)>,
        }
        static KNOWN: PerProcess<Mutex<Known>> = PerProcess::new();
        let (mut known, mut context, mut id) = (KNOWN.get().locked(), pointer.context, 0);
        if context == 0 {
            context = known.primary.iter().find(|(device, _)| *device == pointer.device).map_or(0, |found| found.1);
        }
        // SAFETY: each result goes to a variable of its type, and the context is the driver's.
        unsafe {
            if context == 0 {
                self.primary_context(&mut context, pointer.device.max(0))?;
                known.primary.push((pointer.device, context));
            }
            self.context_id(context, &mut id)?;
        }
        if let Some((_, copier)) = known.copiers.iter().find(|(its, _)| *its == id) {
            return Ok(copier.clone());
        }
        let (staging, mut stream) = (Scratch::new(2 * PIECE).or(Err(Error { call: "mmap", code: OUT_OF_MEMORY }))?, 0);
        // SAFETY: as above, and the pinned pages are never unmapped.
        unsafe {
            self.in_context(context, || {
                self.create_stream(&mut stream, STREAM_NON_BLOCKING)?;
                self.pin(staging.extent().address as usize, 2 * PIECE, 0)
            })
        }?;
        let copier = Arc::new(Mutex::new(Copier { context, stream, staging }));
        known.copiers.push((id, copier.clone()));
        Ok(copier)
    }
}

struct Copier {
    context: Handle,
    stream: Handle,
    /// Two pieces of pinned memory. With pageable memory the driver would stage a copy itself, on terms of its own.
    staging: Scratch,
}

impl Copier {
    /// # Safety
    /// As for [`copy`], and the range lies in one allocation. The context is current.
    unsafe fn copy(&self, driver: &Driver, address: u64, direction: Direction, bytes: Span<'_>) -> Result<(), Error> {
        // A piece's address on the GPU, its bytes, and where they are staged.
        let piece = |index: usize| {
            let part = bytes.split(index * PIECE).1.split(PIECE).0;
            let staged = self.staging.span((index % 2 * PIECE) as u64, part.len() as u32).expect("it holds two pieces");
            (address + (index * PIECE) as u64, part, staged)
        };
        for index in 0..bytes.len().div_ceil(PIECE) {
            let (on_gpu, part, staged) = piece(index);
            if direction == Direction::ToPeer {
                staged.fill(part);
            }
            let (to, from) = match direction {
                Direction::ToPeer => (on_gpu, staged.address() as u64),
                Direction::FromPeer => (staged.address() as u64, on_gpu),
            };
            // SAFETY: the stream is ours. The piece before the last has left this half of the staging memory.
            unsafe {
                if index != 0 {
                    driver.wait(self.stream)?;
                }
                driver.start_copy(to, from, part.len(), self.stream)?;
            }
            if let (Direction::FromPeer, Some((_, part, staged))) = (direction, index.checked_sub(1).map(piece)) {
                part.fill(staged);
            }
        }
        // SAFETY: the stream is ours.
        unsafe { driver.wait(self.stream) }?;
        if direction == Direction::FromPeer {
            let (_, part, staged) = piece((bytes.len() - 1) / PIECE);
            crate::copy(&[staged], &[part]);
        }
        Ok(())
    }
}

/// Copies between `bytes` and the driver's memory at `address`, and returns once the GPU can see the result.
/// [`Direction::ToPeer`] writes the latter. `None` if the driver does not know the address.
///
/// # Safety
/// The range is registered for that access.
pub unsafe fn copy(mut address: u64, direction: Direction, mut bytes: Span<'_>) -> Option<Result<(), Error>> {
    with_enough_stack(|| {
        let driver = driver()?;
        let mut pointer = driver.describe(address)?;
        let mut copy_all = || {
            while !bytes.is_empty() {
                let (part, rest) = bytes.split((pointer.end - address) as usize);
                let copier = driver.copier(&pointer)?;
                let copier = copier.locked();
                // SAFETY: passed on, and the part ends with its allocation.
                unsafe { driver.in_context(copier.context, || copier.copy(driver, address, direction, part)) }?;
                (address, bytes) = (address + part.len() as u64, rest);
                if !bytes.is_empty() {
                    pointer = driver.describe(address).ok_or(Error { call: "cuMemcpyAsync", code: INVALID_VALUE })?;
                }
            }
            Ok(())
        };
        Some(copy_all())
    })
}

/// The physical blocks behind a registered range. As with pages, a later block at the same address is not the region's.
pub struct Blocks {
    blocks: Vec<(Range<u64>, u64)>,
    /// It is the host's memory, which the driver has pinned.
    pub is_host: bool,
}

impl Blocks {
    /// Makes ready for copies. `Ok(None)` if the range is not the driver's.
    pub fn find(range: Extent) -> Result<Option<Self>, Error> {
        let Some(driver) = driver() else { return Ok(None) };
        let (mut found, mut address, mut gap) = (Self { blocks: Vec::new(), is_host: true }, range.address, 0);
        while address < range.address.saturating_add(range.length) {
            match driver.describe(address) {
                Some(pointer) => {
                    driver.copier(&pointer)?;
                    (address, gap, found.is_host) = (pointer.mapping.end, 0, found.is_host && pointer.is_host);
                    found.blocks.push((pointer.mapping, pointer.block));
                }
                None if gap >= LONGEST_GAP => return Ok(None),
                None => (address, gap) = ((address / GAP_STEP + 1).saturating_mul(GAP_STEP), gap + GAP_STEP),
            }
        }
        Ok((!found.blocks.is_empty()).then_some(found))
    }

    /// Whether a part of the range is still in the blocks that it had when it was registered.
    pub fn is_whole(&self, part: Extent) -> bool {
        let first = self.blocks.partition_point(|(range, _)| range.end <= part.address);
        let (mut address, end) = (part.address, part.address + part.length);
        for (range, block) in &self.blocks[first..] {
            let now = || with_enough_stack(|| driver()?.describe(address));
            if address >= end || !range.contains(&address) || now().is_none_or(|pointer| pointer.block != *block) {
                break;
            }
            address = range.end;
        }
        address >= end
    }
}
