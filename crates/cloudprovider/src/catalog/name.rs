//! Properties that are derived from the name of an instance type.

pub use berth_api::node::get_instance_family;

/// The letters before the generation: `c` for `c6a.large`, `inf` for `inf2.xlarge`.
pub fn get_series(instance_type: &str) -> &str {
    instance_type.split(|c: char| !c.is_ascii_alphabetic()).next().unwrap_or_default()
}

/// Whether the type predates Nitro. The VPC CNI supports neither prefix delegation nor IPv6 on it.
pub fn is_xen(instance_type: &str) -> bool {
    const FAMILIES: [&str; 23] = [
        "c1", "c3", "c4", "d2", "f1", "g2", "g3", "g3s", "h1", "i2", "i3", "m1", "m2", "m3", "m4", "p2", "p3", "r3",
        "r4", "t1", "t2", "x1", "x1e",
    ];
    FAMILIES.contains(&get_instance_family(instance_type)) && !instance_type.ends_with(".metal")
}

/// The instance types that share one vCPU quota per capacity type. It is displayed as in Service Quotas.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum QuotaClass {
    #[strum(to_string = "Standard (A, C, D, H, I, M, R, T, Z)")]
    Standard,
    #[strum(to_string = "DL")]
    Dl,
    F,
    #[strum(to_string = "G and VT")]
    GAndVt,
    #[strum(to_string = "High Memory")]
    HighMemory,
    #[strum(to_string = "HPC")]
    Hpc,
    Inf,
    P,
    Trn,
    X,
}

impl QuotaClass {
    pub fn from_instance_type(instance_type: &str) -> Self {
        match get_series(instance_type) {
            "dl" => Self::Dl,
            "f" => Self::F,
            "g" | "gr" | "vt" => Self::GAndVt,
            "u" => Self::HighMemory,
            "hpc" => Self::Hpc,
            "inf" => Self::Inf,
            "p" => Self::P,
            "trn" => Self::Trn,
            "x" => Self::X,
            _ => Self::Standard,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_quota_class_depends_on_the_whole_series() {
        use QuotaClass::*;
        let names = ["im4gn.large", "inf2.xlarge", "t3.large", "trn1.2xlarge", "gr6.4xlarge", "u-6tb1.56xlarge"];
        assert_eq!(names.map(QuotaClass::from_instance_type), [Standard, Inf, Standard, Trn, GAndVt, HighMemory]);
    }
}
