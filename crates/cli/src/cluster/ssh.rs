//! The stand-in for `ssh` in a cluster. It passes on the caller's variables, and needs no server or key.

use std::env;
use std::ffi::OsString;
use std::path::Path;

use engine::Host;

use super::control::Launch;
use super::{Error, on};

/// The status by which `ssh` says that it has failed itself.
const FAILURE: i32 = 255;
/// The options of OpenSSH that take a value.
const WITH_VALUE: &str = "BbcDEeFIiJLlmOoPpQRSWw";
/// Those that ask for more than a command.
const REFUSED: &str = "DLNOQRWfs";

pub fn is_called() -> bool {
    env::args_os().next().is_some_and(|own| Path::new(&own).file_name() == Some("ssh".as_ref()))
}

#[derive(Debug, PartialEq, Eq)]
struct Call {
    destination: String,
    command: Vec<OsString>,
    has_input: bool,
}

/// Options may come before the destination and after it, and end at the command.
fn parse(words: impl Iterator<Item = OsString>) -> Result<Call, String> {
    let (mut words, mut destination, mut has_input, mut has_options) = (words.peekable(), None, true, true);
    while let Some(word) =
        words.next_if(|word| destination.is_none() || has_options && word.as_encoded_bytes().starts_with(b"-"))
    {
        let word = word.to_string_lossy().into_owned();
        let Some(letters) = word.strip_prefix('-').filter(|_| has_options) else {
            destination = Some(word);
            continue;
        };
        has_options = letters != "-";
        for (at, letter) in letters.char_indices() {
            has_input &= letter != 'n';
            if REFUSED.contains(letter) {
                return Err(format!("it only runs commands, and has no -{letter}"));
            } else if WITH_VALUE.contains(letter) {
                (at + 1 == letters.len()).then(|| words.next());
                break;
            }
        }
    }
    Ok(Call {
        destination: destination.ok_or("usage: ssh [OPTIONS] HOST [COMMAND]")?,
        command: words.collect(),
        has_input,
    })
}

fn find_host(destination: &str, own: Option<Host>) -> Option<Host> {
    let name = destination.rsplit('@').next()?;
    let by_address = |ip: std::net::IpAddr| if ip.is_loopback() { own } else { Host::with_address(ip) };
    if name == "localhost" {
        own
    } else {
        name.parse().map_or_else(|_| name.split('-').next()?.parse().ok(), by_address)
    }
}

fn call() -> Result<i32, Error> {
    let Call { destination, command, has_input } = parse(env::args_os().skip(1)).map_err(Error::Remote)?;
    let (streams, own) = (on::streams(has_input)?, engine::own_host());
    let host = find_host(&destination, own)
        .ok_or_else(|| Error::Remote(format!("{destination:?} is no host of the cluster")))?;
    let mut words = on::or_shell(Vec::new());
    words.extend((!command.is_empty()).then(|| ["-c".into(), command.join(" ".as_ref())]).into_iter().flatten());
    let mut launch = Launch { from: own, ..Launch::like_us(host, words) };
    launch.directory = env::var_os("HOME").filter(|home| Path::new(home).is_dir()).unwrap_or(launch.directory);
    let fabric = env::var("SOFTFABRIC_CLUSTER").ok().and_then(|name| name.parse().ok()).unwrap_or_default();
    let status = on::launch(&fabric, launch, streams)?;
    Ok(status.code().unwrap_or(FAILURE))
}

pub fn run() -> i32 {
    call().inspect_err(|error| eprintln!("softfabric: ssh: {error}")).unwrap_or(FAILURE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_are_passed_over_on_either_side_of_the_host() {
        let parsed = |line: &str| parse(line.split(' ').map(OsString::from));
        let call =
            |has_input| Ok(Call { destination: "host2".into(), command: vec!["ls".into(), "-l".into()], has_input });
        assert_eq!(parsed("-x -o BatchMode=yes -p22 -qi key host2 ls -l"), call(true));
        assert_eq!(parsed("host2 -n -l me -- ls -l"), call(false));
        assert_eq!(parsed("-L 1:a:2 host2"), Err("it only runs commands, and has no -L".into()));
    }
}
