//! Paginated lists, which keep one page in memory: the pods of a large cluster are over a gigabyte of JSON.

use std::fmt::Debug;

use kube::{
    Api, Resource,
    api::{ListParams, ObjectList},
    core::Request,
};
use serde::de::DeserializeOwned;

use crate::decode::Decoded;

/// Each page is in memory both as text and as objects.
pub const PAGE_SIZE: u32 = 200;

pub struct Page<K> {
    /// Excludes the objects that cannot be decoded.
    pub items: Vec<K>,
    pub resource_version: Option<String>,
    /// The request for the next page, unless this is the last.
    pub next_page: Option<ListParams>,
}

/// `api` only names the collection, so its type may be `K` or `Decoded<K>`.
pub async fn get_page<K>(api: &Api<impl Resource + Clone>, params: ListParams) -> kube::Result<Page<K>>
where
    K: Clone + DeserializeOwned,
{
    let request = Request::new(api.resource_url()).list(&params).map_err(kube::Error::BuildRequest)?;
    let text = api.clone().into_client().request_text(request).await?;
    // Decoding item by item parses the text twice, so it is the fallback for a page with an undecodable object.
    let (metadata, items) = match serde_json::from_str::<ObjectList<K>>(&text) {
        Ok(list) => (list.metadata, list.items),
        Err(_) => {
            let list: ObjectList<Decoded<K>> = serde_json::from_str(&text).map_err(kube::Error::SerdeError)?;
            (list.metadata, list.items.into_iter().filter_map(Decoded::into_valid).collect())
        }
    };
    let next_page = metadata.continue_.filter(|token| !token.is_empty()).map(|token| params.continue_token(&token));
    Ok(Page { items, resource_version: metadata.resource_version, next_page })
}

pub async fn for_each<K>(api: &Api<K>, params: &ListParams, mut on_item: impl FnMut(K)) -> kube::Result<()>
where
    K: Resource + Clone + Debug + DeserializeOwned,
{
    let mut next_page = Some(params.clone().limit(PAGE_SIZE));
    while let Some(params) = next_page {
        let page = get_page(api, params).await?;
        page.items.into_iter().for_each(&mut on_item);
        next_page = page.next_page;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use axum::{Json, Router, extract::Query};
    use k8s_openapi::api::core::v1::Pod;
    use kube::{Client, ResourceExt};
    use serde_json::{Value, json};

    use super::*;

    const POD_COUNT: u32 = 2 * PAGE_SIZE + 1;

    async fn serve_page(Query(query): Query<HashMap<String, String>>) -> Json<Value> {
        assert_eq!(query["fieldSelector"], "a=b");
        let from = query.get("continue").map_or(0, |token| token.parse().unwrap());
        let end = POD_COUNT.min(from + query["limit"].parse::<u32>().unwrap());
        let items: Value = (from..end).map(|index| json!({"metadata": {"name": index.to_string()}})).collect();
        Json(
            json!({"metadata": {"continue": if end < POD_COUNT { end.to_string() } else { String::new() }}, "items": items}),
        )
    }

    #[tokio::test]
    async fn every_object_of_every_page_is_visited_once() {
        let (pods, mut names) =
            (Api::<Pod>::all(Client::new(Router::new().fallback(serve_page), "default")), Vec::new());
        for_each(&pods, &ListParams::default().fields("a=b"), |pod| names.push(pod.name_any())).await.unwrap();
        assert_eq!(names, Vec::from_iter((0..POD_COUNT).map(|index| index.to_string())));
    }
}
