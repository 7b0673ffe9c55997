//! `berth import karpenter`: converts Karpenter's objects to berth's, and prints the settings that complete the move.

mod cluster;
mod conversion;
mod instructions;

use std::{io::Write, path::PathBuf, process::ExitCode};

use anyhow::{Result, anyhow, ensure};
use itertools::Itertools;

use self::conversion::Import;
use crate::{
    args::kubeconfig::KubeconfigArgs,
    manifest::reader::{ManifestFile, visit_objects},
    process,
    terminal::{escape_control_characters, write_stdout},
};

/// Finding an error's line takes a pass over its file.
const MAX_LISTED_ERRORS: usize = 50;

#[derive(clap::Subcommand)]
pub enum ImportCommand {
    /// Convert Karpenter's NodePools, EC2NodeClasses and NodeOverlays, and say how to complete the move
    Karpenter(KarpenterArgs),
}

#[derive(clap::Args)]
pub struct KarpenterArgs {
    /// Files or directories of manifests, in YAML or JSON; - is standard input
    #[arg(short, long, value_name = "FILE", num_args = 1.., conflicts_with_all = ["cluster", "kubeconfig", "context"])]
    filename: Vec<PathBuf>,
    /// Read subdirectories too
    #[arg(short = 'R', long, requires = "filename")]
    recursive: bool,
    /// Read the cluster of the kubeconfig, which is the default without -f
    #[arg(long)]
    cluster: bool,
    #[command(flatten)]
    kubeconfig_args: KubeconfigArgs,
}

pub fn run(ImportCommand::Karpenter(args): ImportCommand) -> Result<ExitCode> {
    if args.filename.is_empty() {
        process::block_on(async {
            convert_files(&cluster::fetch_objects(args.kubeconfig_args.create_client().await?).await?)
        })
    } else {
        convert_files(&ManifestFile::read_all(&args.filename, args.recursive)?)
    }
}

/// Prints nothing on standard output unless every object converts, so that a part is never applied by mistake.
fn convert_files(sources: &[ManifestFile]) -> Result<ExitCode> {
    let (mut import, mut errors) = (Import::default(), Vec::new());
    for source in sources {
        let parsed = source.parse(&mut |document| {
            visit_objects(&document, None, &mut |tree, kind| {
                errors.extend(import.add_object(tree, kind).into_iter().map(|error| (source, error)));
                Ok(())
            })
        });
        parsed.map_err(|error| anyhow!(source.describe(&error)))?;
    }
    let listed = errors.iter().take(MAX_LISTED_ERRORS);
    let listed = listed.map(|(source, error)| escape_control_characters(&source.describe(error))).join("\n  ");
    ensure!(errors.is_empty(), "nothing is imported, because of these errors ({} in all):\n  {listed}", errors.len());
    ensure!(!import.is_empty(), "the input has no NodePool, EC2NodeClass or NodeOverlay of Karpenter");

    let text = import.format_yaml()?;
    write_stdout(|out| out.write_all(text.as_bytes()))?;
    for line in instructions::format_instructions(&import).lines() {
        // A closed standard error must not fail an import that is already printed.
        _ = writeln!(std::io::stderr(), "{}", escape_control_characters(line));
    }
    Ok(ExitCode::SUCCESS)
}
