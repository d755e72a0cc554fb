//! A seeded series of faults under a steady flow of work, judged by what reached the destination.
//! `FAULTS=500 SEED=7 scripts/test --test e2e faults::every -- --nocapture` is the long form.

mod judge;
mod workload;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::sleep;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::support::{Broker, Cluster, Db, Process, Store};

#[derive(Clone, Copy, Debug)]
enum Fault {
    KillWorker,
    FreezeWorker,
    KillScheduler,
    FreezeScheduler,
    CutStore,
    CutDestination,
    RestartBroker,
    WipeBroker,
}

/// A series starts with one of each, and goes on by these weights.
const MIX: [(Fault, u32); 8] = [
    (Fault::KillWorker, 6),
    (Fault::FreezeWorker, 5),
    (Fault::KillScheduler, 4),
    (Fault::FreezeScheduler, 3),
    (Fault::CutStore, 3),
    (Fault::CutDestination, 4),
    (Fault::RestartBroker, 1),
    (Fault::WipeBroker, 1),
];

struct Trial {
    cluster: Cluster,
    workers: Vec<Process>,
    broker: Broker,
    /// The frozen processes, each with the number of faults after which it wakes.
    frozen: Vec<(bool, usize, u32)>,
    random: StdRng,
}

impl Trial {
    fn process(&self, is_worker: bool, index: usize) -> &Process {
        if is_worker { &self.workers[index] } else { self.cluster.schedulers[index].as_ref().unwrap() }
    }

    fn freeze(&mut self, is_worker: bool, index: usize) {
        self.process(is_worker, index).signal("STOP");
        // Most sleep through their lease; some wake just as it runs out.
        self.frozen.push((is_worker, index, self.random.random_range(2..8)));
    }

    fn inflict(&mut self, fault: Fault) {
        let (worker, scheduler) = (
            self.random.random_range(0..self.workers.len()),
            self.random.random_range(0..self.cluster.ports.len()),
        );
        let cut = "select pg_terminate_backend(pid) from pg_stat_activity where datname = current_database() and application_name like 'tideload%'";
        match fault {
            Fault::KillWorker => self.workers[worker] = self.cluster.worker(),
            Fault::FreezeWorker => self.freeze(true, worker),
            Fault::KillScheduler => {
                self.cluster.schedulers[scheduler] = None;
                self.cluster.spawn_schedulers();
            }
            Fault::FreezeScheduler => self.freeze(false, scheduler),
            Fault::CutStore => Db::at(self.cluster.setting("TIDELOAD_DATABASE_URL")).run(cut),
            Fault::CutDestination => self.cluster.db.run(cut),
            Fault::RestartBroker | Fault::WipeBroker => {
                if let Fault::WipeBroker = fault {
                    self.broker.lose_data()
                } else {
                    self.broker.crash()
                }
                self.broker.start();
            }
        }
        sleep(Duration::from_millis(self.random.random_range(200..1500)));
        self.thaw(1);
    }

    fn thaw(&mut self, faults: u32) {
        for (is_worker, index, left) in std::mem::take(&mut self.frozen) {
            if left > faults {
                self.frozen.push((is_worker, index, left - faults))
            } else {
                self.process(is_worker, index).signal("CONT")
            }
        }
    }
}

/// Gives what the judge holds against the product.
fn trial(seed: u64, faults: &[Fault], failpoints: &str) -> Vec<String> {
    let broker = Broker::stopped().started();
    let mut cluster = Cluster::stopped(Store::Postgres, &broker.url(), 2);
    cluster.set("TIDELOAD_LEASE", "2s");
    cluster.set("FAILPOINTS", failpoints);
    cluster.start_schedulers();
    let mut workload = workload::Workload::new(&cluster, seed);
    let workers = (0..3).map(|_| cluster.worker()).collect();
    let mut trial =
        Trial { cluster, workers, broker, frozen: Vec::new(), random: StdRng::seed_from_u64(seed) };
    let is_over = AtomicBool::new(false);
    let accepted = std::thread::scope(|scope| {
        let flow = scope.spawn(|| {
            std::iter::repeat_with(|| workload.submit())
                .take_while(|_| !is_over.load(Relaxed))
                .collect::<Vec<_>>()
        });
        let series = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            sleep(Duration::from_secs(2));
            faults.iter().for_each(|&fault| trial.inflict(fault));
            trial.thaw(u32::MAX);
        }));
        is_over.store(true, Relaxed);
        series.unwrap();
        flow.join().unwrap()
    });
    judge::judge(&trial.cluster, &accepted)
}

#[test]
fn every_guarantee_holds_under_faults() {
    let setting = |name, default| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    let (count, seed) = (setting("FAULTS", 30), setting("SEED", 1));
    let mut random = StdRng::seed_from_u64(seed);
    let chosen =
        std::iter::repeat_with(|| MIX.choose_weighted(&mut random, |(_, weight)| *weight).unwrap().0);
    let faults: Vec<Fault> = MIX.iter().map(|(fault, _)| *fault).chain(chosen).take(count as usize).collect();
    assert_eq!(trial(seed, &faults, ""), [""; 0], "after {faults:?}");
}

#[test]
fn with_the_fence_taken_out_the_judge_finds_rows_doubled() {
    let is_caught = |seed| {
        trial(seed, &[Fault::FreezeWorker; 12], "unfenced=return")
            .iter()
            .any(|finding| finding.starts_with("exactly once"))
    };
    assert!((1..=5).any(is_caught));
}
