//! The MIME parts of user data.

use super::build_error;
use crate::Error;

pub const NODE_CONFIG: &str = "application/node.eks.aws";
pub const SHELL_SCRIPT: &str = "text/x-shellscript";

pub fn build_part(content_type: &str, body: &str) -> String {
    format!("Content-Type: {content_type}; charset=\"utf-8\"\n\n{body}")
}

/// Splits `text` into MIME parts with headers. An archive is flattened, since nodeadm ignores nested archives.
/// `default_type` applies to text of no recognized format.
pub fn split_into_parts(text: &str, default_type: Option<&str>) -> Result<Vec<String>, Error> {
    let starts = |prefix: &str| text.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix));
    let content_type = match text {
        "" => return Ok(Vec::new()),
        _ if starts("MIME-Version:") || starts("Content-Type:") => return parse_mime_archive(text),
        _ if starts("#!") => SHELL_SCRIPT,
        _ if starts("#cloud-config") => "text/cloud-config",
        _ if starts("#cloud-boothook") => "text/cloud-boothook",
        _ if text.contains("node.eks.aws/") => NODE_CONFIG,
        _ => default_type.ok_or_else(|| {
            build_error("it is not a script (#!), #cloud-config, NodeConfig or MIME archive; TOML needs aws.isBottlerocketImage")
        })?,
    };
    Ok(vec![build_part(content_type, text)])
}

pub fn parse_mime_archive(text: &str) -> Result<Vec<String>, Error> {
    let headers = text.split("\n\n").next().unwrap_or_default();
    let index = headers
        .to_ascii_lowercase()
        .find("boundary=")
        .ok_or_else(|| build_error("its MIME header names no boundary"))?;
    let value = &headers[index + "boundary=".len()..];
    let boundary = match value.strip_prefix('"') {
        Some(quoted) => quoted.split('"').next(),
        None => value.split([';', ' ', '\n']).next(),
    };
    let delimiter = format!("--{}", boundary.unwrap_or_default());
    let mut parts: Vec<String> = Vec::new();
    for line in text.split_inclusive('\n') {
        match (line.trim_end().strip_prefix(&delimiter), parts.last_mut()) {
            (Some(""), _) => parts.push(String::new()),
            (Some("--"), _) => return Ok(parts),
            (_, Some(part)) => part.push_str(line),
            (_, None) => {}
        }
    }
    // Karpenter accepts an archive whose last delimiter lacks the closing dashes.
    if parts.pop().is_some_and(|last| last.trim().is_empty()) && !parts.is_empty() {
        return Ok(parts);
    }
    Err(build_error(format_args!("its MIME archive does not end with {delimiter}--")))
}
