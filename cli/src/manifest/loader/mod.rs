//! `--filename`, `--recursive` and `--validate`: loads manifest files into an [`ObjectSet`].

#[cfg(test)]
mod tests;

use std::{cell::RefCell, path::PathBuf};

use anyhow::{Result, anyhow};
use itertools::Itertools;

use super::{
    admission::AdmissionSimulator,
    object_set::ObjectSet,
    reader::{Kind, ManifestError, ManifestFile, Object, ObjectId, Tree, visit_objects},
};

/// Finding a warning's line takes a pass over its file.
const MAX_WARNINGS: usize = 20;

#[derive(clap::Args)]
pub struct ManifestArgs {
    /// Files or directories of manifests, in YAML or JSON; - is standard input
    #[arg(short, long, value_name = "FILE", required = true, num_args = 1..)]
    filename: Vec<PathBuf>,
    /// Read subdirectories too
    #[arg(short = 'R', long)]
    recursive: bool,
    /// What to do about an unknown field or an unlikely value
    #[arg(long, value_enum, default_value_t)]
    validate: ValidationMode,
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
enum ValidationMode {
    /// Stop
    #[default]
    Strict,
    /// Warn and go on
    Warn,
}

impl ManifestArgs {
    pub fn load_objects<'a>(&self, admission: AdmissionSimulator<'a>) -> Result<ObjectSet<'a>> {
        let sources = ManifestFile::read_all(&self.filename, self.recursive)?;
        let mut objects = ObjectSet::new(admission);
        let mut warnings = self.add_objects(&mut objects, &sources)?;
        // Templates are too large to retain, so parse again if an object that changes them came later. A rule that came
        // later can reveal such objects, and so cause a third pass.
        while objects.needs_second_pass() {
            objects = objects.reset_for_second_pass();
            warnings = self.add_objects(&mut objects, &sources)?;
        }
        for (source, warning) in warnings.iter().take(MAX_WARNINGS) {
            tracing::warn!("{}", source.describe(warning));
        }
        if warnings.len() > MAX_WARNINGS {
            tracing::warn!("further warnings are left out");
        }
        if !objects.skipped_counts.is_empty() {
            let kinds = objects.skipped_counts.iter().map(|(kind, count)| format!("{kind} ×{count}")).join(", ");
            tracing::warn!("the plan does not count any pods that these objects create or scale: {kinds}");
        }
        Ok(objects)
    }

    fn add_objects<'s>(
        &self,
        objects: &mut ObjectSet,
        sources: &'s [ManifestFile],
    ) -> Result<Vec<(&'s ManifestFile, ManifestError)>> {
        let (mut warnings, mut targets, mut has_document) = (Vec::new(), Vec::new(), false);
        for source in sources {
            let mut add_object = |tree: &Tree, kind: &str| {
                let errors = RefCell::default();
                let object = Object::read_with_rules(tree, kind, &objects.custom_kinds.rules, &errors);
                let mut errors: Vec<ManifestError> = errors.into_inner();
                if self.validate == ValidationMode::Strict && !errors.is_empty() {
                    return Err(errors.swap_remove(0));
                }
                let object = object?;
                errors.extend(object.list_warnings().into_iter().map(|warning| tree.build_error(warning)));
                targets.extend(object.get_scale_target().map(|target| (source, tree.offset, target)));
                match object {
                    Object::Unsupported(message) => errors.push(tree.build_error(message)),
                    Object::Skipped(warning) => {
                        *objects.skipped_counts.entry(kind.to_owned()).or_default() += 1;
                        errors.extend(warning.map(|warning| tree.build_error(warning)));
                    }
                    object => objects.add(object).map_err(|error| tree.build_error(error))?,
                }
                warnings.extend(errors.into_iter().map(|error| (source, error)));
                warnings.truncate(MAX_WARNINGS + 1);
                Ok(())
            };
            let parsed = source.parse(&mut |document| {
                has_document |= !document.is_null();
                visit_objects(&document, None, &mut add_object)
            });
            parsed.map_err(|error| anyhow!(source.describe(&error)))?;
        }
        anyhow::ensure!(has_document, "the input holds no Kubernetes objects");
        targets.retain(|(_, _, target)| !objects.contains_workload(target));
        for (source, offset, ObjectId { kind, namespace, name }) in targets {
            let mut message = format!("this scales the {kind} {name:?} of {namespace:?}, which the input lacks");
            if let Kind::Custom(_) = kind {
                *objects.skipped_counts.entry("HorizontalPodAutoscaler".into()).or_default() += 1;
                message += ", or which no scalable WorkloadRule describes";
            }
            warnings.push((source, ManifestError::new(offset, message)));
            warnings.truncate(MAX_WARNINGS + 1);
        }
        Ok(warnings)
    }
}
