//! Remembering, for a moment, that a tensor's rows were cached.
//!
//! Asking the system costs a tenth of a small batch that turns out to be in memory.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// So many warm answers in a row are unlikely of a file that is only partly cached.
const CONVINCING: u8 = 8;

/// A gather that had to wait for the disk takes longer than this, so the next one asks again.
const TRUSTED_FOR: Duration = Duration::from_millis(1);

/// Enough for the columns of a batch.
const REMEMBERED: usize = 8;

/// Where a tensor starts, as [`Buffer::identify`](crate::storage::Buffer::identify) says.
type Key = (usize, u64);

#[derive(Clone, Copy)]
struct Streak {
    key: Key,
    warm_answers: u8,
    last_asked: Instant,
}

#[derive(Default)]
struct Streaks([Cell<Option<Streak>>; REMEMBERED]);

/// The answer of `ask`, or `false` if that has been its answer on this thread again and again.
pub(super) fn is_cold(key: Key, ask: impl FnOnce() -> bool) -> bool {
    thread_local!(static STREAKS: Streaks = Streaks::default());
    STREAKS.with(|streaks| streaks.is_cold(key, Instant::now(), ask))
}

impl Streaks {
    fn is_cold(&self, key: Key, now: Instant, ask: impl FnOnce() -> bool) -> bool {
        let known =
            self.0.iter().find_map(|slot| Some((slot, slot.get().filter(|s| s.key == key)?)));
        let (slot, warm_answers) = match known {
            Some((_, Streak { warm_answers: CONVINCING.., last_asked, .. }))
                if now - last_asked < TRUSTED_FOR =>
            {
                return false;
            }
            Some((slot, streak)) => (slot, streak.warm_answers),
            None => (self.stalest(), 0),
        };
        let is_cold = ask();
        let warm_answers = if is_cold { 0 } else { warm_answers.saturating_add(1) };
        slot.set(Some(Streak { key, warm_answers, last_asked: now }));
        is_cold
    }

    fn stalest(&self) -> &Cell<Option<Streak>> {
        let age = |slot: &&Cell<Option<Streak>>| slot.get().map(|streak| streak.last_asked);
        self.0.iter().min_by_key(age).expect("there are slots")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_long_and_fresh_streak_of_the_same_tensor_is_trusted() {
        let (streaks, start, key) = (Streaks::default(), Instant::now(), (0, 1));
        let find_warm = |times| (0..times).for_each(|_| _ = streaks.is_cold(key, start, || false));
        find_warm(CONVINCING - 1);
        assert!(streaks.is_cold(key, start, || true));
        find_warm(CONVINCING - 1);
        assert!(streaks.is_cold(key, start, || true));
        find_warm(CONVINCING);
        assert!(streaks.is_cold((0, 2), start, || true));
        assert!(!streaks.is_cold(key, start, || unreachable!()));
        assert!(streaks.is_cold(key, start + TRUSTED_FOR, || true));
    }
}
