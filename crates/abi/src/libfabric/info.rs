//! The provider's entry point, `fi_getinfo`, and `fi_info` to and from [`Terms`].

use std::ffi::CStr;
use std::net::SocketAddr;
use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError};

use provider::limits::*;
use provider::{Declined, Terms, Version};

use super::addresses::{read_address, resolve};
use super::*;
use crate::guard::{OrNull, Void, export};
use crate::rdmacm::sockaddr;

const NAME: &CStr = c"softfabric";
const PROTOCOL: u32 = PROV_SPECIFIC | 0x5346;
/// libfabric passes it when a utility provider looks for one to layer on. Such a pair would be listed before this
/// provider, under its name, and be slower.
const FOR_LAYERING: u64 = 1 << 59;
/// libfabric copies each structure at the size that it has in its own version, so each gets room to have grown.
const ROOM: usize = 512;

/// libfabric never frees a provider. This keeps it from a leak checker's report.
static HANDED_OUT: Mutex<Vec<usize>> = Mutex::new(Vec::new());

export! {
    fn fi_prov_ini() -> OrNull<fi_provider> {
        let number = |text: &str| text.parse().unwrap_or(0);
        let version = Version::new(number(env!("CARGO_PKG_VERSION_MAJOR")), number(env!("CARGO_PKG_VERSION_MINOR")));
        // libfabric keeps its own notes in the structure, and a program may hold two copies of libfabric.
        allocate(fi_provider {
            version: version.0,
            fi_version: Version::NEWEST.0,
            context: [0; 4],
            name: NAME.as_ptr(),
            getinfo: Function(fi_getinfo as *const c_void),
            fabric: Function(domain::fi_fabric as *const c_void),
            cleanup: Function(cleanup as *const c_void),
        })
        .inspect(|&provider| HANDED_OUT.lock().unwrap_or_else(PoisonError::into_inner).push(provider as usize))
    }
}

/// With `calloc`, as `fi_freeinfo` gives it to `free`.
fn allocate<T>(value: T) -> Result<*mut T, Error> {
    const { assert!(size_of::<T>() <= ROOM) };
    // SAFETY: `calloc` aligns for any C type, and gives room for this one or NULL.
    unsafe {
        let place = libc::calloc(1, ROOM).cast::<T>();
        (!place.is_null()).then(|| place.write(value)).ok_or(Error::Silent(libc::ENOMEM))?;
        Ok(place)
    }
}

/// The provider runs on the first device.
fn domain_name() -> &'static CStr {
    // SAFETY: there is always a first device, which is never freed, and its name is a C string.
    unsafe { CStr::from_ptr((*crate::verbs::device_at(0)).name.as_ptr()) }
}

fn allocate_name(name: &CStr) -> Result<*mut c_char, Error> {
    let place = allocate(0 as c_char)?;
    // SAFETY: `allocate` gives that much room.
    unsafe { put_text(name.to_bytes(), place, ROOM) }.map(|()| place)
}

fn allocate_address(address: Option<SocketAddr>) -> Result<(*mut c_void, usize), Error> {
    let (storage, length) = sockaddr::stored(address);
    Ok((if length == 0 { null_mut() } else { allocate(storage)?.cast() }, length as usize))
}

pub unsafe fn text<'a>(text: *const c_char) -> Option<&'a CStr> {
    // SAFETY: null or a C string, by the crate's pointer rules.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })
}

/// The five parts of an `fi_info`. One that is absent is all zeroes.
struct Parts(fi_tx_attr, fi_rx_attr, fi_ep_attr, fi_domain_attr, fi_fabric_attr);

impl Parts {
    unsafe fn of(info: &fi_info) -> Self {
        unsafe fn part<T: Copy + Default>(pointer: *const T) -> T {
            present(pointer).copied().unwrap_or_default()
        }
        Self(part(info.tx_attr), part(info.rx_attr), part(info.ep_attr), part(info.domain_attr), part(info.fabric_attr))
    }

    fn offered(terms: &Terms) -> Self {
        let tx = fi_tx_attr {
            caps: terms.caps & Terms::TRANSMIT_CAPS,
            op_flags: terms.transmit_flags,
            msg_order: terms.order,
            inject_size: MAX_EAGER,
            size: MAX_TRANSMITS,
            iov_limit: MAX_PIECES,
            rma_iov_limit: MAX_PIECES,
            ..Default::default()
        };
        let rx = fi_rx_attr {
            caps: terms.caps & Terms::RECEIVE_CAPS,
            op_flags: terms.receive_flags,
            msg_order: terms.order,
            total_buffered_recv: MAX_UNEXPECTED,
            size: MAX_RECEIVES,
            iov_limit: MAX_PIECES,
            ..Default::default()
        };
        let ep = fi_ep_attr {
            kind: terms.endpoint_type,
            protocol: PROTOCOL,
            protocol_version: 2,
            max_msg_size: if terms.endpoint_type == EP_DGRAM { MAX_EAGER } else { MAX_MESSAGE },
            max_order_raw_size: MAX_MESSAGE,
            max_order_war_size: MAX_ATOMIC,
            max_order_waw_size: MAX_MESSAGE,
            mem_tag_format: terms.tag_format,
            tx_ctx_cnt: terms.contexts[0],
            rx_ctx_cnt: terms.contexts[1],
            ..Default::default()
        };
        let most_contexts = if terms.endpoint_type == EP_MSG { 1 } else { MAX_CONTEXTS };
        let domain = fi_domain_attr {
            threading: terms.threading,
            control_progress: terms.control_progress,
            data_progress: terms.data_progress,
            resource_mgmt: terms.resource_management,
            av_type: terms.av_type,
            mr_mode: terms.mr_mode,
            mr_key_size: size_of::<u64>(),
            cq_data_size: size_of::<u64>(),
            cq_cnt: MAX_OBJECTS,
            ep_cnt: MAX_OBJECTS,
            tx_ctx_cnt: MAX_OBJECTS,
            rx_ctx_cnt: MAX_OBJECTS,
            max_ep_tx_ctx: most_contexts,
            max_ep_rx_ctx: most_contexts,
            max_ep_stx_ctx: MAX_OBJECTS,
            max_ep_srx_ctx: MAX_OBJECTS,
            cntr_cnt: MAX_OBJECTS,
            mr_iov_limit: 1,
            caps: Terms::DOMAIN_CAPS,
            max_err_data: MAX_CONNECTION_DATA,
            mr_cnt: MAX_REGIONS,
            ..Default::default()
        };
        Self(tx, rx, ep, domain, fi_fabric_attr::default())
    }

    /// Checks that an offer meets these hints, in what [`Terms`] leaves out.
    unsafe fn check_met_by(&self, offer: &Self) -> Result<(), Declined> {
        macro_rules! at_most {
            ($($part:tt $name:literal: $($field:ident)+;)+) => {$($(
                let (asked, most) = (self.$part.$field, offer.$part.$field);
                if asked > most {
                    return Err(format!("{}->{} {asked}, above the limit of {most}", $name, stringify!($field)));
                }
            )+)+};
        }
        at_most! {
            0 "tx_attr": comp_order inject_size size iov_limit rma_iov_limit;
            1 "rx_attr": comp_order size iov_limit;
            2 "ep_attr": protocol_version max_msg_size max_order_raw_size max_order_war_size max_order_waw_size auth_key_size;
            3 "domain_attr": cq_data_size cq_cnt ep_cnt tx_ctx_cnt rx_ctx_cnt max_ep_tx_ctx max_ep_rx_ctx max_ep_stx_ctx
                max_ep_srx_ctx cntr_cnt mr_iov_limit auth_key_size mr_cnt;
        }
        let is_named = |hint, name| text(hint).is_none_or(|hint| hint == name);
        let is_ours = |handle: *mut fid| handle.is_null() || handle::class_of(handle).is_ok();
        let hints = [
            ("ep_attr->protocol", [0, PROTOCOL].contains(&self.2.protocol)),
            ("domain_attr->caps", self.3.caps & !offer.3.caps == 0),
            ("domain_attr->name", is_named(self.3.name, domain_name())),
            ("fabric_attr->name", is_named(self.4.name, NAME)),
            ("domain_attr->domain", is_ours(self.3.domain.cast())),
            ("fabric_attr->fabric", is_ours(self.4.fabric.cast())),
        ];
        hints.into_iter().find(|(_, is_met)| !is_met).map_or(Ok(()), |(name, _)| Err(name.into()))
    }
}

pub unsafe fn terms_of(info: &fi_info) -> Result<Terms, Error> {
    let Parts(tx, rx, ep, domain, _) = Parts::of(info);
    let address =
        |pointer: *mut c_void, length| (!pointer.is_null()).then(|| read_address(pointer, length)).transpose();
    Ok(Terms {
        endpoint_type: ep.kind,
        caps: info.caps | tx.caps | rx.caps,
        contexts: [ep.tx_ctx_cnt, ep.rx_ctx_cnt],
        order: tx.msg_order | rx.msg_order,
        transmit_flags: tx.op_flags,
        receive_flags: rx.op_flags,
        tag_format: ep.mem_tag_format,
        mr_mode: domain.mr_mode,
        threading: domain.threading,
        control_progress: domain.control_progress,
        data_progress: domain.data_progress,
        resource_management: domain.resource_mgmt,
        av_type: domain.av_type,
        address_format: info.addr_format,
        source: address(info.src_addr, info.src_addrlen)?,
        destination: address(info.dest_addr, info.dest_addrlen)?,
    })
}

/// `version` is given where libfabric will not see the result, and so will not fill in the provider's name.
pub fn describe(terms: &Terms, version: Option<Version>) -> Result<*mut fi_info, Error> {
    #[repr(C)]
    struct NewestDomain(fi_domain_attr, fi_domain_attr_tail);
    let Parts(tx, rx, ep, domain, mut fabric) = Parts::offered(terms);
    let tail = fi_domain_attr_tail { max_cntr_value: u64::MAX, max_err_cntr_value: u64::MAX, ..Default::default() };
    if let Some(version) = version {
        (fabric.prov_name, fabric.api_version) = (allocate_name(NAME)?, version.0);
    }
    let ((src_addr, src_addrlen), (dest_addr, dest_addrlen)) =
        (allocate_address(terms.source)?, allocate_address(terms.destination)?);
    allocate(fi_info {
        caps: terms.caps,
        addr_format: terms.address_format,
        src_addrlen,
        dest_addrlen,
        src_addr,
        dest_addr,
        tx_attr: allocate(tx)?,
        rx_attr: allocate(rx)?,
        ep_attr: allocate(ep)?,
        domain_attr: allocate(NewestDomain(fi_domain_attr { name: allocate_name(domain_name())?, ..domain }, tail))?
            .cast(),
        fabric_attr: allocate(fi_fabric_attr { name: allocate_name(NAME)?, ..fabric })?,
        ..Default::default()
    })
}

unsafe fn parse_hints(
    node: Option<&CStr>,
    service: Option<&CStr>,
    flags: u64,
    hints: Option<&fi_info>,
) -> Result<Terms, Declined> {
    let mut terms = match hints {
        Some(hints) if !matches!(hints.addr_format, 0..=SOCKADDR_IN6 | SOCKADDR_IP) => {
            return Err(format!("addr_format {}", hints.addr_format));
        }
        Some(hints) => terms_of(hints).map_err(|error| format!("src_addr or dest_addr: {error}"))?,
        None => Terms::anything(),
    };
    if node.is_some() || service.is_some() {
        let is_source = flags & SOURCE != 0;
        let address = resolve(node, service, terms.address_format, is_source, flags & NUMERICHOST != 0);
        *(if is_source { &mut terms.source } else { &mut terms.destination }) =
            Some(address.map_err(|error| format!("node or service: {error}"))?);
    }
    if let Some(passive) = hints.and_then(|hints| endpoint::passive(hints.handle).ok()) {
        terms.source = Some(passive.name().map_err(|error| format!("handle: {error}"))?);
    }
    Ok(terms)
}

/// libfabric asks every provider, whichever the program wants, so the reason is given only to someone who traces.
fn decline(hint: &Declined) -> Error {
    if engine::is_set("SOFTFABRIC_TRACE") {
        engine::report("fi_getinfo", format_args!("the provider cannot meet the hint {hint}"));
    }
    Error::Silent(libc::ENODATA)
}

operations! {
    control_path;
    fn fi_getinfo(version: u32, node: *const c_char, service: *const c_char, flags: u64, hints: *const fi_info, info: *mut *mut fi_info) -> Status {
        let (hints, list) = (present(hints), output(info, "info")?);
        if flags & FOR_LAYERING != 0 {
            return Err(Error::Silent(libc::ENODATA));
        }
        let terms = parse_hints(text(node), text(service), flags, hints).map_err(|hint| decline(&hint))?;
        let (asked, mut declined) = (Parts::of(hints.unwrap_or(&fi_info::default())), Declined::new());
        *list = null_mut();
        for offer in terms.offers(Version(version))?.into_iter().rev() {
            match offer.and_then(|offer| asked.check_met_by(&Parts::offered(&offer)).map(|()| offer)) {
                Ok(offer) => {
                    let info = output(describe(&offer, None)?, "info")?;
                    output(info.domain_attr, "domain_attr")?.domain = asked.3.domain;
                    output(info.fabric_attr, "fabric_attr")?.fabric = asked.4.fabric;
                    info.handle = hints.map(|hints| hints.handle).filter(|&handle| endpoint::passive(handle).is_ok()).unwrap_or(null_mut());
                    info.next = std::mem::replace(list, info);
                }
                Err(hint) => declined = hint,
            }
        }
        if list.is_null() { Err(decline(&declined)) } else { Ok(()) }
    }

    /// The device lasts as long as the process.
    fn cleanup() -> Void {
        Ok(())
    }
}
