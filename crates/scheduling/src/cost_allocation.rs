//! Divides the price of a node among its pods.

use berth_api::{price::Price, resources::Resources};

/// The relative prices of a CPU, a GiB of memory and a GPU: about their ratio in EC2's c6a, r6a and g5 families.
const CPU_WEIGHT: u128 = 10;
const GIB_WEIGHT: u128 = 1;
const GPU_WEIGHT: u128 = 270;

/// The parts of one node's price. They sum to exactly that price.
#[derive(Debug, PartialEq)]
pub struct CostAllocation<K> {
    /// The key and the share of each pod, in the order of the input.
    pub shares: Vec<(K, Price)>,
    /// The share of the capacity that no pod requests.
    pub idle: Price,
}

/// Gives each of `pods` the fraction of `price` that its requests are of `allocatable`, with CPU, memory and GPUs
/// weighted by their prices. If the requests exceed `allocatable`, the shares are scaled down to sum to `price`.
pub fn allocate_node_cost<'a, K>(
    price: Price,
    allocatable: &Resources,
    pods: impl IntoIterator<Item = (K, &'a Resources)>,
) -> CostAllocation<K> {
    let weights = Vec::from_iter(pods.into_iter().map(|(key, requests)| (key, compute_weight(requests))));
    let total_weight = compute_weight(allocatable).max(weights.iter().map(|(_, weight)| weight).sum());
    let mut idle = price;
    let shares = weights.into_iter().map(|(key, weight)| {
        let micros = u128::from(price.micros()).saturating_mul(weight) / total_weight.max(1);
        let share = Price::from_micros(micros as u64);
        idle = idle - share;
        (key, share)
    });
    CostAllocation { shares: shares.collect(), idle }
}

/// In units of the price of a thousandth of a MiB.
fn compute_weight(resources: &Resources) -> u128 {
    u128::from(resources.cpu().milli()) * CPU_WEIGHT * 1024
        + u128::from(resources.memory().milli() >> 20) * GIB_WEIGHT
        + u128::from(resources.gpus()) * GPU_WEIGHT * 1024 * 1000
}

#[cfg(test)]
mod tests {
    use berth_api::{quantity::Quantity, resources::Resource};

    use super::*;

    fn build_resources([cpu, gib, gpus]: [u64; 3]) -> Resources {
        let [cpu, memory, gpus] = [cpu, gib.saturating_mul(1 << 30), gpus].map(Quantity::from_units);
        Resources::from_iter([(Resource::Cpu, cpu), (Resource::Memory, memory), (Resource::Gpu, gpus)])
    }

    /// Returns the shares and then the idle cost, in millionths of a dollar.
    fn allocate_micros(micros: u64, allocatable: [u64; 3], pods: &[[u64; 3]]) -> Vec<u64> {
        let pods = Vec::from_iter(pods.iter().copied().map(build_resources));
        let CostAllocation { shares, idle } =
            allocate_node_cost(Price::from_micros(micros), &build_resources(allocatable), pods.iter().enumerate());
        shares.into_iter().map(|(_, share)| share).chain([idle]).map(Price::micros).collect()
    }

    #[test]
    fn a_share_is_the_weighted_fraction_of_allocatable() {
        assert_eq!(
            allocate_micros(560, [4, 16, 0], &[[1, 4, 0], [2, 0, 0], [0, 2, 0], [0; 3]]),
            [140, 200, 20, 0, 200]
        );
        assert_eq!(allocate_micros(326, [4, 16, 1], &[[1, 0, 1]]), [280, 46]);
    }

    #[test]
    fn the_shares_of_an_overcommitted_node_sum_to_its_price() {
        assert_eq!(allocate_micros(100, [1, 0, 0], &[[3, 0, 0], [1, 0, 0]]), [75, 25, 0]);
        assert_eq!(allocate_micros(100, [0; 3], &[[0; 3]]), [0, 100]);
    }

    #[test]
    fn the_parts_sum_to_the_price_at_every_magnitude() {
        let amounts = [0, 1, 3, 97, 1 << 40, u64::MAX];
        for (micros, size, request) in itertools::iproduct!(amounts, amounts, amounts) {
            let parts = allocate_micros(micros, [size; 3], &[[request, 1, 0], [1, request, 1], [0, 0, request]]);
            assert_eq!(parts.iter().sum::<u64>(), micros, "{size} {request}");
        }
    }
}
