//! Reads a trace that is one JSON document: `{"name": …, "steps": [{"at": …, "action": …}, …]}`.

use jiff::Timestamp;
use serde::{Deserialize, de::DeserializeSeed};
use serde_json::value::RawValue;

use super::{ManifestSeed, ObjectKey, Operation, Seconds, Trace, TraceError, reader::StepList};

/// Such a trace has no date, so it starts on a Monday, at midnight in UTC.
const START_TIME: Timestamp = Timestamp::constant(1_767_571_200, 0);

#[derive(Deserialize)]
#[serde(expecting = "a recording, or an object with \"steps\"")]
struct Document<'a> {
    name: Option<String>,
    #[serde(borrow)]
    steps: Vec<&'a RawValue>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with \"at\" and \"action\"")]
struct DocumentStep<'a> {
    at: Seconds,
    action: Action,
    #[serde(borrow)]
    object: Option<&'a RawValue>,
    namespace: Option<String>,
    name: Option<String>,
    replicas: Option<u32>,
    timeout: Option<Seconds>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Action {
    Create,
    Scale,
    Rollout,
    WaitUntilRunning,
    StartMeasurement,
    End,
}

pub(super) fn read_document(text: &str) -> Result<Trace, TraceError> {
    let document: Document = serde_json::from_str(text).map_err(|error| TraceError::from_json(&error, 1))?;
    let mut steps = StepList::default();
    for (number, step) in (1..).zip(&document.steps) {
        add_step(&mut steps, step.get()).map_err(|(fragment, error)| {
            let preceding = &text[..fragment.as_ptr().addr() - text.as_ptr().addr()];
            let line = preceding.matches('\n').count() + error.line;
            TraceError { line, message: format!("step {number}: {}", error.message) }
        })?;
    }
    Ok(Trace {
        name: document.name.unwrap_or_default(),
        start_time: START_TIME,
        steps: steps.steps,
        ..Trace::default()
    })
}

/// An error has the part of `text` from which its line counts.
fn add_step<'a>(steps: &mut StepList, text: &'a str) -> Result<(), (&'a str, TraceError)> {
    let locate_error = |fragment: &'a str| move |error| (fragment, TraceError::from_json(&error, 1));
    let build_error = |message| (text, TraceError { line: 1, message });
    let report_missing = |field| build_error(format!("missing field `{field}`"));
    let step: DocumentStep = serde_json::from_str(text).map_err(locate_error(text))?;
    let namespace = step.namespace.unwrap_or_else(|| "default".into());
    let key = step.name.map(|name| ObjectKey { namespace, name }).ok_or_else(|| report_missing("name"));
    let operation = match step.action {
        Action::Create => {
            let object = step.object.ok_or_else(|| report_missing("object"))?.get();
            read_manifest(object).map_err(locate_error(object))?
        }
        Action::Scale => Operation::Scale(key?, step.replicas.ok_or_else(|| report_missing("replicas"))?),
        Action::Rollout => Operation::Rollout(key?),
        Action::WaitUntilRunning => {
            Operation::WaitUntilRunning(step.timeout.ok_or_else(|| report_missing("timeout"))?.0)
        }
        Action::StartMeasurement => Operation::StartMeasurement,
        Action::End => Operation::End,
    };
    steps.push(step.at.0, operation).map_err(build_error)
}

fn read_manifest(text: &str) -> serde_json::Result<Operation> {
    #[derive(Deserialize)]
    #[serde(expecting = "a Kubernetes object")]
    struct TypeMeta {
        kind: String,
    }
    let TypeMeta { kind } = serde_json::from_str(text)?;
    ManifestSeed { kind: &kind }.deserialize(&mut serde_json::Deserializer::from_str(text))
}
