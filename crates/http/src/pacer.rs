use std::time::Duration;

use parking_lot::Mutex;

use tokio::time::Instant;

const SLOWEST: Duration = Duration::from_secs(10);

/// Spaces requests out, first come first served. It slows down when the server says that they come
/// too fast, and speeds up again while they succeed.
#[derive(Debug)]
pub struct Pacer {
    fastest: Duration,
    line: tokio::sync::Mutex<()>,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    interval: Duration,
    next: Option<Instant>,
}

impl Pacer {
    /// Lets at most this many requests go in a second.
    pub fn per_second(requests: f64) -> Self {
        let fastest = Duration::try_from_secs_f64(1.0 / requests).unwrap_or(SLOWEST).min(SLOWEST * 360);
        Self { fastest, line: Default::default(), state: Mutex::new(State { interval: fastest, next: None }) }
    }

    fn next_turn(&self) -> Option<Instant> {
        self.state.lock().next
    }

    /// Waits for the caller's turn.
    pub async fn turn(&self) {
        let _first_in_line = self.line.lock().await;
        // A refusal can put the turn off while we sleep.
        while let Some(next) = self.next_turn()
            && next > Instant::now()
        {
            tokio::time::sleep_until(next).await;
        }
        let mut state = self.state.lock();
        state.next = Some(Instant::now() + state.interval);
    }

    /// Holds everyone back for `pause`, and halves the rate.
    pub fn slow_down(&self, pause: Duration) {
        let mut state = self.state.lock();
        state.interval = (state.interval * 2).min(pause).min(SLOWEST).max(state.interval);
        state.next = state.next.max(Some(Instant::now() + pause));
    }

    /// Says that a request has succeeded.
    pub fn speed_up(&self) {
        let mut state = self.state.lock();
        state.interval = state.interval.mul_f64(0.9).max(self.fastest);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn turns_are_spaced_and_a_refusal_holds_everyone_back() {
        let (pacer, start) = (Pacer::per_second(4.0), Instant::now());
        let turn = async || {
            pacer.turn().await;
            start.elapsed().as_millis()
        };
        assert_eq!(tokio::join!(turn(), turn(), turn()), (0, 250, 500));
        pacer.slow_down(Duration::from_secs(3));
        assert_eq!(tokio::join!(turn(), turn()), (3500, 4000));
        (0..20).for_each(|_| pacer.speed_up());
        assert_eq!(tokio::join!(turn(), turn()), (4500, 4750));
    }
}
