//! Keeps one copy of values that many objects have in common.
//!
//! That saves memory, and time too: a large snapshot mostly waits for memory, and finds a shared value in the CPU's cache.

use std::{borrow::Borrow, collections::HashSet, hash::Hash, sync::Arc};

use parking_lot::Mutex;

pub struct Interner<T: ?Sized>(Mutex<HashSet<Arc<T>>>);

impl<T: ?Sized> Default for Interner<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: ?Sized + Eq + Hash> Interner<T> {
    pub fn get(&self, value: impl Borrow<T> + Into<Arc<T>>) -> Arc<T> {
        let mut known = self.0.lock();
        if let Some(shared) = known.get::<T>(value.borrow()) {
            return shared.clone();
        }
        // Before the set grows, it forgets what nobody else holds.
        if known.len() == known.capacity() {
            known.retain(|shared| Arc::strong_count(shared) > 1);
        }
        let shared = value.into();
        known.insert(shared.clone());
        shared
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_in_use_has_one_copy_and_the_rest_do_not_pile_up() {
        let names = Interner::<str>::default();
        let kept = names.get("kept");
        for number in 0..1000 {
            names.get(number.to_string());
        }
        assert!(Arc::ptr_eq(&kept, &names.get("kept")));
        assert!(names.0.lock().len() < 100);
    }
}
