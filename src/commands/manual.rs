//! What editors, shells and `man` are given, made from the types that they describe.

use std::path::Path;

use clap::CommandFactory;

use crate::cli::Cli;
use crate::failure::{Failure, Result};
use crate::output;

pub fn completions(shell: clap_complete::Shell) -> Result {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "tideload", &mut script);
    output::print(String::from_utf8_lossy(&script).trim_end());
    Ok(())
}

pub fn man_pages(folder: &Path) -> Result {
    let written =
        std::fs::create_dir_all(folder).and_then(|()| clap_mangen::generate_to(Cli::command(), folder));
    written.map_err(|error| Failure::failed(format!("cannot write to {}: {error}", folder.display())))
}

pub fn schema() -> Result {
    output::print(format!("{:#}", tideload_common::definition::schema().as_value()));
    Ok(())
}
