use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    build_tag_set, launch,
    listing::{Filters, get_page_size, parse_selection},
    parse_tags,
};
use crate::aws::{
    account::{Account, Template},
    wire::{ApiError, ApiResult, Parameters, fail, paginate},
};

const NOT_FOUND: &str = "InvalidLaunchTemplateName.NotFoundException";

pub fn create(account: &mut Account, request: &Parameters) -> ApiResult {
    let name = request.get_required("LaunchTemplateName")?;
    if !(3..=128).contains(&name.len()) || !name.chars().all(|c| c.is_ascii_alphanumeric() || "().-/_".contains(c)) {
        return fail("InvalidLaunchTemplateName.MalformedException", format!("'{name}' is not a valid name."));
    }
    if account.templates.contains_key(name) {
        return fail("InvalidLaunchTemplateName.AlreadyExistsException", "Launch template name already in use.");
    }
    // As at EC2, the rest of the data is checked only by a launch.
    let data = request.get_child("LaunchTemplateData").cloned().unwrap_or_default();
    launch::decode_user_data(&data)?;
    let tags = parse_tags(request, "launch-template")?;
    let template =
        Template { id: format!("lt-{:017x}", account.next_serial()), data, tags, created_at: Timestamp::now() };
    let reply = json!({ "launchTemplate": build_summary(name, &template) });
    account.templates.insert(name.to_owned(), template);
    Ok(reply)
}

pub fn describe(account: &mut Account, request: &Parameters) -> ApiResult {
    let filters = Filters::new(request, &["launch-template-name"])?;
    let selected_ids =
        parse_selection(request, "LaunchTemplateName", NOT_FOUND, |name| account.templates.contains_key(name))?;
    let templates = (account.templates.iter())
        .filter(|(name, template)| {
            selected_ids.contains(name) && filters.matches(&[("launch-template-name", name)], &template.tags)
        })
        .collect();
    let size = get_page_size(account, request, 200)?;
    let (templates, next_token) =
        paginate(templates, |(name, _)| name.to_string(), request.get_text("NextToken"), size);
    let templates: Value = templates.into_iter().map(|(name, template)| build_summary(name, template)).collect();
    Ok(json!({ "launchTemplates": templates, "nextToken": next_token }))
}

pub fn describe_versions(account: &mut Account, request: &Parameters) -> ApiResult {
    let (name, template) = find_template(account, request)?;
    let version = json!({
        "launchTemplateId": template.id, "launchTemplateName": name, "createTime": template.created_at,
        "versionNumber": 1, "defaultVersion": true, "launchTemplateData": template.data.to_reply(),
    });
    Ok(json!({ "launchTemplateVersionSet": [version] }))
}

pub fn delete(account: &mut Account, request: &Parameters) -> ApiResult {
    let (name, template) = find_template(account, request)?;
    let (name, reply) = (name.to_owned(), json!({ "launchTemplate": build_summary(name, template) }));
    account.templates.remove(&name);
    Ok(reply)
}

/// The data of the template that a launch refers to.
pub fn get_data(account: &Account, reference: &Parameters) -> Result<Parameters, ApiError> {
    let (name, template) = find_template(account, reference)?;
    if Timestamp::now() < template.created_at + account.faults.template_lag {
        return fail(NOT_FOUND, format!("The launch template {name} does not exist."));
    }
    match reference.get_text("Version") {
        "" | "1" | "$Latest" | "$Default" => Ok(template.data.clone()),
        version => fail("InvalidLaunchTemplateId.VersionNotFound", format!("There is no version {version}.")),
    }
}

fn find_template<'a>(account: &'a Account, reference: &Parameters) -> Result<(&'a str, &'a Template), ApiError> {
    let (name, id) = (reference.get_text("LaunchTemplateName"), reference.get_text("LaunchTemplateId"));
    match account.templates.iter().find(|(known, template)| *known == name || template.id == id) {
        Some((name, template)) => Ok((name, template)),
        None => fail(NOT_FOUND, format!("The launch template {name}{id} does not exist.")),
    }
}

fn build_summary(name: &str, template: &Template) -> Value {
    json!({
        "launchTemplateId": template.id, "launchTemplateName": name, "createTime": template.created_at,
        "defaultVersionNumber": 1, "latestVersionNumber": 1, "tagSet": build_tag_set(&template.tags),
    })
}
