//! The arguments that the webhook and the scaler of one pod must agree on.

use std::path::PathBuf;

#[derive(clap::Args)]
pub struct ServerArgs {
    /// The Unix socket on which the scaler listens for the webhook
    #[arg(long, value_name = "PATH")]
    pub socket: PathBuf,
    /// The namespace that berth is installed in
    #[arg(long, value_name = "NS")]
    pub namespace: String,
    /// The name of berth's Service, Lease and webhook configurations
    #[arg(long, default_value = "berth")]
    pub name: String,
}
