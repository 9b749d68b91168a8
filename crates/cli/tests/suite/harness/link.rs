//! The ways that traffic can take, for tests that must hold on each.

use super::{Fabric, Finished, Process, Side, compile, eventually, require};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    OneHost,
    InfiniBand,
    Roce,
    Iwarp,
}

impl Link {
    pub const ALL: [Self; 4] = [Self::OneHost, Self::InfiniBand, Self::Roce, Self::Iwarp];
    /// Those on which queue pairs connect without the connection manager, as the rig's do.
    pub const WITHOUT_CM: [Self; 3] = [Self::OneHost, Self::InfiniBand, Self::Roce];

    /// The two wires get a host of their own, where the programs meet on loopback.
    pub fn fabric(self) -> Fabric {
        match self {
            Self::OneHost => Fabric::new(),
            Self::InfiniBand => Fabric::new().with_link("ib"),
            Self::Roce => Fabric::on_two_hosts().with_variable("SOFTFABRIC_WIRE", "1"),
            Self::Iwarp => Fabric::on_two_hosts().with_link("iwarp"),
        }
    }
}

impl Fabric {
    /// `softfabric WORDS`, for a command other than `run`.
    pub fn tool(&self, words: &[&str]) -> Process {
        Process::start(self.plain(self.binary()).args(words))
    }

    pub fn status(&self) -> serde_json::Value {
        serde_json::from_str(&self.tool(&["status", "--json"]).succeed().stdout).unwrap()
    }

    /// Starts a case of a C program, with these flags of `run`.
    pub fn start_case(&self, flags: &[&str], program: &str, case: &str) -> Process {
        let built = compile(program);
        let installed = self.home().join(built.file_name().unwrap());
        if !installed.exists() {
            self.install(&built);
        }
        self.start_on(Side::Server, flags, &[installed.to_str().unwrap(), case])
    }

    /// Returns once it listens. It serves one client.
    pub fn rping_server(&self, flags: &[&str]) -> Process {
        require("rping", "rdmacm-utils");
        let server = self.start_on(Side::Server, flags, &["rping", "-s", "-a", "127.0.0.1", "-S", "3000"]);
        assert!(eventually(|| self.status().to_string().contains("127.0.0.1:7174") || server.has_ended()), "{server}");
        server
    }

    /// With no count it goes on for ever.
    pub fn rping_client(&self, flags: &[&str], count: Option<&str>) -> Process {
        let words = ["rping", "-c", "-V", "-a", "127.0.0.1", "-S", "3000", "-C"];
        let words: Vec<_> = words[..words.len() - usize::from(count.is_none())].iter().copied().chain(count).collect();
        self.start_on(Side::Server, flags, &words)
    }

    /// Five rounds, in each of which the client sends twice, and the server reads, writes and sends twice.
    pub fn rping(&self, server_flags: &[&str], client_flags: &[&str]) -> [Finished; 2] {
        let server = self.rping_server(server_flags);
        let client = self.rping_client(client_flags, Some("5")).succeed();
        [server.succeed(), client]
    }
}
