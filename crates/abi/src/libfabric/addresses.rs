//! Address vectors, and addresses to and from C. An address is a `sockaddr_in` or a `sockaddr_in6`.

use std::ffi::{CStr, CString};
use std::net::{IpAddr, SocketAddr};
use std::ptr::{null, null_mut};

use provider::AddressVector;
use provider::limits::MAX_ADDRESSES;

use super::info::text;
use super::*;
use crate::rdmacm::sockaddr;

objects! {
    fid_av: "av" => AddressVector;
}

table! {
    CALLS: fi_ops_av {
        insert: fi_av_insert,
        insertsvc: fi_av_insertsvc,
        insertsym: fi_av_insertsym,
        remove: fi_av_remove,
        lookup: fi_av_lookup,
        straddr: fi_av_straddr,
        av_set: endpoint::fi_collective,
    }
}

fn length_of(address: SocketAddr) -> usize {
    sockaddr::stored(Some(address)).1 as usize
}

pub unsafe fn read_address(address: *const c_void, length: usize) -> Result<SocketAddr, Error> {
    let is_ipv6 = || {
        input_list(address.cast(), 2, "addr").is_ok_and(|family: &[u8]| family == (libc::AF_INET6 as u16).to_ne_bytes())
    };
    if length < size_of::<libc::sockaddr_in>() || length < size_of::<libc::sockaddr_in6>() && is_ipv6() {
        return Err(provider::Error::rule("the address is shorter than its family's sockaddr").into());
    }
    sockaddr::read(address.cast(), "addr")
}

/// Copies as much as fits, and sets `length` to the whole. Returns whether it all did.
pub unsafe fn put_address(address: SocketAddr, buffer: *mut c_void, length: *mut usize) -> Result<bool, Error> {
    let ((storage, whole), length) = (sockaddr::stored(Some(address)), output(length, "addrlen")?);
    let bytes = input_list((&raw const storage).cast(), whole as usize, "addr")?;
    Ok(put_bytes(bytes, buffer, std::mem::replace(length, bytes.len()))? == bytes.len())
}

/// `node` may also be a whole address in the form that `fi_av_straddr` gives.
pub unsafe fn resolve(
    node: Option<&CStr>,
    service: Option<&CStr>,
    format: u32,
    is_source: bool,
    is_numeric: bool,
) -> Result<SocketAddr, Error> {
    let whole =
        node.and_then(|node| node.to_str().ok()?.strip_prefix("fi_sockaddr")?.split_once("://")?.1.parse().ok());
    if let Some(address) = whole {
        return Ok(address);
    }
    // SAFETY: zero is a value of the hints. The strings are C's, and the list is read before it is freed.
    unsafe {
        let (mut hints, mut list): (libc::addrinfo, _) = (std::mem::zeroed(), null_mut());
        hints.ai_socktype = libc::SOCK_STREAM;
        hints.ai_flags =
            if is_source { libc::AI_PASSIVE } else { 0 } | if is_numeric { libc::AI_NUMERICHOST } else { 0 };
        let [node, service] = [node, service].map(|text| text.map_or(null(), CStr::as_ptr));
        let status = libc::getaddrinfo(node, service, &hints, &mut list);
        if status != 0 {
            let text = CStr::from_ptr(libc::gai_strerror(status)).to_string_lossy().into_owned();
            return Err(Error::Name { code: status, errno: libc::EADDRNOTAVAIL, text });
        }
        let found = std::iter::successors(list.as_ref(), |entry| entry.ai_next.as_ref());
        let found = found.filter_map(|entry| sockaddr::read(entry.ai_addr, "addr").ok());
        let best = found.min_by_key(|address| address.is_ipv6() != (format == SOCKADDR_IN6));
        libc::freeaddrinfo(list);
        best.ok_or(Error::Family(libc::AF_UNSPEC))
    }
}

/// Inserts each of `names`, and returns how many went in. An asynchronous vector says that in an event.
unsafe fn insert(
    (call, av): (&'static str, *mut fid_av),
    names: impl ExactSizeIterator<Item = Result<SocketAddr, Error>>,
    addresses: *mut u64,
    flags: u64,
    context: *mut c_void,
) -> Result<c_int, Error> {
    provider::Error::only_flags(flags, MORE | SYNC_ERR)?;
    engine::Error::at_most("count", names.len() as u64, MAX_ADDRESSES as u64, "an address vector's size")?;
    let mut addresses =
        output_list(addresses, if addresses.is_null() { 0 } else { names.len() }, "fi_addr")?.iter_mut();
    let mut statuses =
        output_list(context.cast(), if flags & SYNC_ERR == 0 { 0 } else { names.len() }, "context")?.iter_mut();
    let (av, mut inserted, mut failed) = (inner(av)?, 0, Vec::new());
    av.check_ready()?;
    for (name, index) in names.zip(0..) {
        let outcome =
            name.and_then(|name| Ok(av.insert(name)?)).inspect_err(|error| crate::failure::report(call, error));
        inserted += c_int::from(outcome.is_ok());
        failed.extend(outcome.is_err().then_some(index));
        statuses
            .next()
            .into_iter()
            .for_each(|status: &mut c_int| *status = outcome.as_ref().map_or_else(Error::errno, |_| 0));
        addresses.next().into_iter().for_each(|address| *address = *outcome.as_ref().unwrap_or(&ADDR_NOTAVAIL));
    }
    if av.is_asynchronous {
        av.report(context as usize, inserted as u64, &failed)?;
        return Ok(0);
    }
    Ok(inserted)
}

/// The host `steps` after `node`, which is an address or a name that ends in a number.
fn nth_node(node: &CStr, steps: usize) -> Option<CString> {
    let name = node.to_str().ok()?;
    let later = match name.parse() {
        _ if steps == 0 => name.to_owned(),
        Ok(IpAddr::V4(ip)) => std::net::Ipv4Addr::from(ip.to_bits().checked_add(steps as u32)?).to_string(),
        Ok(IpAddr::V6(ip)) => std::net::Ipv6Addr::from(ip.to_bits().checked_add(steps as u128)?).to_string(),
        Err(_) => {
            let (stem, digits) = name.split_at(name.trim_end_matches(|letter: char| letter.is_ascii_digit()).len());
            format!("{stem}{:01$}", digits.parse::<usize>().ok()?.checked_add(steps)?, digits.len())
        }
    };
    CString::new(later).ok()
}

operations! {
    control_path;
    fn fi_av_open(domain: *mut fid_domain, attributes: *mut fi_av_attr, av: *mut *mut fid_av, context: *mut c_void) -> Status {
        let attributes = output(attributes, "attr")?;
        provider::Error::only_flags(attributes.flags, SYMMETRIC | EVENT)?;
        if !attributes.name.is_null() {
            return Err(provider::Error::Unsupported("named address vectors").into());
        } else if attributes.kind == 0 {
            attributes.kind = AV_TABLE;
        }
        open(av, fid_av { fid: header(CLASS_AV, context), ops: CALLS }, || Ok(AddressVector::new(&inner(domain)?.domain, attributes.rx_ctx_bits, attributes.flags & EVENT != 0)?))
    }

    fn fi_av_insert(av: *mut fid_av, names: *const c_void, count: usize, addresses: *mut u64, flags: u64, context: *mut c_void) -> OrNegativeErrno<c_int> {
        let (mut next, mut stride) = (names, size_of::<libc::sockaddr_in>());
        let names = (0..count).map(|_| {
            let name = sockaddr::read(next.cast(), "addr").inspect(|&name| stride = length_of(name));
            next = if next.is_null() { next } else { next.wrapping_byte_add(stride) };
            name
        });
        insert(("fi_av_insert", av), names, addresses, flags, context)
    }

    fn fi_av_insertsvc(av: *mut fid_av, node: *const c_char, service: *const c_char, address: *mut u64, flags: u64, context: *mut c_void) -> OrNegativeErrno<c_int> {
        let name = resolve(text(node), text(service), SOCKADDR, false, false);
        insert(("fi_av_insertsvc", av), [name].into_iter(), address, flags, context)
    }

    fn fi_av_insertsym(av: *mut fid_av, node: *const c_char, nodes: usize, service: *const c_char, services: usize, addresses: *mut u64, flags: u64, context: *mut c_void) -> OrNegativeErrno<c_int> {
        let node = text(node).ok_or(Error::Null("node"))?;
        let names = (0..nodes.saturating_mul(services)).map(|index| {
            let no_next = || provider::Error::rule("the node or the service cannot be counted up that far");
            let first = resolve(Some(&nth_node(node, index / services).ok_or_else(no_next)?), text(service), SOCKADDR, false, false)?;
            let mut name = first;
            name.set_port(u16::try_from(usize::from(first.port()) + index % services).map_err(|_| no_next())?);
            Ok(name)
        });
        insert(("fi_av_insertsym", av), names, addresses, flags, context)
    }

    fn fi_av_remove(av: *mut fid_av, addresses: *const u64, count: usize, flags: u64) -> Status {
        provider::Error::only_flags(flags, 0)?;
        input_list(addresses, count, "fi_addr")?.iter().try_for_each(|&address| Ok(inner(av)?.remove(address)?))
    }

    fn fi_av_lookup(av: *mut fid_av, address: u64, name: *mut c_void, length: *mut usize) -> Status {
        put_address(inner(av)?.look_up(address)?, name, length).map(drop)
    }

    fn fi_av_straddr(_av: *mut fid_av, name: *const c_void, buffer: *mut c_char, length: *mut usize) -> OrZero<usize> {
        let name = sockaddr::read(name.cast(), "addr")?;
        let text = format!("fi_sockaddr_in{}://{name}", if name.is_ipv6() { "6" } else { "" });
        let room = std::mem::replace(output(length, "len")?, text.len() + 1);
        put_text(text.as_bytes(), buffer, room).map(|()| buffer as usize)
    }
}
