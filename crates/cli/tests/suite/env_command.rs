//! `softfabric env`, `man` and `completions`.

use crate::harness::{Fabric, Finished, Process, require};

fn shell(fabric: &Fabric, script: &str) -> Finished {
    Process::start(fabric.plain("bash").args(["-ec", script])).finish()
}

fn sorted_lines(fabric: &Fabric, script: &str) -> Vec<String> {
    let finished = shell(fabric, &format!("set -o pipefail; {{ {script}; }} | grep -v -e ^_= -e ^SHLVL= | sort"));
    assert!(finished.status.success(), "{finished:?}");
    finished.stdout.lines().map(str::to_owned).collect()
}

#[test]
fn each_format_gives_a_program_what_run_gives_it() {
    let (fabric, flags) = (Fabric::new(), "--link iwarp --quiet --trace --capture c.pcapng --fault loss=1% --seed 7");
    let under_run = sorted_lines(&fabric, &format!("./softfabric run {flags} -- env"));
    for expected in ["SOFTFABRIC_LINK=iwarp", "SOFTFABRIC_FAULT=loss=1%"] {
        assert!(under_run.iter().any(|line| line == expected), "no {expected} in {under_run:?}");
    }
    for script in [
        format!("eval \"$(./softfabric env {flags})\"; eval \"$(./softfabric env {flags})\"; env"),
        format!("./softfabric env {flags} --format lines | xargs -d '\\n' sh -c 'env \"$@\" env' sh"),
        format!("env $(./softfabric env {flags} --format mpirun | cut -c4-) env"),
    ] {
        assert_eq!(sorted_lines(&fabric, &script), under_run, "{script}");
    }
}

#[test]
fn an_awkward_value_stays_text_or_is_refused_by_name() {
    let (fabric, setup) = (Fabric::new(), r#"export LD_LIBRARY_PATH=$'/a b/$(touch made)\'\n;'"#);
    let kept = shell(
        &fabric,
        &format!("{setup}; old=$LD_LIBRARY_PATH; eval \"$(./softfabric env)\"; [[ $LD_LIBRARY_PATH == /*:\"$old\" ]]"),
    );
    assert!(kept.status.success() && !fabric.home().join("made").exists(), "{kept:?}");
    for format in ["lines", "mpirun"] {
        let refused = shell(&fabric, &format!("{setup}; ./softfabric env --format {format}"));
        assert!(!refused.status.success() && refused.stdout.is_empty() && refused.stderr.contains("LD_LIBRARY_PATH"));
    }
}

#[test]
fn the_manual_has_a_page_for_each_command_with_its_flags() {
    require("man", "man-db");
    let fabric = Fabric::new();
    let pages = shell(
        &fabric,
        "./softfabric man --directory man/man1; man -M man softfabric softfabric-run; ./softfabric man env | man -l -",
    );
    for expected in ["softfabric-bench(1)", "--local-only", "--format"] {
        assert!(pages.stdout.contains(expected), "no {expected} in {pages:?}");
    }
    assert!(shell(&fabric, "./softfabric man walk").stderr.contains("no command \"walk\""));
}

#[test]
fn bash_completes_a_flag() {
    let script = "source <(./softfabric completions bash); COMP_WORDS=(softfabric run --loc) COMP_CWORD=2
                  _softfabric softfabric --loc run; echo ${COMPREPLY[*]}";
    assert_eq!(shell(&Fabric::new(), script).stdout, "--local-only\n");
}
