//! How faults are spelled.

use std::str::FromStr;
use std::time::Duration;

use agent::Command;
use rustix::io::Errno;
use wire::cm::RejectReason;
use wire::{Code, WcStatus};

use super::schedule::{Period, Schedule};

const FORMS: &str = "\
The forms are:
  loss=1%  duplicate=1%  reorder=1%   of the packets that the program sends
  delay=5ms                           before each request leaves (us, ms or s)
  bandwidth=100MB/s                   of all its requests (B, kB, MB, GB, kbit, Mbit or Gbit)
  ibv_reg_mr@3=ENOMEM                 the third call of that verb fails
  request@3=RETRY_EXC_ERR             the third send-queue request ends with that status
  connect@3=28                        the third connection request is rejected for that reason
  port-down@2s..5s                    the ports are down for that time, or with @2s from then on
  device-remove@2s..5s                the device is absent for that time
  device-fatal@2s                     the device fails then
@3+ is the third and all after it, and no @ means every one. Join faults with commas.
soft1/loss=1% is for one device, and soft1:2/port-down for one port.";

const LONGEST_DELAY: f64 = 3600.0;

/// The calls that can be made to fail.
const CALLS: &str = "ibv_get_device_list ibv_open_device ibv_close_device ibv_query_device ibv_query_port ibv_query_gid \
    ibv_query_pkey ibv_alloc_pd ibv_dealloc_pd ibv_alloc_td ibv_dealloc_td ibv_alloc_parent_domain ibv_open_xrcd \
    ibv_close_xrcd ibv_reg_mr ibv_rereg_mr ibv_dereg_mr ibv_alloc_null_mr ibv_advise_mr ibv_alloc_mw ibv_bind_mw \
    ibv_dealloc_mw ibv_alloc_dm ibv_free_dm ibv_reg_dm_mr ibv_create_comp_channel ibv_destroy_comp_channel ibv_create_cq \
    ibv_resize_cq ibv_destroy_cq ibv_req_notify_cq ibv_poll_cq ibv_start_poll ibv_next_poll ibv_create_srq ibv_modify_srq \
    ibv_query_srq ibv_destroy_srq ibv_create_qp ibv_open_qp ibv_modify_qp ibv_query_qp ibv_destroy_qp ibv_create_ah \
    ibv_create_ah_from_wc ibv_destroy_ah ibv_attach_mcast ibv_detach_mcast ibv_post_send ibv_post_recv ibv_post_srq_recv \
    rdma_create_event_channel rdma_create_id rdma_destroy_id rdma_migrate_id rdma_set_option rdma_getaddrinfo \
    rdma_create_ep rdma_bind_addr rdma_listen rdma_resolve_addr rdma_resolve_route rdma_create_qp rdma_create_srq \
    rdma_init_qp_attr rdma_connect rdma_accept rdma_reject rdma_establish rdma_disconnect rdma_join_multicast \
    rdma_leave_multicast";

const ERRNOS: [(&str, Errno); 26] = [
    ("EPERM", Errno::PERM),
    ("ENOENT", Errno::NOENT),
    ("EINTR", Errno::INTR),
    ("EIO", Errno::IO),
    ("EBADF", Errno::BADF),
    ("EAGAIN", Errno::AGAIN),
    ("ENOMEM", Errno::NOMEM),
    ("EACCES", Errno::ACCESS),
    ("EFAULT", Errno::FAULT),
    ("EBUSY", Errno::BUSY),
    ("ENODEV", Errno::NODEV),
    ("EINVAL", Errno::INVAL),
    ("EMFILE", Errno::MFILE),
    ("ENOSPC", Errno::NOSPC),
    ("ENOSYS", Errno::NOSYS),
    ("ENODATA", Errno::NODATA),
    ("EOVERFLOW", Errno::OVERFLOW),
    ("EOPNOTSUPP", Errno::OPNOTSUPP),
    ("EADDRINUSE", Errno::ADDRINUSE),
    ("EADDRNOTAVAIL", Errno::ADDRNOTAVAIL),
    ("ENETDOWN", Errno::NETDOWN),
    ("ENETUNREACH", Errno::NETUNREACH),
    ("ECONNRESET", Errno::CONNRESET),
    ("ETIMEDOUT", Errno::TIMEDOUT),
    ("ECONNREFUSED", Errno::CONNREFUSED),
    ("EHOSTUNREACH", Errno::HOSTUNREACH),
];

/// The constant's name, for an errno that RDMA calls give.
pub fn errno_name(errno: i32) -> Option<&'static str> {
    ERRNOS.iter().find(|(_, known)| known.raw_os_error() == errno).map(|&(name, _)| name)
}

/// The name under which a call is counted. Headers pick a verb's variant behind the program's back, so all count as one.
pub(crate) fn call_named(name: &str) -> Option<&'static str> {
    let plain = ["_ex", "_iova", "_iova2"].iter().find_map(|suffix| name.strip_suffix(suffix)).unwrap_or(name);
    CALLS.split_whitespace().find(|&known| known == plain)
}

/// A probability, in billionths.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Chance(u32);

impl Chance {
    const CERTAIN: u32 = 1_000_000_000;

    pub fn is_possible(self) -> bool {
        self.0 != 0
    }

    pub fn occurs(self, rng: &mut fastrand::Rng) -> bool {
        self.is_possible() && rng.u32(..Self::CERTAIN) < self.0
    }
}

/// Something that happens on some occasions, which count from one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Rule<T> {
    pub turns: std::ops::RangeInclusive<u64>,
    pub effect: T,
}

/// Faults to inject into one device. Parse it from a spec such as `loss=1%,request@3=RETRY_EXC_ERR`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Faults {
    /// The same seed gives the same decisions.
    pub seed: u64,
    pub(crate) loss: Chance,
    pub(crate) duplicate: Chance,
    pub(crate) reorder: Chance,
    pub(crate) delay: Duration,
    pub(crate) bytes_per_second: Option<u64>,
    pub(crate) calls: Vec<(&'static str, Rule<i32>)>,
    pub(crate) requests: Vec<Rule<WcStatus>>,
    pub(crate) connects: Vec<Rule<RejectReason>>,
    pub(crate) schedule: Schedule,
    /// The faults that are for one device, or for one of its ports.
    targeted: Vec<(String, Option<u8>, String)>,
}

impl Faults {
    /// Whether the seed matters.
    pub fn is_random(&self) -> bool {
        [self.loss, self.duplicate, self.reorder].into_iter().any(Chance::is_possible)
            || self.targeted.iter().any(|(device, ..)| self.of_device(device).is_random())
    }

    /// Those that are for every device, and those for this one.
    pub fn of_device(&self, name: &str) -> Self {
        let mut own = Self { targeted: Vec::new(), ..self.clone() };
        for (_, port, fault) in self.targeted.iter().filter(|(device, ..)| device == name) {
            // It was read once already.
            let _ = own.add(fault, *port);
        }
        own
    }

    /// The devices that it names, each with the port if it names one.
    pub(crate) fn targets(&self) -> impl Iterator<Item = (&str, Option<u8>)> {
        self.targeted.iter().map(|(name, port, _)| (&**name, *port))
    }

    pub(crate) fn touch_requests(&self) -> bool {
        self.is_random() || !self.delay.is_zero() || self.bytes_per_second.is_some() || !self.requests.is_empty()
    }

    fn add_with_target<'a>(&mut self, text: &'a str) -> Result<(), Slip<'a>> {
        let Some((target, fault)) = text.split_once('/').filter(|(target, _)| !target.contains(['=', '@'])) else {
            return self.add(text, None);
        };
        let (device, port) = target.split_once(':').map_or((target, None), |(device, port)| (device, Some(port)));
        let number = |port: &'a str| {
            port.parse().ok().filter(|&number: &u8| number != 0).ok_or(Slip(port, "a port's number".into()))
        };
        let (port, mut alone) = (port.map(number).transpose()?, Self::default());
        alone.add(fault, port)?;
        if !alone.calls.is_empty() || !alone.connects.is_empty() {
            return Err(Slip(target, "no device, as calls and connections are counted for the whole process".into()));
        } else if port.is_some() && !fault.starts_with("port-down") {
            return Err(Slip(target, "a device with no port, as only port-down is for one port".into()));
        }
        self.targeted.push((device.into(), port, fault.into()));
        Ok(())
    }

    fn add<'a>(&mut self, fault: &'a str, port: Option<u8>) -> Result<(), Slip<'a>> {
        if let Some((command, period)) = outage(fault, port)? {
            self.schedule.add(period, command);
            return Ok(());
        }
        let (subject, value) = fault.split_at(fault.find('=').unwrap_or(fault.len()));
        let (name, turns) = subject.split_at(subject.find('@').unwrap_or(subject.len()));
        let value = || value.strip_prefix('=').ok_or(Slip(value, "= and a value".into()));
        let always = || if turns.is_empty() { value() } else { Err(Slip(turns, format!("=, as {name} takes no @"))) };
        match name {
            "loss" => self.loss = chance(always()?)?,
            "duplicate" => self.duplicate = chance(always()?)?,
            "reorder" => self.reorder = chance(always()?)?,
            "delay" => self.delay = delay(always()?)?,
            "bandwidth" => self.bytes_per_second = Some(bandwidth(always()?)?),
            "request" => self.requests.push(Rule { turns: range(turns)?, effect: status(value()?)? }),
            "connect" => self.connects.push(Rule { turns: range(turns)?, effect: reason(value()?)? }),
            _ => self.calls.push((call(name)?, Rule { turns: range(turns)?, effect: errno(value()?)? })),
        }
        Ok(())
    }
}

/// The part of a spec that is wrong, and what should stand there.
struct Slip<'a>(&'a str, String);

/// A number and one of these units, in terms of the first factor's unit.
fn quantity(text: &str, units: &[(&str, f64)]) -> Option<f64> {
    let (number, unit) = text.split_at(text.find(|next: char| !next.is_ascii_digit() && next != '.')?);
    Some(number.parse::<f64>().ok()? * units.iter().find(|(name, _)| *name == unit)?.1)
}

fn chance(text: &str) -> Result<Chance, Slip<'_>> {
    let share = quantity(text, &[("%", 0.01)]).filter(|&share| share <= 1.0);
    let share = share.ok_or(Slip(text, "a share from 0% to 100%".into()))?;
    Ok(Chance((share * f64::from(Chance::CERTAIN)).round() as u32))
}

fn delay(text: &str) -> Result<Duration, Slip<'_>> {
    let seconds = quantity(text, &[("us", 1e-6), ("µs", 1e-6), ("ms", 1e-3), ("s", 1.0)]);
    let seconds = seconds.filter(|&seconds| seconds <= LONGEST_DELAY);
    seconds.map(Duration::from_secs_f64).ok_or(Slip(text, format!("a time with its unit, up to {LONGEST_DELAY}s")))
}

/// `None` if it is another kind of fault.
fn outage(text: &str, port: Option<u8>) -> Result<Option<(Command, Period)>, Slip<'_>> {
    let command = match text.split('@').next() {
        Some("port-down") => Command::PortDown(port),
        Some("device-remove") => Command::RemoveDevice,
        Some("device-fatal") => Command::FailDevice,
        _ => return Ok(None),
    };
    Ok(Some((command, period(text, command.undoing().is_some())?)))
}

fn period(text: &str, may_end: bool) -> Result<Period, Slip<'_>> {
    let Some((name, times)) = text.split_once('@') else { return Ok(Period::default()) };
    let (from, until) = times.split_once("..").unwrap_or((times, ""));
    let period = Period { from: delay(from)?, until: (!until.is_empty()).then(|| delay(until)).transpose()? };
    match period.until {
        Some(_) if !may_end => Err(Slip(until, format!("no end, as {name} happens once"))),
        Some(end) if end <= period.from => Err(Slip(until, format!("a time after {from}"))),
        _ => Ok(period),
    }
}

impl Period {
    /// Reads the times of a fault such as `port-down@2s..5s`.
    pub fn of(spec: &str, may_end: bool) -> Result<Self, BadFault> {
        period(spec, may_end).map_err(|slip| BadFault::new(spec, slip))
    }
}

fn bandwidth(text: &str) -> Result<u64, Slip<'_>> {
    let units = [("B", 1.0), ("kB", 1e3), ("MB", 1e6), ("GB", 1e9), ("kbit", 125.0), ("Mbit", 125e3), ("Gbit", 125e6)];
    let rate = quantity(text.strip_suffix("/s").unwrap_or(text), &units).filter(|&rate| rate >= 1.0);
    rate.map(|rate| rate as u64).ok_or(Slip(text, "a rate with its unit, from 1B/s".into()))
}

fn range(text: &str) -> Result<std::ops::RangeInclusive<u64>, Slip<'_>> {
    let Some(count) = text.strip_prefix('@') else { return Ok(1..=u64::MAX) };
    let first = count.strip_suffix('+').unwrap_or(count).parse().ok().filter(|&first| first != 0);
    let first = first.ok_or(Slip(count, "a count from 1".into()))?;
    Ok(first..=if count.ends_with('+') { u64::MAX } else { first })
}

/// By number, or by name with or without its prefix.
fn code<C: Code>(text: &str, prefix: &str) -> Option<C> {
    let name = text.to_uppercase();
    let is_it = |code: &C| {
        text.parse() == Ok(code.number()) || code.name() == name || code.name().strip_prefix(prefix) == Some(&name)
    };
    C::ALL.iter().copied().find(is_it)
}

fn status(text: &str) -> Result<WcStatus, Slip<'_>> {
    let status = code(text, "IBV_WC_").filter(|&status| status != WcStatus::Success);
    status.ok_or(Slip(text, "a failing status that `softfabric explain wc` lists, by name or number".into()))
}

fn reason(text: &str) -> Result<RejectReason, Slip<'_>> {
    code(text, "IB_CM_REJ_")
        .ok_or(Slip(text, "a reason that `softfabric explain reject` lists, by name or number".into()))
}

fn errno(text: &str) -> Result<i32, Slip<'_>> {
    let named = ERRNOS.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)).map(|(_, errno)| errno.raw_os_error());
    let errno = named.or(text.parse().ok().filter(|number| (1..4096).contains(number)));
    errno.ok_or_else(|| Slip(text, format!("an errno's number, or one of {}", ERRNOS.map(|(name, _)| name).join(" "))))
}

fn call(text: &str) -> Result<&'static str, Slip<'_>> {
    call_named(text).ok_or_else(|| {
        let family = ["ibv_", "rdma_"].into_iter().find(|family| text.starts_with(family));
        let known =
            |family| CALLS.split_whitespace().filter(|call| call.starts_with(family)).collect::<Vec<_>>().join(" ");
        Slip(text, family.map_or("the name of a fault or a verb".into(), |family| format!("one of {}", known(family))))
    })
}

/// A spec that could not be read. Its text marks the place, and lists the valid forms.
#[derive(Clone, Debug, thiserror::Error)]
#[error("at column {}, expected {expected}\n  {spec}\n  {:column$}{:^<width$}\n{FORMS}", column + 1, "", "")]
pub struct BadFault {
    spec: String,
    column: usize,
    width: usize,
    expected: String,
}

impl BadFault {
    fn new(spec: &str, Slip(part, expected): Slip<'_>) -> Self {
        let column = spec[..part.as_ptr().addr() - spec.as_ptr().addr()].chars().count();
        Self { spec: spec.replace(char::is_control, " "), column, width: part.chars().count().max(1), expected }
    }
}

impl FromStr for Faults {
    type Err = BadFault;

    fn from_str(spec: &str) -> Result<Self, BadFault> {
        let mut faults = Self::default();
        spec.split(',')
            .try_for_each(|fault| faults.add_with_target(fault.trim()))
            .map_err(|slip| BadFault::new(spec, slip))?;
        Ok(faults)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_is_read() {
        let spec =
            "loss=0.5%, delay=1.5ms,bandwidth=8Mbit/s,ibv_reg_mr_iova2@2+=enomem,request@3=12,connect=CONSUMER_DEFINED";
        let expected = Faults {
            loss: Chance(5_000_000),
            delay: Duration::from_micros(1500),
            bytes_per_second: Some(1_000_000),
            calls: vec![("ibv_reg_mr", Rule { turns: 2..=u64::MAX, effect: 12 })],
            requests: vec![Rule { turns: 3..=3, effect: WcStatus::RetryExceeded }],
            connects: vec![Rule { turns: 1..=u64::MAX, effect: RejectReason::Consumer }],
            ..Faults::default()
        };
        assert_eq!(spec.parse::<Faults>().unwrap(), expected);
    }

    #[test]
    fn a_fault_with_a_device_is_for_that_device_alone() {
        let faults: Faults = "bandwidth=1MB/s,soft1/loss=1%,soft1:2/port-down@2s..5s".parse().unwrap();
        let [first, second] = ["soft0", "soft1"].map(|name| faults.of_device(name));
        assert_eq!(first, "bandwidth=1MB/s".parse().unwrap());
        let steps = [(2, Command::PortDown(Some(2))), (5, Command::PortUp(Some(2)))];
        assert_eq!(second.schedule.steps, steps.map(|(seconds, step)| (Duration::from_secs(seconds), step)));
        assert!(faults.is_random() && second.is_random() && second.bytes_per_second.is_some());
    }

    #[test]
    fn a_mistake_is_marked_where_it_stands() {
        for (spec, marks) in [
            ("los=1%", "^^^"),
            ("loss=101%", "     ^^^^"),
            ("loss=1%,delay=5", "              ^"),
            ("loss", "    ^"),
            ("loss@2=1%", "    ^^"),
            ("request@0=12", "        ^"),
            ("request=SUCCESS", "        ^^^^^^^"),
            ("bandwidth=0B/s", "          ^^^^"),
            ("ibv_reg_mr=ENOPE", "           ^^^^^"),
            ("port-down@5s..2s", "              ^^"),
            ("soft1:2/loss=1%", "^^^^^^^"),
            ("delay=1µs,", "          ^"),
        ] {
            let text = spec.parse::<Faults>().unwrap_err().to_string();
            assert!(text.contains(&format!("\n  {spec}\n  {marks}\nThe forms")), "{text}");
        }
    }
}
