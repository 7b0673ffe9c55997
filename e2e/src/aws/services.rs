//! The services that berth only reads from: EKS, SSM, Pricing, STS and the Spot Advisor.

use base64::{Engine, prelude::BASE64_STANDARD};
use berth_cloudprovider::catalog::InstanceTypeSpec;
use serde_json::{Map, Value, json};

use super::{
    account::{ACCOUNT_ID, Account},
    iam::format_role_arn,
    vpc::{CLUSTER_GROUP, VPC, Vpc},
    wire::{ApiResult, fail, paginate_by_index},
};

pub const SPOT_ADVISOR_PATH: &str = "/spot-advisor-data.json";

pub fn describe_cluster(account: &Account, path: &Value) -> ApiResult {
    let config = &account.config;
    if path[0] != config.cluster_name {
        return fail("ResourceNotFoundException", format!("No cluster found for name: {}.", path[0]));
    }
    let subnets: Vec<_> = account.vpc.list_cluster_subnets().map(|subnet| &subnet.id).collect();
    let (family, cidr_field) =
        if account.faults.is_ipv6 { ("ipv6", "serviceIpv6Cidr") } else { ("ipv4", "serviceIpv4Cidr") };
    Ok(json!({ "cluster": {
        "name": config.cluster_name,
        "status": "ACTIVE",
        "version": account.kubernetes_version,
        "endpoint": config.cluster_endpoint,
        "certificateAuthority": { "data": BASE64_STANDARD.encode(&config.cluster_ca) },
        "kubernetesNetworkConfig": { "ipFamily": family, cidr_field: account.get_service_cidr() },
        "resourcesVpcConfig": {
            "vpcId": VPC, "subnetIds": subnets, "endpointPrivateAccess": true,
            "clusterSecurityGroupId": CLUSTER_GROUP, "securityGroupIds": Vpc::ADDITIONAL_GROUPS,
        },
        "accessConfig": { "authenticationMode": "API" },
    }}))
}

pub fn describe_access_entry(account: &Account, path: &Value) -> ApiResult {
    describe_cluster(account, path)?;
    if account.faults.no_access_entry || account.list_node_roles().iter().all(|role| path[2] != format_role_arn(role)) {
        return fail("ResourceNotFoundException", "The specified principalArn could not be found.");
    }
    Ok(json!({ "accessEntry": { "clusterName": path[0], "principalArn": path[2], "type": "EC2_LINUX" } }))
}

pub fn get_caller_identity() -> Value {
    json!({ "Account": ACCOUNT_ID, "UserId": "sandbox", "Arn": format!("arn:aws:iam::{ACCOUNT_ID}:user/sandbox") })
}

pub fn get_parameter(account: &Account, input: &Value) -> ApiResult {
    let found = account.list_images().find(|image| {
        let [of_release, of_latest] = image.list_parameter_names(&account.kubernetes_version);
        input["Name"] == of_release || input["Name"] == of_latest && image.release == account.faults.image_release
    });
    match found {
        Some(image) => Ok(json!({ "Parameter": { "Name": input["Name"], "Type": "String", "Value": image.id() } })),
        None => fail("ParameterNotFound", ""),
    }
}

/// Attribute, standard value and other value. Each instance type has an extra product for each other value, which a
/// caller must filter out.
const OTHER_PRODUCTS: [(&str, &str, &str); 5] = [
    ("operatingSystem", "Linux", "Windows"),
    ("tenancy", "Shared", "Dedicated"),
    ("preInstalledSw", "NA", "SQL Web"),
    ("capacitystatus", "Used", "UnusedCapacityReservation"),
    ("marketoption", "OnDemand", "CapacityBlock"),
];

pub fn get_products(account: &Account, input: &Value) -> Value {
    let filters = input["Filters"].as_array().map_or(&[][..], Vec::as_slice);
    let matches_filters =
        |field: &str, value: &str| filters.iter().all(|filter| filter["Field"] != field || filter["Value"] == value);
    let attributes = |variant_index: Option<usize>| {
        let values = OTHER_PRODUCTS.iter().enumerate();
        values.map(move |(index, (field, standard, other))| {
            (*field, if variant_index == Some(index) { *other } else { *standard })
        })
    };
    let variants: Vec<_> = ([None].into_iter().chain((0..OTHER_PRODUCTS.len()).map(Some)))
        .filter(|variant| {
            matches_filters("regionCode", account.region())
                && attributes(*variant).all(|(field, value)| matches_filters(field, value))
        })
        .collect();
    let family = |spec: &InstanceTypeSpec| {
        if spec.instance_type.contains("metal") { "Compute Instance (bare metal)" } else { "Compute Instance" }
    };
    let products = (account.config.instance_types.iter())
        .filter(|spec| {
            matches_filters("instanceType", &spec.instance_type) && matches_filters("productFamily", family(spec))
        })
        .flat_map(|spec| variants.iter().map(move |variant| (spec, *variant)));

    let size = input["MaxResults"].as_u64().map_or(100, |max_results| max_results.clamp(1, 100) as usize);
    let token = input["NextToken"].as_str().unwrap_or_default();
    let (products, next_token) = paginate_by_index(products, token, size.min(account.faults.page_size));
    let describe = |(spec, variant): (&InstanceTypeSpec, Option<usize>)| {
        let mut attributes: Map<_, _> =
            attributes(variant).map(|(field, value)| (field.into(), value.into())).collect();
        attributes.insert("instanceType".into(), spec.instance_type.as_str().into());
        // Bare metal is never shared, so dedicated tenancy costs it nothing more.
        let has_base_price =
            variant.is_none() || (attributes["tenancy"] == "Dedicated" && spec.instance_type.contains("metal"));
        let price = spec.usd_per_hour * if has_base_price { 1 } else { 2 };
        let dimension = json!({ "unit": "Hrs", "pricePerUnit": { "USD": format!("{price:.10}") } });
        let terms = json!({ "OnDemand": { "SKU.TERM": { "priceDimensions": { "SKU.TERM.RATE": dimension } } } });
        json!({ "product": { "attributes": attributes }, "terms": terms }).to_string()
    };
    let price_list: Vec<_> = products.into_iter().map(describe).collect();
    json!({ "FormatVersion": "aws_v1", "PriceList": price_list, "NextToken": next_token })
}

/// Savings in percent (`s`) and the bucket of interruptions (`r`), which here rises with every 8 vCPUs.
pub fn build_spot_advisor_data(account: &Account) -> Value {
    let advice =
        |spec: &InstanceTypeSpec| (spec.instance_type.clone(), json!({ "s": 55, "r": (spec.vcpus / 8).min(4) }));
    let types: Map<_, _> = account.config.instance_types.iter().map(advice).collect();
    json!({ "spot_advisor": { account.region(): { "Linux": types } } })
}
