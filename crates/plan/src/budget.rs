//! A run's `max_cost`. An agent says what it has cost only when it ends, so each is given a share
//! of the money as its own limit, and what it leaves goes back.

use std::sync::Arc;

use tokio::sync::watch;

/// Less than this is not worth starting an agent for.
const MIN_SHARE: f64 = 1e-6;

/// Money is kept back for this many rounds of tasks, in case those at work never say what they cost.
const RESERVE: usize = 4;

#[derive(Clone, Copy, Debug)]
struct Balance {
    /// Neither spent nor in a share.
    free: f64,
    shares: usize,
    /// The agents' tasks that are yet to end.
    tasks: usize,
}

impl Balance {
    fn lend(&mut self, dollars: f64) {
        self.free -= dollars;
        self.shares += 1;
    }
}

/// What is left of a run's money.
#[derive(Debug)]
pub struct Budget {
    /// What the run may cost, in US dollars.
    pub total: f64,
    parallel: usize,
    balance: watch::Sender<Balance>,
}

/// Counts as spent in full, unless it is settled.
#[derive(Debug)]
pub struct Share {
    budget: Arc<Budget>,
    /// The most that its agent may spend.
    pub dollars: f64,
}

impl Budget {
    /// `parallel` is how many tasks run at once.
    pub fn new(total: f64, spent: f64, parallel: usize) -> Self {
        Self { total, parallel, balance: watch::Sender::new(Balance { free: total - spent, shares: 0, tasks: 0 }) }
    }

    /// Counts tasks in or out.
    pub fn expect(&self, tasks: isize) {
        self.balance.send_modify(|balance| balance.tasks = balance.tasks.saturating_add_signed(tasks));
    }

    /// Whether nothing is left, and nothing can come back.
    pub fn is_spent(&self) -> bool {
        let balance = self.balance.borrow();
        balance.free < MIN_SHARE && balance.shares == 0
    }

    /// The share that an earlier runner gave to an agent which may still be at work.
    pub fn reclaim(self: &Arc<Self>, dollars: f64) -> Share {
        self.balance.send_modify(|balance| balance.lend(dollars));
        Share { budget: self.clone(), dollars }
    }

    /// A share of at most `wanted`. If others hold all that is left, it waits for them.
    pub async fn share(self: &Arc<Self>, wanted: f64) -> Option<Share> {
        let mut changes = self.balance.subscribe();
        loop {
            let mut dollars = 0.0;
            let is_granted = self.balance.send_if_modified(|balance| {
                if balance.free < MIN_SHARE {
                    return false;
                }
                let expected = balance.tasks.min(self.parallel.saturating_mul(RESERVE));
                let without_share = expected.saturating_sub(balance.shares).max(1);
                dollars = wanted.min(balance.free / without_share as f64);
                balance.lend(dollars);
                true
            });
            if is_granted {
                return Some(Share { budget: self.clone(), dollars });
            } else if self.is_spent() {
                return None;
            }
            changes.changed().await.ok()?;
        }
    }
}

impl Share {
    /// Gives back what was not spent.
    pub fn settle(self, cost: f64) {
        self.budget.balance.send_modify(|balance| balance.free += self.dollars - cost);
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.budget.balance.send_modify(|balance| balance.shares -= 1);
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn shares_never_add_up_to_more_than_the_budget() {
        let budget = Arc::new(Budget::new(10.0, 1.0, 1));
        budget.expect(3);
        let take = |wanted| budget.share(wanted).now_or_never();
        let [one, two, three] = [1.0, 99.0, 99.0].map(|wanted| take(wanted).unwrap().unwrap());
        assert_eq!([one.dollars, two.dollars, three.dollars], [1.0, 4.0, 4.0]);
        assert!(take(1.0).is_none(), "it waits while others may give some back");
        two.settle(3.0);
        assert_eq!(take(99.0).unwrap().unwrap().dollars, 1.0);
        drop((one, three));
        assert!(budget.is_spent() && take(1.0).unwrap().is_none());
    }
}
