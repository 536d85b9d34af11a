use std::time::Duration;

use serde::Deserialize;

/// What goes wrong with one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Fault {
    /// Nothing, which lets a queued fault pass a request by.
    None,
    /// It is refused with the vendor's rate-limit error.
    RateLimited,
    /// A load balancer answers 503, and it is not carried out.
    Unavailable,
    /// It is carried out, and a load balancer answers 502.
    BadGateway,
    /// It is carried out, and the connection closes with no reply.
    LostReply,
    /// The connection closes at once, and it is carried out after this long.
    Late(Duration),
    /// The connection breaks after this many pieces of the reply.
    Cut(usize),
    /// The reply ends in good order after this many pieces, as if that were all.
    Shortened(usize),
    /// The reply falls silent after this many pieces.
    Stalled(usize),
}

pub(crate) struct Faults {
    random: fastrand::Rng,
    rate: f64,
    scripted: Vec<(String, Fault)>,
}

impl Faults {
    pub(crate) fn new(seed: u64, rate: f64) -> Self {
        Self { random: fastrand::Rng::with_seed(seed), rate, scripted: Vec::new() }
    }

    pub(crate) fn script(&mut self, route: &str, fault: Fault) {
        self.scripted.push((route.into(), fault));
    }

    pub(crate) fn pending(&self) -> usize {
        self.scripted.len()
    }

    /// The fate of the next request.
    pub(crate) fn draw(&mut self, route: &str) -> Fault {
        if let Some(index) =
            self.scripted.iter().position(|(wanted, _)| wanted.split('*').all(|part| route.contains(part)))
        {
            return self.scripted.remove(index).1;
        }
        if self.random.f64() >= self.rate {
            return Fault::None;
        }
        match self.random.u8(..8) {
            0 | 1 => Fault::RateLimited,
            2 => Fault::Unavailable,
            3 => Fault::BadGateway,
            4 | 5 => Fault::LostReply,
            _ => Fault::Cut(self.random.usize(..6)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_fixes_the_faults_and_the_rate_holds() {
        let draws = |seed| {
            let mut faults = Faults::new(seed, 0.1);
            (0..10_000).map(|_| faults.draw("GET /")).collect::<Vec<_>>()
        };
        assert!(draws(1) == draws(1) && draws(1) != draws(2));
        assert!((900..1100).contains(&draws(1).iter().filter(|fault| **fault != Fault::None).count()));
    }
}
