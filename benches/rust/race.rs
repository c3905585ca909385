//! The method: contenders take turns in one run, and must all give the same answer.

use std::fmt::Debug;
use std::fs::File;
use std::hint::black_box;
use std::io::Write;
use std::time::Instant;

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Times the part of a turn that counts. Preparing, checking and freeing stay outside it.
pub struct Clock {
    seconds: f64,
}

impl Clock {
    pub fn time<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let made = black_box(work());
        self.seconds += start.elapsed().as_secs_f64();
        made
    }
}

type Turn<'a, Answer> = Box<dyn FnMut(&mut Clock) -> Result<Answer> + 'a>;

struct Contender<'a, Answer> {
    name: String,
    target: Option<f64>,
    turn: Turn<'a, Answer>,
    seconds: Vec<f64>,
}

/// One piece of work, done by tensorfile and by its peers.
#[must_use]
pub struct Race<'a, Answer> {
    work: String,
    contenders: Vec<Contender<'a, Answer>>,
}

impl<'a, Answer: PartialEq + Debug> Race<'a, Answer> {
    pub fn new(work: &str, ours: impl FnMut(&mut Clock) -> Result<Answer> + 'a) -> Self {
        Self { work: work.to_owned(), contenders: Vec::new() }.against("tensorfile", None, ours)
    }

    /// Adds a peer. `target` is how many times as fast as it we mean to be.
    pub fn against(
        mut self,
        name: &str,
        target: impl Into<Option<f64>>,
        turn: impl FnMut(&mut Clock) -> Result<Answer> + 'a,
    ) -> Self {
        let (name, target, turn) = (name.to_owned(), target.into(), Box::new(turn));
        self.contenders.push(Contender { name, target, turn, seconds: Vec::new() });
        self
    }

    /// Runs a round that only warms up and then `rounds` more, each begun by another contender.
    pub fn run(mut self, rounds: usize) -> Result {
        let (work, count, mut first_answer) = (&self.work, self.contenders.len(), None);
        for round in 0..=rounds {
            for place in 0..count {
                let contender = &mut self.contenders[(round + place) % count];
                let mut clock = Clock { seconds: 0.0 };
                let answer = (contender.turn)(&mut clock)?;
                finish_freeing();
                match &first_answer {
                    Some(first) => assert_eq!(&answer, first, "{work}: {}", contender.name),
                    None => first_answer = Some(answer),
                }
                contender.seconds.extend((round > 0).then_some(clock.seconds));
            }
        }
        let ours = &self.contenders[0].seconds;
        self.contenders[1..].iter().try_for_each(|peer| report(work, ours, peer))
    }
}

/// glibc puts off merging small freed blocks until a large one is asked for, which would charge one
/// contender's clean-up to the next.
fn finish_freeing() {
    drop(black_box(Vec::<u8>::with_capacity(100 << 10)));
}

fn report<Answer>(work: &str, ours: &[f64], peer: &Contender<'_, Answer>) -> Result {
    let Contender { name, target, seconds: theirs, .. } = peer;
    let ratios = sorted(theirs.iter().zip(ours).map(|(theirs, ours)| theirs / ours));
    let milliseconds = |seconds: &[f64]| median(&sorted(seconds.iter().copied())) * 1e3;
    println!(
        "{work}\n    {:.2}x {name} ({:.2} to {:.2}{}): {:.3} ms against {:.3} ms",
        median(&ratios),
        ratios[0],
        ratios[ratios.len() - 1],
        target.map_or(String::new(), |target| format!("; target {target}")),
        milliseconds(ours),
        milliseconds(theirs),
    );
    let target = target.map_or("null".to_owned(), |target| target.to_string());
    record(&format!(
        r#"{{"work":{work:?},"peer":{name:?},"target":{target},"ours":{ours:?},"theirs":{theirs:?}}}"#
    ))
}

/// Adds a line of JSON to the file that `scripts/bench` makes its table from, if it is running us.
pub fn record(line: &str) -> Result {
    if let Some(path) = std::env::var_os("BENCH_RESULTS") {
        writeln!(File::options().create(true).append(true).open(path)?, "{line}")?;
    }
    Ok(())
}

fn sorted(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values
}

fn median(sorted: &[f64]) -> f64 {
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
}
