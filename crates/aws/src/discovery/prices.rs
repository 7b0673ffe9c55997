//! The sources of prices.

use std::{collections::BTreeMap, time::Duration};

use aws_sdk_ec2::primitives::DateTime;
use aws_sdk_pricing::types::{Filter, FilterType};
use berth_api::price::Price;
use berth_cloudprovider::catalog::InstanceTypeSpec;
use serde::Deserialize;
use serde_json::Value;

use crate::{CallError, Error, clients::Clients};

pub type ByInstanceType<T> = BTreeMap<String, T>;

pub struct Prices {
    pub on_demand: ByInstanceType<Price>,
    /// By zone. Empty until the first successful fetch.
    pub spot: ByInstanceType<BTreeMap<String, Price>>,
    pub advice: ByInstanceType<SpotAdvice>,
}

impl Prices {
    pub fn built_in() -> Self {
        let on_demand = InstanceTypeSpec::built_in().into_iter().map(|spec| (spec.instance_type, spec.usd_per_hour));
        Self { on_demand: on_demand.collect(), spot: ByInstanceType::new(), advice: ByInstanceType::new() }
    }
}

pub async fn fetch_on_demand_prices(clients: &Clients) -> Result<ByInstanceType<Price>, Error> {
    let Some(pricing) = &clients.pricing else { return Ok(ByInstanceType::new()) };
    let list_products = async |kind: [(&str, &str); 2]| {
        let terms = [
            ("regionCode", clients.region.as_str()),
            ("operatingSystem", "Linux"),
            ("preInstalledSw", "NA"),
            ("capacitystatus", "Used"),
            ("marketoption", "OnDemand"),
        ];
        let filters = (terms.into_iter().chain(kind)).flat_map(|(field, value)| {
            Filter::builder().r#type(FilterType::TermMatch).field(field).value(value).build()
        });
        let request =
            pricing.get_products().service_code("AmazonEC2").set_filters(Some(filters.collect())).max_results(100);
        clients.call("pricing:GetProducts", request.into_paginator().items().send().try_collect()).await
    };
    // Bare metal is a product family of its own, and its tenancy is dedicated.
    let metal = list_products([("productFamily", "Compute Instance (bare metal)"), ("tenancy", "Dedicated")]).await?;
    let others = list_products([("productFamily", "Compute Instance"), ("tenancy", "Shared")]).await?;
    Ok(metal.iter().chain(&others).filter_map(|product| parse_product(product)).collect())
}

fn parse_product(json: &str) -> Option<(String, Price)> {
    let product: Value = serde_json::from_str(json).ok()?;
    let terms = product["terms"]["OnDemand"].as_object()?.values();
    let dimensions = terms.filter_map(|term| term["priceDimensions"].as_object()).flat_map(|all| all.values());
    let mut prices = dimensions.filter_map(|dimension| dimension["pricePerUnit"]["USD"].as_str()?.parse().ok());
    Some((
        product["product"]["attributes"]["instanceType"].as_str()?.to_owned(),
        prices.find(|price| *price > Price::ZERO)?,
    ))
}

pub async fn fetch_spot_prices(clients: &Clients) -> Result<ByInstanceType<BTreeMap<String, Price>>, Error> {
    // Prices in China cannot be compared with the built-in ones, which are in dollars.
    if clients.region.starts_with("cn-") {
        return Ok(ByInstanceType::new());
    }
    let request = (clients.ec2.describe_spot_price_history())
        .product_descriptions("Linux/UNIX")
        .product_descriptions("Linux/UNIX (Amazon VPC)")
        .start_time(DateTime::from_secs(jiff::Timestamp::now().as_second()));
    let mut records =
        clients.call("ec2:DescribeSpotPriceHistory", request.into_paginator().items().send().try_collect()).await?;
    records.sort_by_key(|record| record.timestamp);
    let mut prices = ByInstanceType::<BTreeMap<_, _>>::new();
    for record in records {
        let price = record.spot_price().and_then(|price| price.parse().ok()).filter(|price| *price > Price::ZERO);
        if let (Some(name), Some(zone), Some(price)) = (record.instance_type, record.availability_zone, price) {
            prices.entry(name.to_string()).or_default().insert(zone, price);
        }
    }
    Ok(prices)
}

/// The Spot Advisor's statistics for an instance type over the last 30 days.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct SpotAdvice {
    #[serde(rename = "s")]
    pub percent_saved: f64,
    #[serde(rename = "r")]
    pub interrupt_bucket: u8,
}

pub async fn fetch_spot_advice(url: &str, region: &str) -> Result<ByInstanceType<SpotAdvice>, Error> {
    #[derive(Deserialize)]
    struct Data {
        /// By region and operating system.
        spot_advisor: BTreeMap<String, BTreeMap<String, ByInstanceType<SpotAdvice>>>,
    }
    let fetch = async {
        let client = reqwest::Client::builder().timeout(Duration::from_secs(30)).build()?;
        client.get(url).send().await?.error_for_status()?.json::<Data>().await
    };
    let to_call_error = |error: reqwest::Error| CallError {
        action: "fetching the Spot Advisor data",
        code: String::new(),
        message: error.to_string(),
        transient: error.is_connect() || error.is_timeout(),
    };
    let advice =
        fetch.await.map_err(to_call_error)?.spot_advisor.remove(region).and_then(|mut systems| systems.remove("Linux"));
    advice.ok_or_else(|| Error::setting("aws.useSpotAdvisor", format_args!("the data has no entry for {region}")))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_product_without_a_price_in_dollars_is_dropped() {
        let product = |price: Value| {
            let terms = json!({ "OnDemand": { "A.B": { "priceDimensions": { "A.B.C": { "pricePerUnit": price } } } } });
            parse_product(
                &json!({ "product": { "attributes": { "instanceType": "c6a.large" } }, "terms": terms }).to_string(),
            )
        };
        assert_eq!(product(json!({ "USD": "0.0765000000" })), Some(("c6a.large".into(), Price::from_micros(76_500))));
        assert_eq!(product(json!({ "USD": "0.0000000000" })), None);
        assert_eq!(product(json!({ "CNY": "0.5" })), None);
    }
}
