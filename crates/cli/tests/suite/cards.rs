//! `--card` and `softfabric cards`.

use std::fs;

use crate::c_programs::check_case;
use crate::clients::check_pingpong;
use crate::harness::{Fabric, Finished, Link, Side, eventually, require};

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

#[test]
fn a_connectx_has_the_ways_of_its_driver() {
    for (link, case) in [
        (Link::OneHost, "max_qp_wr_counts_blocks"),
        (Link::OneHost, "a_receive_that_is_posted_in_reset_is_kept"),
        (Link::OneHost, "a_bind_leaves_the_windows_key_to_the_program"),
        (Link::Roce, "a_datagram_keeps_its_hop_limit"),
    ] {
        let fabric = link.fabric();
        check_case(&fabric.start_case(&["--card=connectx-5"], "cards", case).succeed());
        check_case(&fabric.with_variable("PLAIN", "1").start_case(&[], "cards", case).succeed());
    }
}

#[test]
fn responder_resources_are_a_budget_for_the_device() {
    let (flags, case) = (["--card=small+max_res_rd_atom:6"], "responder_resources_are_a_budget_for_the_device");
    check_case(&Fabric::new().start_case(&flags, "cards", case).succeed());
}

/// Each entry of the GID table as its index, whether it is an IPv4 address, and its version of RoCE.
fn gid_table(devinfo: &Finished) -> Vec<(u32, bool, char)> {
    let entry = |line: &str| {
        let (index, rest) = line.trim().strip_prefix("GID[")?.split_once("]:")?;
        Some((index.trim().parse().ok()?, rest.contains(":ffff:"), rest.chars().last()?))
    };
    devinfo.stdout.lines().filter_map(entry).collect()
}

#[test]
fn the_gid_table_has_the_cards_layout() {
    let fabric = Fabric::on_two_hosts();
    let table = gid_table(&devinfo(&fabric, &["--card=connectx-5"]));
    assert_eq!(table[..4], [(0, false, '1'), (1, false, '2'), (2, true, '1'), (3, true, '2')]);
    let saved = "hca_id: mlx5_0\nmax_srq: 9\nGID[ 4]: fe80::1, RoCE v2\nGID[ 7]: ::ffff:10.0.0.1, RoCE v2\n";
    assert_eq!(gid_table(&under_file(&fabric, saved.as_bytes(), ""))[..2], [(4, false, '2'), (7, true, '2')]);
    let fabric = fabric.with_variable("SOFTFABRIC_CARD", "connectx-5");
    check_pingpong(&fabric, "ibv_rc_pingpong -g 3 -c -n 200");
    fabric.rping(&["--wire"], &["--wire"]);
}

#[test]
fn a_file_says_how_to_get_its_link_and_ports_and_limits_the_pkeys() {
    let fabric = Fabric::new();
    let saved = |link: &str| format!("hca_id: a\nphys_port_cnt: 2\nmax_srq: 9\nlink_layer: {link}\npkey_tbl_len: 8\n");
    let remark = under_file(&fabric, saved("Ethernet").as_bytes(), "").stderr;
    assert_eq!(remark, "softfabric: card: a has 2 ports, which takes --device ports=2\n");
    assert_eq!(devinfo(&fabric, &["--card=saved.txt", "--device=ports=2"]).stderr, "");
    assert!(under_file(&fabric, saved("InfiniBand").as_bytes(), "").stderr.contains("which takes --link ib"));
    let on_subnet = devinfo(&fabric, &["--card=saved.txt", "--link=ib"]);
    let has_eight = on_subnet.stdout.lines().any(|line| line.split_whitespace().eq(["pkey_tbl_len:", "8"]));
    assert!(has_eight && !on_subnet.stderr.contains("--link"), "{on_subnet:?}");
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
