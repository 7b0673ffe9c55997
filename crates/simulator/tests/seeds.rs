//! Runs the seeded scenarios. `BERTH_SEEDS=0..10000` selects other seeds, and a single seed also prints its log.

use std::{ops::Range, panic::catch_unwind, sync::Mutex, thread};

use berth_simulator::scenario::run_scenario;
use itertools::Itertools;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const QUICK_SEEDS: Range<u64> = 0..20;

fn get_seeds() -> Range<u64> {
    let Ok(text) = std::env::var("BERTH_SEEDS") else { return QUICK_SEEDS };
    let parse = |number: &str| number.parse::<u64>().expect("BERTH_SEEDS is a number or a range such as 0..100");
    text.split_once("..").map_or_else(|| parse(&text)..parse(&text) + 1, |(start, end)| parse(start)..parse(end))
}

fn find_failure(seed: u64) -> Option<String> {
    let result = catch_unwind(|| run_scenario(seed).map_err(|violation| violation.to_string()));
    result.unwrap_or_else(|_| Err("panicked".into())).err().map(|message| format!("BERTH_SEEDS={seed}: {message}"))
}

#[test]
fn the_invariants_hold_for_every_seed() {
    let seeds = get_seeds();
    if seeds.end - seeds.start == 1 {
        let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).with_ansi(false);
        subscriber.without_time().with_target(false).with_level(false).init();
    }
    let remaining = Mutex::new(seeds);
    let run_worker = || {
        let seeds = std::iter::from_fn(|| remaining.lock().expect("a worker does not panic").next());
        seeds.filter_map(find_failure).collect_vec()
    };
    let failures = thread::scope(|scope| {
        let workers =
            (0..thread::available_parallelism().unwrap().get()).map(|_| scope.spawn(run_worker)).collect_vec();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect_vec()
    });
    assert!(failures.is_empty(), "{} seeds failed:\n{}", failures.len(), failures.join("\n"));
}

#[test]
fn a_seed_replays_exactly() {
    let [first, second, other] = [0, 0, 1].map(run_scenario);
    assert_eq!(first, second);
    assert_ne!(first, other);
}
