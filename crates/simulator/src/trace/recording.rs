//! Reads a recording: JSON Lines of a [`Header`] and then one [`Line`] each.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::{core::v1::PodTemplateSpec, policy::v1::PodDisruptionBudget};
use kube::core::ObjectMeta;
use rustc_hash::FxHashMap;

use super::{
    ObjectKey, Operation, RecordedNode, Trace, TraceError, Workload,
    reader::{StepList, validate_template},
    record::{FORMAT, HEARTBEAT_INTERVAL, Header, Line, NodeOffering, Record, VERSION, WorkloadRecord},
};

/// How long a replay waits for the pods that were running at the start, before it starts to measure.
const WARM_UP_TIMEOUT: Duration = Duration::from_secs(15 * 60);
/// A longer time without a line is reported.
const MAX_GAP: Duration = HEARTBEAT_INTERVAL.saturating_mul(4);

#[derive(Default)]
struct RecordingReader {
    trace: Trace,
    steps: StepList,
    templates: FxHashMap<u32, Arc<PodTemplateSpec>>,
    /// The index in `Trace::recorded_nodes` of each node that exists.
    node_indices: FxHashMap<String, usize>,
    /// The number of steps before the measurement. `None` until [`Record::Synced`].
    warm_up_step_count: Option<usize>,
    offset: Duration,
    has_ended: bool,
}

pub(super) fn read_recording(text: &str) -> Result<(Trace, Vec<TraceError>), TraceError> {
    let mut lines = (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()).peekable();
    let (mut last_line, first_line) = lines.next().unwrap_or_default();
    let (mut reader, mut warnings) = (RecordingReader::default(), Vec::new());
    reader.trace.start_time = read_header(first_line, last_line)?.start_time;
    while let Some((line, text)) = lines.next() {
        let Line { at, record } = match serde_json::from_str(text) {
            Ok(parsed) => parsed,
            Err(error) if error.is_eof() && lines.peek().is_none() && reader.warm_up_step_count.is_some() => {
                warnings.push(TraceError { line, message: "the last line is truncated, and is left out".into() });
                break;
            }
            Err(error) => return Err(TraceError::from_json(&error, line)),
        };
        let gap = at.0.saturating_sub(reader.offset);
        if gap > MAX_GAP {
            let message = format!("nothing was recorded in the {} s before this line", gap.as_secs());
            warnings.push(TraceError { line, message });
        }
        reader.add_record(at.0, record).map_err(|message| TraceError { line, message })?;
        last_line = line;
    }
    let build_error = |message| TraceError { line: last_line, message };
    if reader.warm_up_step_count.is_none() {
        return Err(build_error("the recording is truncated before the end of the cluster's initial state".into()));
    }
    if !reader.has_ended {
        let seconds = reader.offset.as_secs();
        warnings.push(build_error(format!("the recording was interrupted; the replay covers its first {seconds} s")));
    }
    reader.steps.push(reader.offset, Operation::End).map_err(build_error)?;
    Ok((Trace { steps: reader.steps.steps, ..reader.trace }, warnings))
}

fn read_header(text: &str, line: usize) -> Result<Header, TraceError> {
    let header: Header = serde_json::from_str(text).map_err(|error| TraceError::from_json(&error, line))?;
    let message = if header.format != FORMAT {
        format!("the format is {:?}, expected {FORMAT:?}", header.format)
    } else if header.version != VERSION {
        format!("the recording has version {}, and this berth reads version {VERSION}", header.version)
    } else if !(0..1 << 36).contains(&header.start_time.as_second()) {
        format!("startTime {} is out of range", header.start_time)
    } else {
        return Ok(header);
    };
    Err(TraceError { line, message })
}

fn parse_key(text: &str) -> Result<ObjectKey, String> {
    let (namespace, name) = text.split_once('/').ok_or_else(|| format!("expected namespace/name, found {text:?}"))?;
    Ok(ObjectKey { namespace: namespace.into(), name: name.into() })
}

impl RecordingReader {
    fn add_record(&mut self, offset: Duration, record: Record) -> Result<(), String> {
        if self.has_ended {
            return Err("the recording continues after its end".into());
        }
        if offset < self.offset {
            return Err(format!("\"at\" goes back from {:?} to {offset:?}", self.offset));
        }
        self.offset = offset;
        self.convert_record(record)?.map_or(Ok(()), |operation| self.steps.push(offset, operation))
    }

    fn convert_record(&mut self, record: Record) -> Result<Option<Operation>, String> {
        match record {
            Record::Template { id, pod } => {
                validate_template(&pod)?;
                self.templates.insert(id, pod.into());
            }
            Record::Apply(workload) => return Ok(Some(Operation::Apply(self.build_workload(workload)?.into()))),
            Record::Scale { workload, replicas } => return Ok(Some(Operation::Scale(parse_key(&workload)?, replicas))),
            Record::Rollout { workload } => return Ok(Some(Operation::Rollout(parse_key(&workload)?))),
            Record::Delete { workload } => return Ok(Some(Operation::Delete(parse_key(&workload)?))),
            Record::Observe { workload, observation } => {
                let key = parse_key(&workload)?;
                self.update_last_apply(&key, |workload| {
                    workload.behavior.startup_duration = observation.startup_seconds.map_or(Duration::ZERO, |it| it.0);
                    workload.volume_zones = observation.volume_zones.into_iter().collect();
                })?;
                self.trace.gpu_instance_types.extend(observation.gpu_instance_type.map(|name| (key, name)));
            }
            Record::Finish { workload, run_seconds } => {
                let key = parse_key(&workload)?;
                // A run time would count from the pod's start in the warm-up, and so would end too early.
                if self.steps.get_apply_index(&key)? < self.warm_up_step_count.unwrap_or(usize::MAX) {
                    return Ok(Some(Operation::Delete(key)));
                }
                self.update_last_apply(&key, |workload| workload.behavior.run_duration = Some(run_seconds.0))?;
            }
            Record::ApplyBudget { budget, spec } => {
                let ObjectKey { namespace, name } = parse_key(&budget)?;
                let metadata = ObjectMeta { namespace: Some(namespace), name: Some(name), ..Default::default() };
                let budget = PodDisruptionBudget { metadata, spec: Some(spec), status: None };
                return Ok(Some(Operation::ApplyBudget(budget.into())));
            }
            Record::DeleteBudget { budget } => return Ok(Some(Operation::DeleteBudget(parse_key(&budget)?))),
            Record::ApplyNode { node, offering } => self.apply_node(node, offering),
            Record::DeleteNode { node } => self.delete_node(&node),
            Record::Synced if self.warm_up_step_count.is_some() || !self.offset.is_zero() => {
                return Err("\"synced\" must occur once, at 0 s".into());
            }
            Record::Synced => {
                self.warm_up_step_count = Some(self.steps.steps.len());
                self.steps.push(self.offset, Operation::WaitUntilRunning(WARM_UP_TIMEOUT))?;
                return Ok(Some(Operation::StartMeasurement));
            }
            Record::Heartbeat => {}
            Record::End => self.has_ended = true,
        }
        Ok(None)
    }

    fn build_workload(&self, record: WorkloadRecord) -> Result<Workload, String> {
        let WorkloadRecord { workload, controller, replicas, template } = record;
        let template =
            self.templates.get(&template).ok_or_else(|| format!("no earlier template has the id {template}"))?;
        Ok(Workload::new(parse_key(&workload)?, controller.into(), replicas, template.clone()))
    }

    fn update_last_apply(&mut self, key: &ObjectKey, update: impl FnOnce(&mut Workload)) -> Result<(), String> {
        let index = self.steps.get_apply_index(key)?;
        if let Operation::Apply(workload) = &mut self.steps.steps[index].operation {
            update(workload);
        }
        Ok(())
    }

    fn apply_node(&mut self, name: String, offering: NodeOffering) {
        let nodes = &mut self.trace.recorded_nodes;
        // A cloud controller labels a node shortly after it has registered.
        if let Some(&index) =
            self.node_indices.get(&name).filter(|index| nodes[**index].offering.instance_type.is_none())
        {
            nodes[index].offering = offering;
            return;
        }
        self.delete_node(&name);
        self.node_indices.insert(name, self.trace.recorded_nodes.len());
        self.trace.recorded_nodes.push(RecordedNode {
            offering,
            registration_offset: self.offset,
            deletion_offset: None,
        });
    }

    fn delete_node(&mut self, name: &str) {
        if let Some(index) = self.node_indices.remove(name) {
            self.trace.recorded_nodes[index].deletion_offset = Some(self.offset);
        }
    }
}
