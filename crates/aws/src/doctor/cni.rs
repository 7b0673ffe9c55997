//! Checks that the nodes' `maxPods` matches the IP addresses that the VPC CNI can assign.

use super::{CheckStatus, Finding};

/// `is_enabled` tells whether an environment variable of the `aws-node` DaemonSet is `true`.
pub fn check_cni(is_enabled: impl Fn(&str) -> bool, settings: &berth_config::AwsConfig) -> Finding {
    let reserving =
        ["AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG", "ENABLE_POD_ENI"].into_iter().filter(|name| is_enabled(name));
    let reserving: Vec<_> = reserving.collect();
    let (detail, fix) = match (is_enabled("ENABLE_PREFIX_DELEGATION"), settings.max_pods) {
        (true, None) => {
            ("prefix delegation is on, but maxPods is derived from the ENI limits".into(), "set aws.maxPods=110".into())
        }
        (false, Some(count)) => (
            format!("prefix delegation is off, so a small type has addresses for fewer than {count} pods"),
            "unset aws.maxPods, or leave out small types with binPackingNodeTypeRegexp".into(),
        ),
        (false, None) if (settings.reserved_enis as usize) < reserving.len() => (
            format!("with {}, some pods would be scheduled but get no IP address", reserving.join(" and ")),
            format!("set aws.reservedEnis={}", reserving.len()),
        ),
        _ => ("the settings match the mode of aws-node".into(), String::new()),
    };
    Finding {
        subject: "pod slots",
        verdict: if fix.is_empty() { CheckStatus::Ok } else { CheckStatus::Warning },
        detail,
        fix,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_mode_names_its_setting() {
        for (variable, max_pods, reserved_enis, expected) in [
            ("", 0, 0, ""),
            ("", 110, 0, "unset aws.maxPods"),
            ("ENABLE_PREFIX_DELEGATION", 0, 0, "set aws.maxPods=110"),
            ("ENABLE_PREFIX_DELEGATION", 110, 0, ""),
            ("AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG", 0, 0, "set aws.reservedEnis=1"),
            ("ENABLE_POD_ENI", 0, 1, ""),
        ] {
            let settings = berth_config::AwsConfig {
                max_pods: std::num::NonZeroU32::new(max_pods),
                reserved_enis,
                ..Default::default()
            };
            let finding = check_cni(|name| name == variable, &settings);
            assert_eq!(finding.fix.split(',').next(), Some(expected), "{variable}");
            assert_eq!(finding.verdict == CheckStatus::Ok, expected.is_empty());
        }
    }
}
