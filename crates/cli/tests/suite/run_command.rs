//! `softfabric run` leaves the program as it would be without it, wherever it has to unpack the library.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::harness::{Fabric, Finished, Process, is_root};

/// Runs a shell script in the home directory, outside `run`.
fn shell(fabric: &Fabric, script: &str) -> Finished {
    Process::start(fabric.plain("bash").args(["-c", script])).succeed()
}

fn show_maps(fabric: &Fabric) -> Command {
    fabric.command(&[], &["cat", "/proc/self/maps"])
}

/// The library's path, from the output of [`show_maps`].
fn loaded_library(process: Process) -> PathBuf {
    let maps = process.succeed();
    assert_eq!(maps.stderr, "");
    let line = maps.stdout.lines().find(|line| line.ends_with("libsoftfabric-dropin.so")).expect("it is not loaded");
    line[line.find('/').unwrap()..].into()
}

/// Where the library goes when `cache` is offered first and the home directory second.
fn library_given_cache(fabric: &Fabric, cache: &Path) -> PathBuf {
    loaded_library(Process::start(show_maps(fabric).env("XDG_CACHE_HOME", cache).env("TMPDIR", fabric.home())))
}

#[test]
fn the_program_keeps_the_process_id_its_arguments_and_its_exit_status() {
    let fabric = Fabric::new();
    let process = fabric.start(&["sh", "-c", r#"printf '%s|' $$ "$@"; exit 42"#, "sh", "a b", "", "--quiet", "--"]);
    let expected = format!("{}|a b||--quiet|--|", process.id());
    let finished = process.finish();
    assert_eq!((finished.status.code(), finished.stdout, finished.stderr), (Some(42), expected, String::new()));
}

#[test]
fn death_by_a_signal_shows_as_such() {
    assert_eq!(Fabric::new().start(&["sh", "-c", "kill -TERM $$"]).finish().status.signal(), Some(libc::SIGTERM));
}

#[test]
fn signal_dispositions_the_signal_mask_and_the_umask_are_inherited() {
    let fabric = Fabric::new();
    for setting in ["--default-signal=PIPE", "--ignore-signal=PIPE", "--block-signal=USR1"] {
        let probe = "grep -E '^(Sig(Blk|Ign)|Umask|Threads)' /proc/self/status";
        let under = |wrapper| shell(&fabric, &format!("umask 2; env {setting} {wrapper} {probe}")).stdout;
        assert_eq!(under("./softfabric run --"), under(""), "{setting}");
    }
}

#[test]
fn descriptors_are_inherited_as_they_are() {
    let fabric = Fabric::new();
    let under = |wrapper| shell(&fabric, &format!("{wrapper} ls /proc/self/fd <&- 7</dev/null")).stdout;
    assert_eq!(under("./softfabric run --"), under(""));
}

#[test]
fn a_program_that_cannot_run_gives_the_shells_statuses() {
    let fabric = Fabric::new();
    for (program, status) in [("no-such-program", 127), ("/etc/passwd", 126)] {
        let finished = fabric.start(&[program]).finish();
        assert!(finished.status.code() == Some(status) && finished.stderr.contains(program), "{finished:?}");
    }
}

#[test]
fn a_bad_fabric_name_is_refused() {
    let fabric = Fabric::new();
    let status =
        |name: &str| Process::start(&mut fabric.command(&["--fabric", name], &["true"])).finish().status.code();
    assert_eq!(status(&"x".repeat(48)), Some(0));
    for name in ["", "a/b", "a b", &"x".repeat(49)] {
        assert_eq!(status(name), Some(2), "{name:?}");
    }
}

#[test]
fn settings_are_inherited_unless_a_flag_replaces_them() {
    let fabric = Fabric::new();
    let show = "printenv SOFTFABRIC_FABRIC SOFTFABRIC_PEER_MEMORY SOFTFABRIC_AGENT SOFTFABRIC_QUIET | xargs";
    let under = |wrapper| shell(&fabric, &format!("unset SOFTFABRIC_FABRIC; {wrapper} {show}")).stdout;
    let agent = fabric.binary().display().to_string();
    assert_eq!(under("./softfabric run --".to_owned()), format!("default auto {agent}\n"));
    let outer = "./softfabric run --fabric a --quiet --peer-memory proc-mem --";
    assert_eq!(under(format!("{outer} ./softfabric run --")), format!("a proc-mem {agent} 1\n"));
    assert_eq!(under(format!("{outer} ./softfabric run --fabric b --")), format!("b proc-mem {agent} 1\n"));
}

#[test]
fn the_users_loader_settings_stay_and_nesting_adds_nothing() {
    let fabric = Fabric::new();
    let library = loaded_library(Process::start(&mut show_maps(&fabric)));
    let expected = format!("libm.so.6:{}\n{}:/opt/a::/opt/b\n", library.display(), library.parent().unwrap().display());
    for depth in 1..=2 {
        let runs = "./softfabric run -- ".repeat(depth);
        let settings = "LD_PRELOAD=libm.so.6 LD_LIBRARY_PATH=/opt/a::/opt/b";
        assert_eq!(shell(&fabric, &format!("{settings} {runs} printenv LD_PRELOAD LD_LIBRARY_PATH")).stdout, expected);
    }
}

#[test]
fn an_unset_missing_or_unwritable_home_is_no_obstacle() {
    let fabric = Fabric::new();
    for home in [None, Some("/nonexistent"), Some("/usr")] {
        let mut command = show_maps(&fabric);
        command.env_remove("HOME").env("TMPDIR", fabric.home()).envs(home.map(|home| ("HOME", home)));
        assert!(loaded_library(Process::start(&mut command)).starts_with(fabric.home()));
    }
}

#[test]
fn a_directory_that_the_loader_cannot_name_is_passed_over() {
    let fabric = Fabric::new();
    for (name, usable) in [("plain", true), ("a b", false), ("a:b", false), ("$LIB", false)] {
        let cache = fabric.home().join(name);
        assert_eq!(library_given_cache(&fabric, &cache).starts_with(&cache), usable, "{name}");
    }
}

#[test]
fn a_directory_that_another_user_can_change_is_passed_over() {
    let fabric = Fabric::new();
    let cache = fabric.home().join("cache");
    let library = library_given_cache(&fabric, &cache);
    assert!(library.starts_with(&cache));
    for directory in library.ancestors().skip(1).take(3) {
        fs::set_permissions(directory, fs::Permissions::from_mode(0o777)).unwrap();
        assert!(!library_given_cache(&fabric, &cache).starts_with(&cache), "{} is writable", directory.display());
        fs::set_permissions(directory, fs::Permissions::from_mode(0o755)).unwrap();
        // Only root can give a directory away.
        if is_root() {
            let owner = fs::metadata(directory).unwrap().uid();
            std::os::unix::fs::chown(directory, Some(owner - 1), None).unwrap();
            assert!(!library_given_cache(&fabric, &cache).starts_with(&cache), "{} is foreign", directory.display());
            std::os::unix::fs::chown(directory, Some(owner), None).unwrap();
        }
    }
}

#[test]
fn concurrent_first_runs_all_load_one_file() {
    let fabric = Fabric::new();
    let runs: Vec<_> = (0..16).map(|_| Process::start(&mut show_maps(&fabric))).collect();
    let libraries: Vec<_> = runs.into_iter().map(loaded_library).collect();
    assert!(libraries.iter().all(|library| *library == libraries[0]));
}

#[test]
fn a_damaged_copy_of_the_library_is_repaired() {
    let fabric = Fabric::new();
    let library = loaded_library(Process::start(&mut show_maps(&fabric)));
    let alias = library.with_file_name("libibverbs.so.1");
    fs::File::options().write(true).open(&library).unwrap().set_len(100).unwrap();
    fs::remove_file(&alias).unwrap();
    assert_eq!(loaded_library(Process::start(&mut show_maps(&fabric))), library);
    assert!(alias.exists());
}

/// Builds and runs a program that opens the device and tidies up after itself.
fn run_tidy_program(compiler_flags: &str, tool: &str) -> Finished {
    let fabric = Fabric::new();
    let source = "#include <infiniband/verbs.h>
        int main(void) {
            struct ibv_device **list = ibv_get_device_list(0);
            struct ibv_context *context = ibv_open_device(list[0]);
            ibv_free_device_list(list);
            return ibv_destroy_cq(ibv_create_cq(context, 8, 0, 0, 0)) || ibv_close_device(context);
        }";
    fs::write(fabric.home().join("tidy.c"), source).unwrap();

    shell(&fabric, &format!("cc {compiler_flags} tidy.c -o tidy -libverbs && ./softfabric run -- {tool} ./tidy"))
}

#[test]
fn address_sanitizer_runs_and_finds_no_leak() {
    assert_eq!(run_tidy_program("-fsanitize=address", "").stderr, "");
}

#[test]
fn valgrind_runs_and_finds_no_error() {
    crate::harness::require("valgrind", "valgrind");
    run_tidy_program(
        "",
        "valgrind -q --error-exitcode=1 --leak-check=full --show-leak-kinds=definite --errors-for-leak-kinds=definite",
    );
}

#[test]
fn a_capture_never_replaces_another_kind_of_file() {
    let fabric = Fabric::new();
    shell(&fabric, "cp /bin/true server");
    for words in [
        &["run", "--capture", "./server", "8000"][..],
        &["run", "--capture", "server", "true"],
        &["env", "--capture", "server"],
    ] {
        let refused = fabric.tool(words).finish();
        assert!(!refused.status.success() && refused.stderr.contains("left as it is"), "{refused:?}");
        shell(&fabric, "cmp server /bin/true");
    }
}

#[test]
fn a_capture_is_replaced_only_for_a_program_that_starts() {
    let fabric = Fabric::new();
    let script = r"./softfabric run --capture old true; cp old fresh; echo packets >>old; cp old kept
        printf '#!/no/interpreter\n' >script; chmod +x script
        for program in no-such-program ./script; do for check in '' --check; do
            ./softfabric run $check --capture old $program; cmp old kept || exit
            ./softfabric run $check --capture new $program; [ ! -e new ] || exit
        done; done
        touch empty; for file in old empty; do ./softfabric run --capture $file true && cmp $file fresh || exit; done";
    shell(&fabric, script);
}

#[test]
fn manual_pages_replace_only_pages_of_ours() {
    let fabric = Fabric::new();
    shell(&fabric, "./softfabric man --directory man && ./softfabric man --directory man");
    shell(&fabric, "rm man/softfabric-env.1; echo mine >man/softfabric-run.1");
    let refused = fabric.tool(&["man", "--directory", "man"]).finish();
    assert!(!refused.status.success() && refused.stderr.contains("softfabric-run.1"), "{refused:?}");
    assert_eq!(shell(&fabric, "cat man/softfabric-run.1; [ ! -e man/softfabric-env.1 ]").stdout, "mine\n");
}

/// Runs a program under `run` as the first process of a namespace, as a container does.
fn as_first_process(fabric: &Fabric, program: &str) -> Finished {
    crate::harness::require("unshare", "util-linux");
    let mut unshare = Command::new("unshare");
    unshare.args((!is_root()).then_some("--map-root-user")).args(["--pid", "--kill-child", "--mount-proc"]);
    Process::start(fabric.prepare(&mut unshare).args(["./softfabric", "run", "--", "sh", "-c", program])).finish()
}

#[test]
fn a_containers_first_program_can_wait_for_all_its_children() {
    let fabric = Fabric::new();
    let source = "#include <infiniband/verbs.h>
        #include <sys/wait.h>
        #include <unistd.h>
        int main(void) {
            if (!ibv_open_device(ibv_get_device_list(0)[0])) return 1;
            if (!fork()) _exit(0);
            while (wait(0) > 0) continue;
            return 42;
        }";
    fs::write(fabric.home().join("waits.c"), source).unwrap();
    shell(&fabric, "cc waits.c -o waits -libverbs");
    assert_eq!(as_first_process(&fabric, "exec ./waits").status.code(), Some(42));
}

#[test]
fn as_a_containers_first_process_run_reaps_orphans_and_passes_signals_on() {
    let script = "orphan=$(true & echo $!); while [ -e /proc/$orphan ]; do sleep 0.01; done
        (kill -TERM 1); exec sleep 60";
    assert_eq!(as_first_process(&Fabric::new(), script).status.code(), Some(128 + libc::SIGTERM));
}
