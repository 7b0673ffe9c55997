//! The required node affinity by which admission restricts a pod among berth's nodes and leaves it all other nodes.
//!
//! Each of the pod's own terms appears twice: first with `berth.dev/mode DoesNotExist`, then with the labels that a
//! node of berth's must have.

use berth_api::{labels, node::Labels};
use k8s_openapi::api::core::v1::{NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, PodSpec};

#[derive(Debug, PartialEq)]
pub struct StampedAffinity {
    /// The required node affinity that the user wrote.
    pub original: Option<NodeSelector>,
    /// The labels that a node of berth's must have.
    pub labels: Labels,
}

pub fn get_required_affinity(spec: &PodSpec) -> Option<&NodeSelector> {
    spec.affinity.as_ref()?.node_affinity.as_ref()?.required_during_scheduling_ignored_during_execution.as_ref()
}

fn is_empty(term: &NodeSelectorTerm) -> bool {
    term.match_expressions.iter().chain(&term.match_fields).all(Vec::is_empty)
}

impl StampedAffinity {
    pub fn to_node_selector(&self) -> NodeSelector {
        let terms: Vec<_> = match &self.original {
            // An empty term matches no node, and would match many once extended.
            Some(original) => original.node_selector_terms.iter().filter(|term| !is_empty(term)).cloned().collect(),
            None => vec![NodeSelectorTerm::default()],
        };
        let foreign =
            NodeSelectorRequirement { key: labels::TENANCY.into(), operator: "DoesNotExist".into(), values: None };
        let own = self.labels.iter().map(|(key, value)| NodeSelectorRequirement {
            key: key.clone(),
            operator: "In".into(),
            values: Some(vec![value.clone()]),
        });
        let alternatives = [vec![foreign], own.collect()];
        let extended = itertools::iproduct!(&alternatives, &terms).map(|(added, term)| {
            let mut term = term.clone();
            term.match_expressions.get_or_insert_default().extend_from_slice(added);
            term
        });
        NodeSelector { node_selector_terms: extended.collect() }
    }

    /// Inverts [`Self::to_node_selector`], also if a later webhook appended the same expressions to both copies of a
    /// term. `None` if admission did not write the pod's affinity.
    pub fn parse(pod_labels: Option<&Labels>, spec: &PodSpec) -> Option<Self> {
        let terms = &get_required_affinity(spec)?.node_selector_terms;
        if !pod_labels?.contains_key(labels::GROUP) || !terms.len().is_multiple_of(2) {
            return None;
        }
        let (foreign_terms, own_terms) = terms.split_at(terms.len() / 2);
        let (mut labels, mut node_selector_terms) = (None, Vec::new());
        for (foreign, own) in foreign_terms.iter().zip(own_terms) {
            let (term, term_labels) = split_term(foreign, own)?;
            if *labels.get_or_insert_with(|| term_labels.clone()) != term_labels {
                return None;
            }
            node_selector_terms.push(term);
        }
        let original = (!node_selector_terms.iter().any(is_empty)).then_some(NodeSelector { node_selector_terms });
        Some(Self { original, labels: labels? })
    }
}

/// The user's term and berth's labels, from the two copies of one term.
fn split_term(foreign: &NodeSelectorTerm, own: &NodeSelectorTerm) -> Option<(NodeSelectorTerm, Labels)> {
    let (foreign_expressions, own_expressions) = (foreign.match_expressions.as_ref()?, own.match_expressions.as_ref()?);
    let index =
        foreign_expressions.iter().rposition(|it| it.key == labels::TENANCY && it.operator == "DoesNotExist")?;
    let (before, after) = (&foreign_expressions[..index], &foreign_expressions[index + 1..]);
    let added = own_expressions.strip_prefix(before)?.strip_suffix(after)?;
    let parse_label = |it: &NodeSelectorRequirement| match (it.operator.as_str(), it.values.as_deref()?) {
        ("In", [value]) => Some((it.key.clone(), value.clone())),
        _ => None,
    };
    let labels = added.iter().map(parse_label).collect::<Option<Labels>>()?;
    let match_expressions = Some([before, after].concat()).filter(|expressions| !expressions.is_empty());
    let term = NodeSelectorTerm { match_expressions, match_fields: foreign.match_fields.clone() };
    (!labels.is_empty() && own.match_fields == term.match_fields).then_some((term, labels))
}
