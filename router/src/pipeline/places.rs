//! The places of `--max-concurrent-requests`. An HTTP request takes one, however many answers it asks for.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use crate::telemetry::metrics;
use crate::types::{Caller, Error, lock};

pub struct Places {
    max: usize,
    /// By API key and then by HTTP request.
    open: Mutex<Vec<HashMap<u64, Weak<Place>>>>,
}

/// Given back when the request's last answer drops it.
pub struct Place {
    places: Arc<Places>,
    caller: Caller,
}

impl Places {
    pub fn new(max: usize, keys: usize) -> Arc<Self> {
        Arc::new(Self { max, open: Mutex::new(vec![HashMap::new(); keys.max(1)]) })
    }

    /// A key that has less than an equal share gets a place even if the others have taken them all.
    pub fn take(self: &Arc<Self>, caller: Caller) -> Result<Arc<Place>, Error> {
        let mut open = lock(&self.open);
        let (taken, share) = (open.iter().map(HashMap::len).sum::<usize>(), self.max.div_ceil(open.len()));
        let own = &mut open[caller.key];
        if let Some(place) = own.get(&caller.request).and_then(Weak::upgrade) {
            return Ok(place);
        }
        if taken >= self.max && own.len() >= share {
            return Err(Error::Overloaded(format!("the {} places of --max-concurrent-requests are taken", self.max)));
        }
        let place = Arc::new(Place { places: self.clone(), caller });
        own.insert(place.caller.request, Arc::downgrade(&place));
        metrics::open_requests(&place.caller, own.len());
        Ok(place)
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let own = &mut lock(&self.places.open)[self.caller.key];
        // The request may have taken a new one since this was last held.
        if own.get(&self.caller.request).is_some_and(|place| place.strong_count() == 0) {
            own.remove(&self.caller.request);
        }
        metrics::open_requests(&self.caller, own.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_takes_one_place_and_each_key_keeps_its_share() {
        let places = Places::new(4, 2);
        let take = |key, request| places.take(Caller { key, request, key_label: None }).ok();
        let mut held: Vec<_> = [0, 0, 0, 1, 2, 3].map(|request| take(0, request).unwrap()).into();
        assert!(take(0, 4).is_none());
        let others = [5, 6, 7].map(|request| take(1, request));
        assert_eq!(others.each_ref().map(Option::is_some), [true, true, false]);
        drop(others);
        held.drain(..2);
        assert!(take(0, 8).is_none());
        held.remove(0);
        assert!(take(0, 9).is_some());
    }
}
