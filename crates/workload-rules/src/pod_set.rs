//! Reads the sets of equivalent pods from a manifest.

use berth_api::{node::Labels, workload_rule::PodSetRule};
use itertools::Itertools;
use serde_json::{Value, json};

use crate::{
    Location, RuleError, Segment,
    expression::{Expression, Scope, format_scalar, parse_number},
    rule::{compile_expression, compile_path},
};

const MAX_PATHS: usize = 64;

#[derive(Debug)]
pub struct PodSet {
    /// Empty if the rule gives its only pod set no name.
    pub name: String,
    pub count: u32,
    /// A PodTemplateSpec.
    pub template: Value,
    /// Where the manifest has `template`, if the rule has changed none of its fields.
    pub template_location: Option<Location>,
    /// Where labels for the pods can be added to the manifest.
    pub labels_location: Option<Location>,
    /// The labels by which its pods are recognised. The operator adds those that `template` lacks.
    pub selector: Labels,
    /// The fields of the manifest that an autoscaler manages.
    pub autoscaled_locations: Vec<Location>,
}

#[derive(Debug)]
pub(crate) struct CompiledPodSet {
    for_each: Option<Expression>,
    with: Option<Expression>,
    when: Option<Expression>,
    name: Option<Expression>,
    template: Option<Expression>,
    count: Option<Expression>,
    labels: Option<Expression>,
    selector: Vec<(String, Expression)>,
    /// Each path in the template, with its value.
    fields: Vec<(Expression, Expression)>,
    autoscaled: Vec<Expression>,
}

/// Parses a whole number. Null is 1.
pub(crate) fn parse_count(value: &Value) -> Result<u32, String> {
    match parse_number(value)? {
        Some(count) if !count.milli().is_multiple_of(1000) => Err(format!("{value} is not a whole number")),
        Some(count) => Ok(count.units().try_into().unwrap_or(u32::MAX)),
        None => Ok(1),
    }
}

impl CompiledPodSet {
    pub fn new(index: usize, rule: &PodSetRule) -> Result<Self, RuleError> {
        let parent = format!("spec.podSets[{index}]");
        let problems = [
            (rule.for_each.is_some() && rule.with.is_some(), "forEach and with exclude each other".into()),
            (rule.template.is_none() && rule.set.is_empty(), "needs template or set".into()),
            (
                rule.set.len().max(rule.autoscaled.len()) > MAX_PATHS,
                format!("set or autoscaled has more than {MAX_PATHS} items"),
            ),
        ];
        if let Some((_, message)) = problems.into_iter().find(|(is_present, _)| *is_present) {
            return Err(RuleError::new(parent, message));
        }
        type Compiler = fn(&str, &str) -> Result<Expression, RuleError>;
        let compile = |compiler: Compiler, field: &str, text: &Option<String>| {
            text.as_ref().map(|text| compiler(&format!("{parent}.{field}"), text)).transpose()
        };
        let selector = rule
            .selector
            .iter()
            .map(|(key, text)| Ok((key.clone(), compile_expression(&format!("{parent}.selector['{key}']"), text)?)));
        let fields = rule.set.iter().enumerate().map(|(index, field)| {
            let path = compile_path(&format!("{parent}.set[{index}].path"), &field.path)?;
            Ok((path, compile_expression(&format!("{parent}.set[{index}].value"), &field.value)?))
        });
        Ok(Self {
            for_each: compile(compile_path, "forEach", &rule.for_each)?,
            with: compile(compile_path, "with", &rule.with)?,
            when: compile(compile_expression, "when", &rule.when)?,
            name: compile(compile_expression, "name", &rule.name)?,
            template: compile(compile_path, "template", &rule.template)?,
            count: compile(compile_expression, "count", &rule.count)?,
            labels: compile(compile_path, "labels", &rule.labels)?,
            selector: selector.collect::<Result<_, RuleError>>()?,
            autoscaled: rule
                .autoscaled
                .iter()
                .map(|text| compile_path(&format!("{parent}.autoscaled"), text))
                .try_collect()?,
            fields: fields.collect::<Result<_, RuleError>>()?,
        })
    }

    pub fn read_pod_sets<'a>(&'a self, scope: &Scope<'a>) -> impl Iterator<Item = Result<PodSet, RuleError>> {
        let (items, error) = match self.list_items(scope) {
            Ok(items) => (items, None),
            Err(message) => (Vec::new(), Some(Err(RuleError::new("the list of pod sets", message)))),
        };
        error.into_iter().chain(items.into_iter().filter_map(move |item| {
            let scope = Scope { item, ..scope.clone() };
            let name = self.name.as_ref().and_then(|name| format_scalar(&*scope.evaluate(name).ok()?));
            let name = name.or_else(|| format_scalar(&scope.get_key())).unwrap_or_default();
            let result = self.read_pod_set(&scope, &name);
            result.map_err(|message| RuleError::new(format!("pod set {name:?}"), message)).transpose()
        }))
    }

    fn list_items<'a>(&'a self, scope: &Scope<'a>) -> Result<Vec<Location>, String> {
        let Some(path) = self.for_each.as_ref().or(self.with.as_ref()) else { return Ok(vec![Location::default()]) };
        let Some(location) = scope.locate(path)? else { return Ok(Vec::new()) };
        Ok(match location.get_value(scope.root) {
            Value::Null => Vec::new(),
            _ if self.with.is_some() => vec![location],
            Value::Array(items) => (0..items.len()).map(|index| location.clone().join(Segment::Index(index))).collect(),
            Value::Object(fields) => fields.keys().sorted().map(|key| location.clone().join_field(key)).collect(),
            scalar => return Err(format!("expected a list or a map, found {scalar}")),
        })
    }

    fn read_pod_set<'a>(&'a self, scope: &Scope<'a>, name: &str) -> Result<Option<PodSet>, String> {
        if self.when.as_ref().map(|when| scope.evaluate_condition(when)).transpose()? == Some(false) {
            return Ok(None);
        }
        let locate = |path: &'a Option<Expression>| path.as_ref().map_or(Ok(None), |path| scope.locate(path));
        let source = locate(&self.template)?.filter(|location| !location.get_value(scope.root).is_null());
        let original = source.as_ref().map(|location| location.get_value(scope.root));
        let mut template = original.cloned().unwrap_or_default();
        self.set_fields(scope, &mut template)?;
        if !template["spec"]["containers"][0].is_object() {
            return Err("the pod template is missing, or has no spec.containers".into());
        }
        let template_labels = Location::from_fields(["metadata", "labels"]);
        let labels_location = locate(&self.labels)?;
        let extra_labels = labels_location.as_ref().and_then(|location| location.get_value(scope.root).as_object());
        for (key, value) in extra_labels.into_iter().flatten() {
            let label = template_labels.clone().join_field(key).get_or_insert(&mut template);
            *label.ok_or("the template's metadata.labels is not a map")? = value.clone();
        }
        let count = self.count.as_ref().map(|count| scope.evaluate(count)).transpose()?;
        Ok(Some(PodSet {
            name: name.to_owned(),
            count: parse_count(&count.unwrap_or_default())?,
            selector: self.read_selector(scope, template_labels.get_value(&template))?,
            template_location: source.clone().filter(|_| original == Some(&template)),
            labels_location: labels_location.or(source.map(|it| Location([it.0, template_labels.0].concat()))),
            autoscaled_locations: self.autoscaled.iter().map(|path| scope.locate(path)).flatten_ok().try_collect()?,
            template,
        }))
    }

    fn set_fields<'a>(&'a self, scope: &Scope<'a>, template: &mut Value) -> Result<(), String> {
        for (path, value) in &self.fields {
            let value = scope.evaluate(value)?;
            if let Some(location) = scope.locate(path)?.filter(|_| !value.is_null()) {
                // A quantity must be a string.
                let is_quantity = location.0.contains(&Segment::Field("resources".into())) && value.is_number();
                *location
                    .get_or_insert(template)
                    .ok_or("a field that the rule sets has a parent of the wrong type")? =
                    if is_quantity { json!(value.to_string()) } else { value.into_owned() };
            }
        }
        Ok(())
    }

    /// Returns no labels if one has no value yet.
    fn read_selector<'a>(&'a self, scope: &Scope<'a>, template_labels: &Value) -> Result<Labels, String> {
        let to_label = |key: &String, value: &Value| Some((key.clone(), format_scalar(value)?));
        if self.selector.is_empty() {
            let labels = template_labels.as_object().into_iter().flatten();
            return Ok(labels.filter_map(|(key, value)| to_label(key, value)).collect());
        }
        let labels = self.selector.iter().map(|(key, value)| Ok(to_label(key, &*scope.evaluate(value)?)));
        Ok(labels.collect::<Result<Option<Labels>, String>>()?.unwrap_or_default())
    }
}
