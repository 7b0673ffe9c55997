//! `--namespace` and `--name`, for the commands that come before an installation or after it.

#[derive(clap::Args)]
pub struct ReleaseArgs {
    /// berth's own namespace
    #[arg(long, value_name = "NS", default_value = "berth-system")]
    pub namespace: String,
    /// The name of berth's Helm release
    #[arg(long, default_value = "berth")]
    pub name: String,
}
