//! Counters.

use provider::Counter;

use super::*;

objects! {
    fid_cntr: "cntr" => Counter;
}

table! {
    CALLS: fi_ops_cntr {
        read: fi_cntr_read,
        readerr: fi_cntr_readerr,
        add: fi_cntr_add,
        set: fi_cntr_set,
        wait: fi_cntr_wait,
        adderr: fi_cntr_adderr,
        seterr: fi_cntr_seterr,
    }
}

operations! {
    data_path;
    fn fi_cntr_read(counter: *mut fid_cntr) -> OrZero<u64> {
        inner(counter).map(Counter::successes)
    }

    fn fi_cntr_readerr(counter: *mut fid_cntr) -> OrZero<u64> {
        inner(counter).map(Counter::failures)
    }
}

operations! {
    control_path;
    fn fi_cntr_open(domain: *mut fid_domain, attributes: *const fi_cntr_attr, counter: *mut *mut fid_cntr, context: *mut c_void) -> Status {
        let attributes = input(attributes, "attr")?;
        provider::Error::only_flags(attributes.flags, 0)?;
        if attributes.events != 0 {
            return Err(provider::Error::Unsupported("counters of anything but completions").into());
        }
        let whole = fid_cntr { fid: header(CLASS_CNTR, context), ops: CALLS };
        open(counter, whole, || Ok(Counter::new(&inner(domain)?.domain, attributes.wait_obj)?))
    }

    fn fi_cntr_add(counter: *mut fid_cntr, value: u64) -> Status {
        inner(counter).map(|counter| counter.change(|counts| counts.successes = counts.successes.wrapping_add(value)))
    }

    fn fi_cntr_adderr(counter: *mut fid_cntr, value: u64) -> Status {
        inner(counter).map(|counter| counter.change(|counts| counts.failures = counts.failures.wrapping_add(value)))
    }

    fn fi_cntr_set(counter: *mut fid_cntr, value: u64) -> Status {
        inner(counter).map(|counter| counter.change(|counts| counts.successes = value))
    }

    fn fi_cntr_seterr(counter: *mut fid_cntr, value: u64) -> Status {
        inner(counter).map(|counter| counter.change(|counts| counts.failures = value))
    }

    fn fi_cntr_wait(counter: *mut fid_cntr, threshold: u64, timeout: c_int) -> Status {
        match inner(counter)?.wait(threshold, timeout_of(timeout))? {
            Some(true) => Ok(()),
            Some(false) => Err(Error::Silent(EAVAIL)),
            None => Err(Error::Silent(libc::ETIMEDOUT)),
        }
    }
}
