//! An InfiniBand subnet that lasts for a test, and programs on its nodes.

use std::net::TcpListener;

use super::{Fabric, Finished, Process, eventually, is_listening, require};

pub struct Subnet {
    _keeper: Process,
    pub fabric: Fabric,
}

/// Runs of spaces and of dots become one space.
pub fn plain(text: &str) -> String {
    text.replace("..", "  ").replace(" .", " ").split_whitespace().collect::<Vec<_>>().join(" ")
}

impl Fabric {
    /// `node` may be followed by further flags. The line is a shell's.
    pub fn start_on_node(&self, node: &str, line: &str) -> Process {
        let flags = Vec::from_iter(["--link", "ib", "--node"].into_iter().chain(node.split(' ')));
        let mut command = self.command(&flags, &["sh", "-c", &format!("exec {line}")]);
        let home = ["OSM_TMP_DIR", "OSM_CACHE_DIR"].map(|name| (name, self.home()));
        Process::start(command.env("PATH", "/usr/bin:/usr/sbin:/bin").envs(home))
    }
}

impl Subnet {
    /// `flags` are those of `run`. They may name the files of `files`.
    pub fn new(flags: &str, files: &[(&str, &str)]) -> Self {
        require("ibstat", "infiniband-diags");
        let fabric = Fabric::new();
        files.iter().for_each(|(name, text)| std::fs::write(fabric.home().join(name), text).unwrap());
        let keeper = fabric.start_on_node(format!("host {flags}").trim_end(), "sh -c 'echo up; exec sleep infinity'");
        assert!(eventually(|| keeper.stdout() == "up\n" || keeper.has_ended()) && !keeper.has_ended(), "{keeper}");
        Self { _keeper: keeper, fabric }
    }

    /// For a subnet that `keeper` holds up already.
    pub fn kept_by(keeper: Process, fabric: Fabric) -> Self {
        Self { _keeper: keeper, fabric }
    }

    pub fn start(&self, node: &str, line: &str) -> Process {
        self.fabric.start_on_node(node, line)
    }

    pub fn output(&self, node: &str, line: &str) -> String {
        let run = self.start(node, line).succeed();
        assert!(run.stderr.is_empty(), "{line}: {run:?}");
        plain(&run.stdout)
    }

    pub fn shows(&self, node: &str, line: &str, facts: &[&str]) {
        let output = self.output(node, line);
        facts.iter().for_each(|fact| assert!(output.contains(fact), "{line} lacks {fact:?}:\n{output}"));
    }

    /// Until then the program may fail.
    pub fn comes_to_show(&self, node: &str, line: &str, fact: &str) {
        let run = || self.start(node, line).finish();
        assert!(eventually(|| plain(&run().stdout).contains(fact)), "{line} lacks {fact:?}: {:?}", run());
    }

    pub fn softfabric(&self, words: &str) -> Finished {
        Process::start(self.fabric.plain(self.fabric.binary()).args(words.split(' '))).finish()
    }

    pub fn fault(&self, words: &str) -> String {
        let run = self.softfabric(&format!("fault {words}"));
        assert!(run.status.success(), "{run:?}");
        run.stdout
    }

    /// As `perfquery` on a node gives it for a LID and perhaps a port.
    pub fn counter(&self, node: &str, place: &str, name: &str) -> u64 {
        let output = self.output(node, &format!("perfquery -x {place}"));
        output.split(&format!("{name}: ")).nth(1).unwrap().split(' ').next().unwrap().parse().unwrap()
    }

    /// Starts a server whose last argument is its TCP port, and waits for that.
    pub fn serve(&self, node: &str, line: &str) -> (Process, u16) {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let server = self.start(node, &format!("{line} {port}"));
        assert!(eventually(|| is_listening(&server, port) || server.has_ended()) && !server.has_ended(), "{server}");
        (server, port)
    }

    /// Starts a server and its client.
    pub fn start_pair(&self, [server, client]: [&str; 2], line: &str) -> [Process; 2] {
        let (server, port) = self.serve(server, &format!("{line} -p"));
        [server, self.start(client, &format!("{line} -p {port} 127.0.0.1"))]
    }

    /// Returns the client.
    pub fn pair(&self, nodes: [&str; 2], line: &str) -> Finished {
        let [server, client] = self.start_pair(nodes, line);
        let client = client.succeed_quietly();
        server.succeed_quietly();
        client
    }
}
