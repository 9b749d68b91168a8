//! `--card` and `softfabric cards`.

use std::fs;

use crate::c_programs::check_case;
use crate::harness::{Fabric, Finished, Side, eventually, require};

macro_rules! cases {
    ($($case:ident,)+) => {$(
        #[test]
        fn $case() {
            let fabric = Fabric::new();
            check_case(&fabric.start_case(&["--card=e810"], "cards", stringify!($case)).succeed());
            check_case(&fabric.with_variable("PLAIN", "1").start_case(&[], "cards", stringify!($case)).succeed());
        }
    )+};
}

cases! {
    queues_keep_to_the_limits,
    there_are_no_atomics,
    regions_count_against_the_limit_of_locked_memory,
    a_file_on_a_disk_cannot_be_registered_for_writing,
    a_controlled_qkey_needs_privilege,
}

fn devinfo(fabric: &Fabric, flags: &[&str]) -> Finished {
    fabric.start_on(Side::Server, flags, &["ibv_devinfo", "-v"]).finish()
}

fn under_file(fabric: &Fabric, bytes: &[u8], suffix: &str) -> Finished {
    fs::write(fabric.home().join("saved.txt"), bytes).unwrap();
    devinfo(fabric, &["--card", &format!("saved.txt{suffix}")])
}

#[test]
fn every_listed_card_comes_back_from_its_own_devinfo() {
    let fabric = Fabric::new();
    let (list, plain) = (fabric.tool(&["cards"]).succeed().stdout, devinfo(&fabric, &[]).stdout);
    for card in ["connectx-5", "e810", "soft-roce"] {
        let saved = devinfo(&fabric, &["--card", card]).stdout;
        assert!(list.contains(&format!("{card}: ")) && saved != plain, "{card}");
        assert_eq!(under_file(&fabric, saved.as_bytes(), "").stdout, saved, "{card}");
    }
}

#[test]
fn a_file_is_read_as_people_save_it() {
    let fabric = Fabric::new();
    let saved = devinfo(&fabric, &["--card=e810"]).stdout;
    let short = fabric.start(&["ibv_devinfo"]).succeed().stdout;
    let wide = "\u{feff}".encode_utf16().chain(saved.encode_utf16()).flat_map(u16::to_le_bytes).collect();
    let texts = [
        format!("$ ibv_devinfo\n{short}$ ibv_devinfo -v\n{saved}$ "),
        saved.replace('\n', "\r\n").replace('\t', "    "),
        format!("node1: {}", saved.replace('\n', "\nnode1: ")),
    ];
    for (index, bytes) in texts.map(String::into_bytes).into_iter().chain([wide]).enumerate() {
        assert_eq!(under_file(&fabric, &bytes, "").stdout, saved, "variant {index}");
    }
    let both = devinfo(&fabric, &["--device=name=a,card=soft-roce", "--device=name=b,card=e810"]).stdout;
    assert_eq!(under_file(&fabric, both.as_bytes(), ":b").stdout, saved);
    assert!(under_file(&fabric, both.as_bytes(), "").stderr.contains("the devices a, b differ, and a is used"));
    for (bytes, complaint) in
        [(&short[..], "with the -v"), (&saved[..saved.find("max_cq:").unwrap()], "cut short"), ("", "hca_id")]
    {
        let run = under_file(&fabric, bytes.as_bytes(), "");
        assert!(!run.status.success() && run.stderr.contains(complaint), "{run:?}");
    }
}

#[test]
fn what_the_card_has_and_we_lack_is_named_and_its_vendor_is_not_taken() {
    let fabric = Fabric::new();
    let saved = "hca_id: mlx5_0\nvendor_id: 0x02c9\nvendor_part_id: 4119\nmax_srq: 9\nmax_tso: 262144\n";
    let run = under_file(&fabric, saved.as_bytes(), "");
    assert_eq!(run.stderr, "softfabric: card: mlx5_0 has what softfabric lacks: segmentation offload\n");
    assert!(run.status.success() && !run.stdout.contains("0x02c9") && !run.stdout.contains("4119"), "{run:?}");
}

/// perftest would not do, as it inlines nothing on a device whose IDs it does not know.
#[test]
fn ucx_cannot_inline_200_bytes_on_an_e810() {
    require("ucx_info", "ucx-utils");
    let fabric = Fabric::new().with_variable("UCX_TLS", "ud_v").with_variable("UCX_UD_VERBS_TX_MIN_INLINE", "200");
    let words = ["ucx_info", "-w", "-u", "t"];
    fabric.start(&words).succeed_quietly();
    let refused = fabric.start_on(Side::Server, &["--card=e810"], &words).finish();
    assert!(refused.stderr.contains("max_inline_data is 200, above the limit of 101"), "{refused:?}");
}

#[test]
fn a_low_port_needs_privilege_under_a_card() {
    let (fabric, words) = (Fabric::new(), ["rping", "-s", "-a", "127.0.0.1", "-p", "80"]);
    let refused = fabric.start_on(Side::Server, &["--card=connectx-5"], &words).finish();
    assert!(
        refused.stderr.contains("CAP_NET_BIND_SERVICE") && refused.stderr.contains("Permission denied"),
        "{refused:?}"
    );
    let server = fabric.start(&words);
    assert!(eventually(|| fabric.status().to_string().contains(":80\"")), "{server}");
}
