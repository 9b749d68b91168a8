//! Manual pages and shell completions, made from the command's own definition.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use clap::Command;

#[derive(clap::Args)]
pub struct PageOptions {
    /// The subcommand whose page to print
    #[arg(value_name = "COMMAND")]
    command: Option<String>,

    /// Write every page into this directory, and print nothing
    #[arg(long, value_name = "DIR", conflicts_with = "command")]
    directory: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct CompletionOptions {
    /// The shell that will read the script
    shell: clap_complete::Shell,
}

pub fn page(definition: Command, options: &PageOptions) -> io::Result<Vec<u8>> {
    let (mut definition, mut text) = (definition.disable_help_subcommand(true), Vec::new());
    definition.build();
    if let Some(directory) = &options.directory {
        return write_pages(&definition, directory).map(|()| text);
    }
    let command = match &options.command {
        None => definition,
        Some(name) => (definition.find_subcommand(name).cloned())
            .ok_or_else(|| io::Error::other(format!("there is no command {name:?}: see softfabric --help")))?,
    };
    clap_mangen::Man::new(command).render(&mut text)?;
    Ok(text)
}

/// Writes nothing if any page would replace a file that is not ours.
fn write_pages(definition: &Command, directory: &Path) -> io::Result<()> {
    let at = |path: &Path, error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", path.display()));
    let commands = definition.get_subcommands().filter(|command| !command.is_hide_set()).chain([definition]);
    let pages = commands.map(|command| clap_mangen::Man::new(command.clone()));
    let pages: Vec<_> = pages.map(|page| (directory.join(page.get_filename()), page)).collect();
    for (path, _) in &pages {
        check_replaceable(path).map_err(|error| at(path, error))?;
    }
    fs::create_dir_all(directory).map_err(|error| at(directory, error))?;
    for (path, page) in &pages {
        File::create(path).and_then(|mut file| page.render(&mut file)).map_err(|error| at(path, error))?;
    }
    Ok(())
}

fn check_replaceable(path: &Path) -> io::Result<()> {
    /// The generator's preamble, and the start of the title line.
    const START: &[u8] = b".ie \\n(.g .ds Aq \\(aq\n.el .ds Aq '\n.TH softfabric";
    let Ok(found) = fs::metadata(path) else { return Ok(()) };
    let mut start = Vec::new();
    if found.is_file() {
        File::open(path)?.take(START.len() as u64).read_to_end(&mut start)?;
    }
    if found.is_file() && (start.is_empty() || start == START) {
        Ok(())
    } else {
        Err(io::Error::other("it is not a page that softfabric wrote, and is left as it is"))
    }
}

pub fn completions(mut definition: Command, options: &CompletionOptions) -> Vec<u8> {
    let mut script = Vec::new();
    clap_complete::generate(options.shell, &mut definition, "softfabric", &mut script);
    script
}
