//! Reads EC2NodeClasses and NodeOverlays, of berth or of Karpenter.

use std::cell::RefCell;

use berth_api::{node_class::EC2NodeClass, node_overlay::NodeOverlay};
use kube::core::ObjectMeta;
use serde::de::DeserializeOwned;

use super::{
    decode::decode,
    tree::{ManifestError, Result, Tree},
    validation::check_keys,
};

type ValidationErrors = RefCell<Vec<ManifestError>>;

/// Decodes the metadata and the spec of a custom resource.
pub fn read_custom_resource<S: DeserializeOwned>(
    tree: &Tree,
    kind: &str,
    errors: &ValidationErrors,
) -> Result<(ObjectMeta, S)> {
    check_keys(kind, &["apiVersion", "kind", "metadata", "spec", "status"], tree.fields(), &mut errors.borrow_mut());
    let get_field = |key| tree.get(key).ok_or_else(|| tree.build_error(format!("this {kind} lacks {key:?}")));
    Ok((decode(get_field("metadata")?, errors)?, decode(get_field("spec")?, errors)?))
}

pub fn read_node_class(tree: &Tree, errors: &ValidationErrors) -> Result<EC2NodeClass> {
    let (metadata, spec) = read_custom_resource(tree, "EC2NodeClass", errors)?;
    // Only the zones of its subnets matter, and Karpenter's status has more fields.
    let status = tree.get("status").and_then(|status| decode(status, &RefCell::default()).ok());
    Ok(EC2NodeClass { metadata, spec, status })
}

pub fn read_node_overlay(tree: &Tree, errors: &ValidationErrors) -> Result<NodeOverlay> {
    let (metadata, spec) = read_custom_resource(tree, "NodeOverlay", errors)?;
    Ok(NodeOverlay { metadata, spec, status: None })
}
