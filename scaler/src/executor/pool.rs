//! The calls about NodePools.

use berth_api::node_pool::NodePool;
use berth_autoscaler::{action::ActionOutput, patches::with_resource_version, state::StatePool};
use serde_json::Value;

use super::CallResult;
use crate::context::Context;

pub async fn patch_pool(context: &Context, pool: &StatePool, patch: Value) -> CallResult {
    context.check_leading()?;
    let (api, patch) = (context.all::<NodePool>(), with_resource_version(&pool.object, patch));
    Ok(ActionOutput::NodePool(api.patch(&pool.name, &Default::default(), &patch).await?.into()))
}

pub async fn patch_status(context: &Context, pool: &StatePool, patch: Value) -> CallResult {
    context.check_leading()?;
    let (api, patch) = (context.all::<NodePool>(), with_resource_version(&pool.object, patch));
    Ok(ActionOutput::NodePool(api.patch_status(&pool.name, &Default::default(), &patch).await?.into()))
}
