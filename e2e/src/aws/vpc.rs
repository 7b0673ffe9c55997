//! The cluster's VPC, as common tools lay it out.

use super::instance::Tags;

pub const VPC: &str = "vpc-00000000000000001";
/// The cluster security group, which EKS creates.
pub const CLUSTER_GROUP: &str = "sg-00000000000000001";
/// On the private subnets and the nodes' security group, as Karpenter's guides set it.
const DISCOVERY_TAG: &str = "karpenter.sh/discovery";
const NODE_GROUP: &str = "sg-00000000000000002";
const CONTROL_PLANE_GROUP: &str = "sg-00000000000000003";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum VpcLayout {
    /// One public and two private subnets in each zone, all the cluster's. There are no EC2 nodes besides berth's.
    #[default]
    Plain,
    /// The default of eksctl: managed nodes in public subnets, with the cluster security group.
    Eksctl,
    /// The Karpenter example of terraform-aws-eks: the control plane in subnets without a default route, and managed
    /// nodes in private ones, with a security group that does not admit the cluster security group.
    Terraform,
}

#[derive(Clone, Debug)]
pub struct Subnet {
    pub id: String,
    pub zone: String,
    pub cidr: String,
    pub public: bool,
    /// The value of its `Name` tag: `public`, `intra`, `private`, `private-1` or `private-2`.
    pub name: &'static str,
}

impl Subnet {
    pub(super) fn get_tags(&self, cluster_name: &str) -> Tags {
        let role = match self.name {
            "public" => Some("kubernetes.io/role/elb"),
            "intra" => None,
            _ => Some("kubernetes.io/role/internal-elb"),
        };
        let tags = role.map(|key| (key, "1")).into_iter().chain([("Name", self.name)]);
        let tags = tags.chain(self.name.starts_with("private").then_some((DISCOVERY_TAG, cluster_name)));
        tags.map(|(key, value)| (key.into(), value.into())).collect()
    }

    pub fn has_default_route(&self) -> bool {
        self.name != "intra"
    }
}

/// An inbound rule for traffic from another group.
pub struct Rule {
    pub source: &'static str,
    /// The protocol and the port. `None` is all traffic.
    pub port: Option<(&'static str, u16)>,
}

pub struct SecurityGroup {
    pub id: &'static str,
    /// Also the value of its `Name` tag.
    pub name: &'static str,
    pub ingress: Vec<Rule>,
}

impl SecurityGroup {
    pub(super) fn get_tags(&self, cluster_name: &str) -> Tags {
        let tags =
            [("Name", self.name)].into_iter().chain((self.id == NODE_GROUP).then_some((DISCOVERY_TAG, cluster_name)));
        tags.map(|(key, value)| (key.into(), value.into())).collect()
    }
}

pub struct Vpc {
    layout: VpcLayout,
    pub subnets: Vec<Subnet>,
    pub security_groups: Vec<SecurityGroup>,
}

impl Vpc {
    /// The control plane's groups besides [`CLUSTER_GROUP`].
    pub const ADDITIONAL_GROUPS: [&str; 1] = [CONTROL_PLANE_GROUP];

    pub fn new(layout: VpcLayout, zones: &[String]) -> Self {
        let names: &[_] = match layout {
            VpcLayout::Plain => &["public", "private-1", "private-2"],
            VpcLayout::Eksctl => &["public", "private"],
            VpcLayout::Terraform => &["public", "private", "intra"],
        };
        let kinds = zones.iter().flat_map(|zone| names.iter().map(move |name| (zone, *name)));
        let subnets = kinds.zip(0..).map(|((zone, name), index)| Subnet {
            id: format!("subnet-{:017x}", index + 1),
            zone: zone.clone(),
            cidr: format!("10.{index}.0.0/16"),
            public: name == "public",
            name,
        });
        let allow_all = |source| Rule { source, port: None };
        let allow_nodes = |protocol, port| Rule { source: NODE_GROUP, port: Some((protocol, port)) };
        let mutual = || vec![allow_all(CLUSTER_GROUP), allow_all(NODE_GROUP)];
        let (cluster, nodes, control_plane) = match layout {
            VpcLayout::Plain | VpcLayout::Eksctl => (mutual(), mutual(), Vec::new()),
            VpcLayout::Terraform => (
                vec![allow_all(CLUSTER_GROUP)],
                vec![allow_nodes("tcp", 53), allow_nodes("udp", 53)],
                vec![allow_nodes("tcp", 443)],
            ),
        };
        let security_groups = vec![
            SecurityGroup { id: CLUSTER_GROUP, name: "cluster", ingress: cluster },
            SecurityGroup { id: NODE_GROUP, name: "nodes", ingress: nodes },
            SecurityGroup { id: CONTROL_PLANE_GROUP, name: "control-plane", ingress: control_plane },
        ];
        Self { layout, subnets: subnets.collect(), security_groups }
    }

    pub fn has_security_group(&self, id: &str) -> bool {
        self.security_groups.iter().any(|group| group.id == id)
    }

    /// The subnets that DescribeCluster lists.
    pub fn list_cluster_subnets(&self) -> impl Iterator<Item = &Subnet> {
        self.subnets.iter().filter(|subnet| self.layout != VpcLayout::Terraform || subnet.name == "intra")
    }

    /// The subnet of each managed node. There are two, so a third zone has none.
    pub fn list_managed_subnets(&self) -> impl Iterator<Item = &Subnet> {
        let is_used = |subnet: &&Subnet| match self.layout {
            VpcLayout::Plain => false,
            VpcLayout::Eksctl => subnet.public,
            VpcLayout::Terraform => subnet.name == "private",
        };
        self.subnets.iter().filter(is_used).take(2)
    }

    /// The security group of the managed nodes, and so of CoreDNS.
    pub fn get_managed_group(&self) -> &'static str {
        if self.layout == VpcLayout::Terraform { NODE_GROUP } else { CLUSTER_GROUP }
    }

    pub fn reaches_api_server(&self, groups: &[String]) -> bool {
        [CLUSTER_GROUP, CONTROL_PLANE_GROUP].iter().any(|target| self.allows_ingress(target, groups, ("tcp", 443)))
    }

    pub fn reaches_dns(&self, groups: &[String]) -> bool {
        self.allows_ingress(self.get_managed_group(), groups, ("udp", 53))
    }

    fn allows_ingress(&self, target: &str, sources: &[String], port: (&str, u16)) -> bool {
        let mut rules = self.security_groups.iter().filter(|group| group.id == target).flat_map(|group| &group.ingress);
        rules.any(|rule| sources.iter().any(|id| id == rule.source) && rule.port.is_none_or(|it| it == port))
    }
}
