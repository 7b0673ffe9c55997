//! Decides which rotation step is due, as a pure function of timestamps.
//!
//! A CA is rotated in three steps, so that every API server always trusts every replica's certificate: trust both CAs,
//! issue the serving certificate from the new one, and remove the previous one.

use jiff::{SignedDuration, Timestamp};

/// `notBefore` is this long before the time of issue, for clocks that lag.
pub const CLOCK_SKEW_ALLOWANCE: SignedDuration = SignedDuration::from_hours(1);
/// The time allowed for API servers to observe a new `caBundle`.
pub const CA_PROPAGATION_DELAY: SignedDuration = SignedDuration::from_secs(10);
/// The time allowed for replicas to load a new serving certificate.
pub const RELOAD_GRACE_PERIOD: SignedDuration = SignedDuration::from_hours(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ValidityPeriod {
    pub not_before: Timestamp,
    pub not_after: Timestamp,
}

impl ValidityPeriod {
    /// Whether at most a third of the period remains.
    fn is_renewal_due(self, now: Timestamp) -> bool {
        now >= self.not_after - self.not_after.duration_since(self.not_before) / 3
    }
}

#[derive(Clone, Copy, Debug)]
pub struct RotationState {
    /// The current CA.
    pub ca: ValidityPeriod,
    pub serving: ValidityPeriod,
    pub signing_ca: SigningCa,
    pub has_previous_cas: bool,
    /// Since when both webhook configurations have contained the current CA bundle.
    pub injected_since: Option<Timestamp>,
    pub is_rotation_requested: bool,
}

/// The CA that signed the serving certificate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SigningCa {
    Current,
    Previous { not_after: Timestamp },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RotationStep {
    AddCa,
    RenewServingCertificate,
    RemovePreviousCas,
}

impl RotationState {
    pub fn get_expiry(&self) -> Timestamp {
        let ca_expiry = match self.signing_ca {
            SigningCa::Current => self.ca.not_after,
            SigningCa::Previous { not_after } => not_after,
        };
        self.serving.not_after.min(ca_expiry)
    }

    pub fn get_next_step(&self, now: Timestamp) -> Option<RotationStep> {
        if self.is_rotation_requested || self.ca.is_renewal_due(now) {
            return Some(RotationStep::AddCa);
        }
        if self.signing_ca != SigningCa::Current {
            let is_ca_propagated = self.injected_since.is_some_and(|since| now >= since + CA_PROPAGATION_DELAY);
            return (is_ca_propagated || now >= self.get_expiry()).then_some(RotationStep::RenewServingCertificate);
        }
        if self.serving.is_renewal_due(now) {
            return Some(RotationStep::RenewServingCertificate);
        }
        let are_replicas_reloaded = now >= self.serving.not_before + CLOCK_SKEW_ALLOWANCE + RELOAD_GRACE_PERIOD;
        (self.has_previous_cas && are_replicas_reloaded).then_some(RotationStep::RemovePreviousCas)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn from_days(day_count: i64) -> Timestamp {
        Timestamp::UNIX_EPOCH + SignedDuration::from_hours(24 * day_count)
    }

    fn build_steady_state() -> RotationState {
        RotationState {
            ca: ValidityPeriod { not_before: from_days(0), not_after: from_days(900) },
            serving: ValidityPeriod { not_before: from_days(100), not_after: from_days(190) },
            signing_ca: SigningCa::Current,
            has_previous_cas: false,
            injected_since: Some(from_days(0)),
            is_rotation_requested: false,
        }
    }

    fn build_rotating_state(injected_since: Option<Timestamp>) -> RotationState {
        let signing_ca = SigningCa::Previous { not_after: from_days(150) };
        RotationState { signing_ca, has_previous_cas: true, injected_since, ..build_steady_state() }
    }

    #[test]
    fn the_serving_certificate_is_renewed_with_a_third_of_its_validity_left() {
        assert_eq!(build_steady_state().get_next_step(from_days(159)), None);
        assert_eq!(build_steady_state().get_next_step(from_days(160)), Some(RotationStep::RenewServingCertificate));
    }

    #[test]
    fn an_expiring_ca_is_rotated_although_the_serving_certificate_is_new() {
        let state = RotationState {
            serving: ValidityPeriod { not_before: from_days(599), not_after: from_days(689) },
            ..build_steady_state()
        };
        assert_eq!(state.get_next_step(from_days(599)), None);
        assert_eq!(state.get_next_step(from_days(600)), Some(RotationStep::AddCa));
    }

    #[test]
    fn a_new_ca_signs_only_once_api_servers_trust_it() {
        assert_eq!(build_rotating_state(None).get_next_step(from_days(120)), None);
        assert_eq!(build_rotating_state(Some(from_days(120))).get_next_step(from_days(120)), None);
        assert_eq!(
            build_rotating_state(Some(from_days(120))).get_next_step(from_days(120) + CA_PROPAGATION_DELAY),
            Some(RotationStep::RenewServingCertificate)
        );
    }

    #[test]
    fn an_expired_chain_is_replaced_without_waiting() {
        assert_eq!(build_rotating_state(None).get_expiry(), from_days(150));
        assert_eq!(
            build_rotating_state(None).get_next_step(from_days(150)),
            Some(RotationStep::RenewServingCertificate)
        );
    }

    #[test]
    fn the_previous_ca_is_trusted_until_replicas_have_reloaded() {
        let state = RotationState { has_previous_cas: true, ..build_steady_state() };
        let issue_time = from_days(100) + CLOCK_SKEW_ALLOWANCE;
        assert_eq!(state.get_next_step(issue_time), None);
        assert_eq!(state.get_next_step(issue_time + RELOAD_GRACE_PERIOD), Some(RotationStep::RemovePreviousCas));
    }
}
