"""Runs import_cycles.py on small crates, so that it is known to find each kind of import."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

SCRIPT = Path(__file__).resolve().with_name("import_cycles.py")
CRATE = {
    "lib.rs": "mod high; mod low; mod middle; pub use high::{Device, inner::{Port as Adapter}}; pub use other::Thing;",
    "high.rs": "use crate::middle::Queue;",
    "middle.rs": "use crate::{Thing, low};",
    "low/mod.rs": "",
}


def check(file: str, text: str) -> tuple[int, str]:
    """The exit status and output for CRATE with this file in it."""
    with tempfile.TemporaryDirectory() as source:
        for name, contents in (CRATE | {file: text}).items():
            Path(source, name).parent.mkdir(exist_ok=True)
            Path(source, name).write_text(contents)
        run = subprocess.run([sys.executable, SCRIPT, "."], cwd=source, capture_output=True, text=True, timeout=60)
    return run.returncode, run.stdout + run.stderr


class ImportCycles(unittest.TestCase):
    def test_a_cycle_is_printed_with_the_place_of_each_import(self) -> None:
        report = (
            "import cycle: high -> middle -> low -> high\n"
            "    high.rs:1 uses middle\n"
            "    middle.rs:1 uses low\n"
            "    low/mod.rs:3 uses Device\n"
            "modules on a cycle: high, low, middle\n"
        )
        self.assertEqual(check("low/mod.rs", "/* two\nlines */\nuse crate::Device;"), (1, report))

    def test_each_way_to_name_a_module_counts(self) -> None:
        for file, text in (
            ("low/mod.rs", "fn f<'a>(x: &'a u8) { let _ = '\"'; crate::high::open::<u8>(\"\"); }"),
            ("low/mod.rs", "use crate::{Thing, low::{a, b}, high::{self, c}};"),
            ("low/mod.rs", "use crate::{\n    Thing as Other,\n    Adapter,\n};"),
            ("low/mod.rs", "macro_rules! m { () => { $crate::Device::new() } }"),
            ("low/mod.rs", "use super::high;"),
            ("low/mod.rs", "mod inner { use super::super::Device; }"),
            ("low/mod.rs", "#[cfg(test)] mod tests { fn f() {} } use crate::high;"),
            ("low/part.rs", "use super::super::{high::Device};"),
        ):
            with self.subTest(text):
                status, output = check(file, text)
                self.assertEqual((status, output.split("\n")[0]), (1, "import cycle: high -> middle -> low -> high"))

    def test_comments_literals_unit_tests_and_a_modules_own_names_do_not_count(self) -> None:
        for file, text in (
            ("low/mod.rs", "/// See [`crate::Device`].\n/* crate::high */ pub(crate) use crate::low::part;"),
            ("low/mod.rs", 'const TEXTS: [&str; 2] = ["\\" crate::high", r#"" crate::high"#];'),
            ("low/mod.rs", "#[cfg(test)]\nmod tests { use super::*; fn f() { crate::Device::new(); } }"),
            ("low/mod.rs", "mod inner { use super::high; }"),
            ("low/part.rs", "use super::{Device, high};"),
            ("low/tests.rs", "use crate::Device;"),
        ):
            with self.subTest(text):
                self.assertEqual(check(file, text), (0, ""))

    def test_a_glob_at_the_root_is_refused(self) -> None:
        for file, text in (("low/mod.rs", "use crate::*;"), ("lib.rs", "pub use high::*;")):
            with self.subTest(text):
                advice = "a glob at the crate's root hides what depends on what: import each name"
                self.assertEqual(check(file, text), (1, f"{file}:1: {advice}\n"))


if __name__ == "__main__":
    unittest.main()
