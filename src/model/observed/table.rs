//! The objects of one kind.

use std::{
    collections::{BTreeMap, btree_map},
    ops::{Deref, DerefMut},
    sync::Arc,
};

use crate::model::base::ids::ObjectKey;

/// Every snapshot has a copy of every table, and most have not changed since the last. So copies share their entries
/// until one of them is written to.
#[derive(Debug)]
pub struct Table<T>(Arc<BTreeMap<ObjectKey, Arc<T>>>);

impl<T> Table<T> {
    /// Returns whether the table changed.
    pub fn put(&mut self, key: ObjectKey, object: Arc<T>) -> bool
    where
        T: PartialEq,
    {
        let is_news = self.get(&key) != Some(&object);
        if is_news {
            self.insert(key, object);
        }
        is_news
    }

    pub fn add_all(&mut self, other: &Self) {
        if !other.is_empty() {
            self.append(&mut BTreeMap::clone(other));
        }
    }
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T> Clone for Table<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Deref for Table<T> {
    type Target = BTreeMap<ObjectKey, Arc<T>>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T> DerefMut for Table<T> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        Arc::make_mut(&mut self.0)
    }
}

impl<T> FromIterator<(ObjectKey, Arc<T>)> for Table<T> {
    fn from_iter<I: IntoIterator<Item = (ObjectKey, Arc<T>)>>(entries: I) -> Self {
        Self(Arc::new(BTreeMap::from_iter(entries)))
    }
}

impl<'a, T> IntoIterator for &'a Table<T> {
    type Item = (&'a ObjectKey, &'a Arc<T>);
    type IntoIter = btree_map::Iter<'a, ObjectKey, Arc<T>>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_shares_its_entries_until_one_differs() {
        let key = ObjectKey::cluster_scoped("a");
        let mut table = Table::default();
        assert!(table.put(key.clone(), Arc::new(1)));
        let copy = table.clone();

        assert!(!table.put(key.clone(), Arc::new(1)));
        table.add_all(&Table::default());
        assert!(Arc::ptr_eq(&table.0, &copy.0));

        assert!(table.put(key.clone(), Arc::new(2)));
        assert!(!Arc::ptr_eq(&table.0, &copy.0));
        assert_eq!((*table[&key], *copy[&key]), (2, 1));
    }
}
