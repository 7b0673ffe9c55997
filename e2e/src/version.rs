//! The Kubernetes version that the control plane and the kubelets share.

/// The API server's version.
#[derive(Clone)]
pub struct Version {
    /// Such as `v1.34.3`.
    pub full: String,
    pub minor: u32,
}
