//! The published images.

use berth_api::{node::Arch, node_class::ImageFlavor};

use super::account::get_architecture_name;

/// An EKS-optimized AMI. Its id encodes every field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Image {
    pub arch: Arch,
    pub flavor: ImageFlavor,
    pub bottlerocket: bool,
    pub release: u8,
}

impl Image {
    pub fn variants(release: u8) -> impl Iterator<Item = Self> {
        let neuron = Self { arch: Arch::Amd64, flavor: ImageFlavor::Neuron, bottlerocket: false, release };
        let others = (0..8).map(move |bits| Self {
            arch: if bits & 1 == 0 { Arch::Amd64 } else { Arch::Arm64 },
            flavor: if bits & 2 == 0 { ImageFlavor::Standard } else { ImageFlavor::Nvidia },
            bottlerocket: bits & 4 != 0,
            release,
        });
        others.chain([neuron])
    }

    pub fn id(self) -> String {
        let Self { arch, flavor, bottlerocket, release } = self;
        format!("ami-0a{release:012x}{}{}{}", u8::from(bottlerocket), flavor as u8, arch as u8)
    }

    pub fn get_creation_date(self) -> String {
        format!("{}-01-01T00:00:00.000Z", self.get_year())
    }

    fn get_year(self) -> u32 {
        2026 + u32::from(self.release)
    }

    /// The first release is `v20260101` of Amazon Linux 2023, and `1.50.0` of Bottlerocket.
    fn get_version(self) -> String {
        if self.bottlerocket {
            format!("1.{}.0", 50 + u32::from(self.release))
        } else {
            format!("v{}0101", self.get_year())
        }
    }

    fn get_bottlerocket_variant(self, kubernetes_version: &str) -> String {
        format!("aws-k8s-{kubernetes_version}{}", if self.flavor == ImageFlavor::Nvidia { "-nvidia" } else { "" })
    }

    pub fn get_name(self, kubernetes_version: &str) -> String {
        let (arch, version) = (get_architecture_name(self.arch), self.get_version());
        if self.bottlerocket {
            format!("bottlerocket-{}-{arch}-v{version}", self.get_bottlerocket_variant(kubernetes_version))
        } else {
            format!("amazon-eks-node-al2023-{arch}-{}-{kubernetes_version}-{version}", self.flavor)
        }
    }

    /// Returns the SSM parameter of this release, and that of whichever release is the latest.
    pub fn list_parameter_names(self, version: &str) -> [String; 2] {
        let arch = get_architecture_name(self.arch);
        if self.bottlerocket {
            let prefix = format!("/aws/service/bottlerocket/{}/{arch}", self.get_bottlerocket_variant(version));
            [&self.get_version(), "latest"].map(|release| format!("{prefix}/{release}/image_id"))
        } else {
            let prefix = format!("/aws/service/eks/optimized-ami/{version}/amazon-linux-2023/{arch}/{}", self.flavor);
            [&self.get_name(version), "recommended"].map(|release| format!("{prefix}/{release}/image_id"))
        }
    }
}
