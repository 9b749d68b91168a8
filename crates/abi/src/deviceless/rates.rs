//! Conversions between `enum ibv_rate`, multiples of 2.5 Gb/s and Mb/s.

use std::ffi::c_int;

use crate::guard::{OrZero, export};

/// The result for a rate that the table lacks, or that has no multiple.
const NONE: c_int = -1;
const IBV_RATE_MAX: c_int = 0;

struct Rate {
    code: c_int,
    multiple: c_int,
    mbps: c_int,
}

const fn rate(code: c_int, multiple: c_int, mbps: c_int) -> Rate {
    Rate { code, multiple, mbps }
}

const RATES: &[Rate] = &[
    rate(2, 1, 2_500),
    rate(3, 4, 10_000),
    rate(4, 12, 30_000),
    rate(5, 2, 5_000),
    rate(6, 8, 20_000),
    rate(7, 16, 40_000),
    rate(8, 24, 60_000),
    rate(9, 32, 80_000),
    rate(10, 48, 120_000),
    rate(11, NONE, 14_062),
    rate(12, NONE, 56_250),
    rate(13, NONE, 112_500),
    rate(14, NONE, 168_750),
    rate(15, NONE, 25_781),
    rate(16, NONE, 103_125),
    rate(17, NONE, 206_250),
    rate(18, NONE, 309_375),
    rate(19, 11, 28_125),
    rate(20, 20, 53_125),
    rate(21, 160, 425_000),
    rate(22, 240, 637_500),
    rate(23, 320, 850_000),
    rate(24, 480, 1_275_000),
];

export! {
    "IBVERBS_1.0" fn ibv_rate_to_mult(code: c_int) -> OrZero<c_int> {
        Ok(RATES.iter().find(|rate| rate.code == code).map_or(NONE, |rate| rate.multiple))
    }

    "IBVERBS_1.0" fn mult_to_ibv_rate(multiple: c_int) -> OrZero<c_int> {
        Ok(RATES.iter().find(|rate| rate.multiple == multiple && multiple != NONE).map_or(IBV_RATE_MAX, |rate| rate.code))
    }

    "IBVERBS_1.1" fn ibv_rate_to_mbps(code: c_int) -> OrZero<c_int> {
        Ok(RATES.iter().find(|rate| rate.code == code).map_or(NONE, |rate| rate.mbps))
    }

    "IBVERBS_1.1" fn mbps_to_ibv_rate(mbps: c_int) -> OrZero<c_int> {
        Ok(RATES.iter().find(|rate| rate.mbps == mbps).map_or(IBV_RATE_MAX, |rate| rate.code))
    }
}
