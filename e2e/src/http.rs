//! HTTP requests to berth's metrics and health endpoints.

use std::net::SocketAddr;

use anyhow::Result;

pub(crate) async fn fetch_text(address: SocketAddr, path: &str) -> Result<String> {
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build()?;
    Ok(client.get(format!("http://{address}/{path}")).send().await?.error_for_status()?.text().await?)
}
