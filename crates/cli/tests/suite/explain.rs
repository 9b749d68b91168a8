//! `softfabric explain`.

use std::process::Command;

fn explain(line: &str) -> Result<String, String> {
    let output = Command::new(env!("CARGO_BIN_EXE_softfabric")).arg("explain").args(line.split(' ')).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

#[test]
fn a_code_is_explained_from_its_own_table() {
    for (line, fact) in [
        ("reject 8", "Nobody listens"),
        ("reject -111", "refused"),
        ("wc 12", "IBV_WC_RETRY_EXC_ERR"),
        ("event 8", "RDMA_CM_EVENT_REJECTED"),
        ("async 0", "IBV_EVENT_CQ_ERR"),
    ] {
        assert!(explain(line).unwrap().contains(fact), "{line}");
    }
}

#[test]
fn a_code_may_be_decimal_hexadecimal_or_a_name_and_is_part_of_the_table() {
    let entry = explain("reject 28").unwrap();
    assert_eq!(explain("reject 0x1c").unwrap(), entry);
    assert_eq!(explain("reject ib_cm_rej_consumer_defined").unwrap(), entry);
    assert!(explain("reject").unwrap().contains(&entry));
}

#[test]
fn an_unknown_code_fails() {
    assert!(explain("wc 99").unwrap_err().contains("not in this table"));
}
