//! Whatever workers and users do to a run, in whatever order, its states stay true.

use std::path::Path;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tideload_common::definition::{JobFile, Passwords};
use tideload_proto::{AttemptReport, Error, ErrorKind, Outcome};

use super::*;
use crate::job::Definition;

const JOB: &str = "
connections: { a: { url: a.db, max_concurrency: 1 }, b: { url: b.db, max_concurrency: 1 } }
jobs:
  job:
    steps:
      copy: { from: { connection: b, table: t }, to: { connection: a, table: t, mode: append } }
      next: { after: copy, connection: a, sql: select 1 }
      mend: { after_failure: [copy, next], connection: b, sql: select 1 }
";

/// The destination's side of one task.
#[derive(Clone, Copy, Default)]
struct Truth {
    commits: u32,
    /// A lost attempt that has not been fenced.
    could_commit: bool,
}

/// Moves a task on by one event, chosen by `roll`.
fn step(run: &mut Run, number: usize, truth: &mut Truth, roll: u8) {
    let (now, is_stopping) = (Time(0), run.stopping.is_some());
    let task = &mut run.tasks[number];
    match task.stage {
        Stage::Held | Stage::Blocked => task.pass(now),
        Stage::Outbox | Stage::Queued => assert!(task.claim("worker", roll.into(), now, Duration::ZERO)),
        Stage::Backoff => task.wake(now),
        Stage::Divided | Stage::Pending | Stage::Unserved | Stage::Ended(_) => {}
        Stage::Running => {
            let failure = |kind, in_doubt| AttemptReport {
                error: Some(Error::new(kind, "")),
                in_doubt,
                ..AttemptReport::default()
            };
            let works = task.verdict.is_none();
            let report = match roll % 8 {
                0 => Some(failure(ErrorKind::Unavailable, task.in_doubt)),
                1 | 2 => {
                    truth.commits = truth.commits.max(u32::from(works && roll % 8 == 1));
                    truth.could_commit |= works;
                    None
                }
                _ => {
                    truth.could_commit = false;
                    truth.commits = truth.commits.max(u32::from(works && roll % 8 > 4));
                    Some(match (truth.commits, roll % 8) {
                        (1.., _) => {
                            AttemptReport { outcome: Some(Outcome::default()), ..AttemptReport::default() }
                        }
                        _ if !works => AttemptReport::default(),
                        (_, 3) => failure(ErrorKind::BadRow, false),
                        _ => failure(ErrorKind::Stopped, false),
                    })
                }
            };
            match report {
                Some(report) => drop(task.report(report, is_stopping, now)),
                None => task.lose(is_stopping, now),
            }
        }
    }
    run.advance(now);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_run_ends_with_the_truth_and_holds_nothing(rolls in prop::collection::vec(any::<u8>(), 600), cancel_at in 0..200usize) {
        let file = JobFile::parse(JOB, Path::new(""), Path::new(""), Passwords::Allowed).unwrap();
        let mut run = Run::new(1, &Definition::new(file, 1).unwrap(), Start::default(), Time(0)).unwrap();
        run.admit(Time(0));
        let mut truths = [Truth::default(); 3];
        for (n, roll) in rolls.into_iter().enumerate() {
            if n == cancel_at {
                run.stop(RunState::Cancelled, String::new(), Time(0));
            }
            step(&mut run, n % 3, &mut truths[n % 3], roll);
        }
        prop_assert!(run.state.has_ended());
        prop_assert_eq!(run.seats(), []);
        for (task, truth) in run.tasks.iter().zip(truths).filter(|(task, _)| task.ended() != Some(TaskState::Unknown)) {
            prop_assert_eq!(task.ended() == Some(TaskState::Succeeded), truth.commits == 1);
            prop_assert!(!truth.could_commit);
        }
    }

    #[test]
    fn a_gate_keeps_every_limit_and_its_order(rooms in prop::collection::vec(1..5u32, 0..8), holders in 0..3usize) {
        let seats: Vec<_> = (0..).zip(&rooms).map(|(run, &room)| Seat { waits: run >= holders as i64, since: Time(0), run, number: 0, room }).collect();
        let held = holders.min(seats.len());
        let (passing, _) = next_to_pass(&seats, u32::MAX);
        let fits = |count: usize| seats[..count].iter().all(|seat| count <= seat.room as usize);
        prop_assert_eq!(passing, &seats[held..held + passing.len()]);
        prop_assert!(passing.is_empty() || fits(held + passing.len()));
        prop_assert!(held + passing.len() == seats.len() || !fits(held + passing.len() + 1));
    }
}
