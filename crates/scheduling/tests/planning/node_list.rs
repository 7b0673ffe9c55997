//! The list of nodes, against a plain vector.

use std::sync::Arc;

use berth_scheduling::{NodeInfo, NodeList, Usage};
use fastrand::Rng;

use crate::test_cluster::*;

#[test]
fn node_list_matches_a_vector_and_does_not_modify_its_clones() {
    let sample = TestCluster::new().with_node("c6a.large", 0, &[]).snapshot.nodes[0].clone();
    let assert_equal = |nodes: &NodeList, expected: &[Arc<NodeInfo>]| {
        assert!(nodes.iter().eq(expected) && (0..=expected.len()).all(|index| nodes.get(index) == expected.get(index)));
        assert_eq!((nodes.len(), nodes.is_empty()), (expected.len(), expected.is_empty()));
        assert_eq!(nodes.get_usage(), expected.iter().map(|node| node.usage).sum::<Usage>());
    };
    let (mut rng, mut nodes, mut expected) = (Rng::with_seed(3), NodeList::default(), Vec::<Arc<NodeInfo>>::new());
    // It grows to several blocks, is emptied, and grows again.
    for (steps, grows) in [(600, true), (5000, false), (200, true)] {
        let before = (nodes.clone(), expected.clone());
        for _ in 0..steps {
            let name = format!("node-{}", rng.u16(..300));
            let removal = nodes.search(&name);
            assert_eq!(removal, expected.binary_search_by(|node| node.name.cmp(&name)));
            match removal {
                Ok(index) if grows => {
                    Arc::make_mut(&mut nodes[index]).usage.cpu += 1;
                    Arc::make_mut(&mut expected[index]).usage.cpu += 1;
                }
                Ok(index) => assert_eq!(nodes.remove(index), expected.remove(index)),
                Err(index) if grows => {
                    expected.insert(index, sample.clone());
                    Arc::make_mut(&mut expected[index]).name = name;
                    nodes.insert(index, expected[index].clone());
                }
                Err(_) => continue,
            }
            assert_equal(&nodes, &expected);
        }
        assert_eq!(nodes.is_empty(), !grows);
        assert_equal(&before.0, &before.1);
        assert_equal(&expected.iter().cloned().collect(), &nodes.clone().into_iter().collect::<Vec<_>>());
    }
}
