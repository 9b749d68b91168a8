//! Manual pages and shell completions, made from the command's own definition.

use std::io;
use std::path::PathBuf;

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
    if let Some(directory) = &options.directory {
        let written = std::fs::create_dir_all(directory).and_then(|()| clap_mangen::generate_to(definition, directory));
        let with_place = |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", directory.display()));
        return written.map(|()| text).map_err(with_place);
    }
    definition.build();
    let command = match &options.command {
        None => definition,
        Some(name) => (definition.find_subcommand(name).cloned())
            .ok_or_else(|| io::Error::other(format!("there is no command {name:?}: see softfabric --help")))?,
    };
    clap_mangen::Man::new(command).render(&mut text)?;
    Ok(text)
}

pub fn completions(mut definition: Command, options: &CompletionOptions) -> Vec<u8> {
    let mut script = Vec::new();
    clap_complete::generate(options.shell, &mut definition, "softfabric", &mut script);
    script
}
