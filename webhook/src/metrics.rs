//! The webhook's metrics. Every label has a closed set of values.

use std::{convert::Infallible, time::Duration};

use berth_admission::AdmissionResult;
use berth_certs::CertificateResolver;
use prometheus::{
    Histogram, IntCounter, IntGauge, Registry, exponential_buckets, register_histogram_vec_with_registry as histograms,
    register_int_counter_vec_with_registry as counters, register_int_counter_with_registry as counter,
    register_int_gauge_with_registry as gauge,
};
use strum::{EnumIter, IntoEnumIterator, IntoStaticStr};

use crate::review::AdmissionPhase;

const EXPIRY_UPDATE_INTERVAL: Duration = Duration::from_secs(5);

/// The `result` label of `berth_admissions_total`.
#[derive(Clone, Copy, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum ResultLabel {
    Ignored,
    Allowed,
    Patched,
    Denied,
    /// The request was malformed or exceeded a limit.
    Refused,
}

impl From<&AdmissionResult> for ResultLabel {
    fn from(result: &AdmissionResult) -> Self {
        match result {
            AdmissionResult::Ignored => Self::Ignored,
            AdmissionResult::Allowed { patch, .. } if patch.as_json().is_none() => Self::Allowed,
            AdmissionResult::Allowed { .. } => Self::Patched,
            AdmissionResult::Denied(_) => Self::Denied,
        }
    }
}

#[derive(Clone)]
pub struct WebhookMetrics {
    /// Indexed by phase and result, so that a request needs no label lookup.
    admissions: Vec<Vec<IntCounter>>,
    latency: Vec<Histogram>,
    certificate_expiry: IntGauge,
    pub cache_hits: IntCounter,
    pub notifications_sent: IntCounter,
    pub notifications_dropped: IntCounter,
    pub scaler_available: IntGauge,
    pub gates_removed: IntCounter,
}

impl WebhookMetrics {
    pub fn register(registry: &Registry) -> prometheus::Result<Self> {
        let admissions = counters!("berth_admissions_total", "Admission reviews.", &["hook", "result"], registry)?;
        let create_counters = |phase: AdmissionPhase| {
            ResultLabel::iter()
                .map(|result_label| admissions.with_label_values::<&str>(&[phase.into(), result_label.into()]))
                .collect()
        };
        let latency = histograms!(
            "berth_admission_duration_seconds",
            "Time from a request's headers to its response.",
            &["hook"],
            exponential_buckets(25e-6, 4.0, 9)?,
            registry
        )?;
        let notifications =
            counters!("berth_handovers_total", "Notifications of admitted pods to the scaler.", &["result"], registry)?;
        Ok(Self {
            admissions: AdmissionPhase::iter().map(create_counters).collect(),
            latency: AdmissionPhase::iter().map(|phase| latency.with_label_values::<&str>(&[phase.into()])).collect(),
            certificate_expiry: gauge!(
                "berth_certificate_expiry_timestamp_seconds",
                "When the serving certificate or its CA expires, whichever is first.",
                registry
            )?,
            cache_hits: counter!(
                "berth_admissions_reused_total",
                "Admission reviews served from the response cache.",
                registry
            )?,
            notifications_sent: notifications.with_label_values(&["sent"]),
            notifications_dropped: notifications.with_label_values(&["dropped"]),
            scaler_available: gauge!(
                "berth_webhook_scaler_available",
                "1 while the scaler reports that it can launch nodes, so that the webhook adds selectors.",
                registry
            )?,
            gates_removed: counter!(
                "berth_overdue_gates_lifted_total",
                "Expired zone gates removed by the webhook.",
                registry
            )?,
        })
    }

    pub fn record_admission(&self, phase: AdmissionPhase, result_label: ResultLabel, duration: Duration) {
        self.admissions[phase as usize][result_label as usize].inc();
        self.latency[phase as usize].observe(duration.as_secs_f64());
    }

    pub async fn track_certificate_expiry(&self, certificates: &CertificateResolver) -> Infallible {
        loop {
            self.certificate_expiry.set(certificates.get_expiry().as_second());
            tokio::time::sleep(EXPIRY_UPDATE_INTERVAL).await;
        }
    }
}
