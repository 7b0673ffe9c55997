//! Random NodePools, and the node that a plan in one of them describes.

use berth_api::{
    labels::{self, ARCH, ZONE},
    node::Labels,
    node_pool::NodePool,
};
use berth_cloudprovider::catalog::Catalog;
use berth_e2e::ZONES;
use berth_scheduling::{NodeInfo, Pool};
use serde_json::{Value, json};

use super::{
    NewNode,
    generate::{Generator, RANK_LABEL, TEAMS},
};

impl Generator {
    /// The first pool has no taint and no requirement on the zone, so that most pods get a node.
    pub fn generate_pools(&mut self) -> Vec<NodePool> {
        let count = self.choose(&[2, 3, 5]);
        (0..count).map(|index| serde_json::from_value(self.generate_pool(index > 0)).unwrap()).collect()
    }

    fn generate_pool(&mut self, is_restricted: bool) -> Value {
        let require =
            |key: &str, operator: &str, values: &[&str]| json!({"key": key, "operator": operator, "values": values});
        let mut requirements = vec![match self.choose(&[0, 1, 2, 3]) {
            0 => require(RANK_LABEL, "In", &["2", "5", "9"]),
            1 => require(RANK_LABEL, "Gt", &["3"]),
            2 => require("pool", "Exists", &[]),
            _ => require("pool", "NotIn", &["other"]),
        }];
        let restrictions = [
            require(ZONE, self.choose(&["In", "NotIn"]), &[self.choose(&ZONES)]),
            require(ARCH, "In", &[self.choose(&["amd64", "arm64"])]),
            require(labels::KARPENTER_CAPACITY_TYPE, "In", &[self.choose(&["spot", "on-demand"])]),
            require("karpenter.k8s.aws/instance-cpu", self.choose(&["Gt", "Lt"]), &["4"]),
        ];
        requirements.extend(restrictions.into_iter().filter(|_| is_restricted && self.sample_percent(35)));
        let mut spec =
            json!({"template": {"spec": {"requirements": requirements}}, "weight": self.choose(&[1, 1, 10, 50])});
        if is_restricted && self.sample_percent(40) {
            let effect = self.choose(&["NoSchedule", "NoExecute", "PreferNoSchedule"]);
            spec["template"]["spec"]["taints"] =
                json!([{"key": "team", "value": self.choose(&TEAMS), "effect": effect}]);
        }
        if is_restricted && self.sample_percent(30) {
            spec["limits"] = json!({"cpu": self.choose(&[4, 8, 16])});
        }
        let metadata = json!({"name": self.generate_name("pool")});
        json!({"apiVersion": "berth.dev/v1alpha1", "kind": "NodePool", "metadata": metadata, "spec": spec})
    }
}

pub fn build_pool_node(pool: &NodePool, planned: &NewNode, name: &str, catalog: &Catalog) -> NodeInfo {
    let pool = Pool::new(&planned.node_pool, &pool.spec).unwrap();
    let labels: Labels = pool.labels.into_iter().chain(planned.labels.clone()).collect();
    let instance_type = catalog.get(&planned.instance_type).unwrap();
    NodeInfo::from_template(
        name.into(),
        instance_type,
        &planned.zone,
        planned.capacity_type,
        (labels, pool.taints),
        catalog,
    )
}
