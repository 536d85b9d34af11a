use std::sync::Arc;
use std::time::{Duration, SystemTime};

use sandfan_core::Result;
use tokio::sync::Mutex;

/// A value that expires, such as a token.
#[derive(Debug)]
pub struct Renewed<T>(Mutex<Option<(Arc<T>, SystemTime)>>);

/// Renewal is due when four fifths of the life have passed. This clock also runs while the host sleeps.
fn held<T>((value, life): (T, Duration)) -> (Arc<T>, SystemTime) {
    (Arc::new(value), SystemTime::now() + life.min(Duration::from_secs(u32::MAX.into())).mul_f64(0.8))
}

impl<T> Renewed<T> {
    /// Starts with a value and how long it lasts, or with none.
    pub fn new(first: Option<(T, Duration)>) -> Self {
        Self(Mutex::new(first.map(held)))
    }

    /// Returns the value, from `renew` if it is due.
    pub async fn get<E>(&self, renew: impl Future<Output = Result<(T, Duration), E>>) -> Result<Arc<T>, E> {
        let mut known = self.0.lock().await;
        match &*known {
            Some((value, due)) if SystemTime::now() < *due => Ok(value.clone()),
            _ => Ok(known.insert(held(renew.await?)).0.clone()),
        }
    }

    /// Forgets a value that was refused, unless it has been replaced already.
    pub async fn discard(&self, refused: &Arc<T>) {
        self.0.lock().await.take_if(|(value, _)| Arc::ptr_eq(value, refused));
    }
}
