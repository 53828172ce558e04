//! A queue whose oldest entry with a given key is found in constant time, however long it is.
//!
//! The oldest few entries lie in one short list that is scanned, so that ordinary use neither hashes
//! nor allocates. Later ones overflow into a hash map with a list for each key. The short list takes
//! new entries only while that map is empty, so all of its entries are older than the map's.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::hash::Hash;

use rustc_hash::FxHashMap;

/// The most entries that a lookup scans.
const SCANNED: usize = 32;
/// The overflow keeps room for about this many entries when it empties, and frees the rest.
const KEPT: usize = 256;

/// The entries of one key, oldest first, each with its serial number.
type List<T> = VecDeque<(u64, T)>;

/// Entries in the order of their arrival. Each has a serial number, which its caller chooses and
/// which must grow from one entry of a key to the next.
pub(crate) struct MatchQueue<K, T> {
    oldest: VecDeque<(K, u64, T)>,
    /// None of its lists is empty.
    overflow: FxHashMap<K, List<T>>,
    /// Empty lists, so that steady use of the overflow allocates nothing either.
    spare: Vec<List<T>>,
    len: usize,
}

impl<K, T> Default for MatchQueue<K, T> {
    fn default() -> Self {
        let oldest = VecDeque::with_capacity(SCANNED);
        Self { oldest, overflow: FxHashMap::default(), spare: Vec::new(), len: 0 }
    }
}

impl<K: Copy + Eq + Hash, T> MatchQueue<K, T> {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub(crate) fn push(&mut self, key: K, serial: u64, value: T) {
        self.len += 1;
        if self.oldest.len() < SCANNED && self.overflow.is_empty() {
            self.oldest.push_back((key, serial, value));
        } else {
            self.push_overflow(key, serial, value);
        }
    }

    #[inline(never)]
    fn push_overflow(&mut self, key: K, serial: u64, value: T) {
        let new = || self.spare.pop().unwrap_or_else(|| List::with_capacity(1));
        self.overflow.entry(key).or_insert_with(new).push_back((serial, value));
    }

    /// The oldest entry with `key`.
    #[inline]
    pub(crate) fn first(&self, key: K) -> Option<&T> {
        match self.oldest.iter().find(|entry| entry.0 == key) {
            Some((_, _, value)) => Some(value),
            None => self.overflow.get(&key)?.front().map(|(_, value)| value),
        }
    }

    /// Removes the oldest entry with `key`.
    #[inline]
    pub(crate) fn take(&mut self, key: K) -> Option<T> {
        match self.oldest.iter().position(|entry| entry.0 == key) {
            Some(index) => self.remove_oldest(index),
            None if self.overflow.is_empty() => None,
            None => self.remove_overflow(key, None),
        }
    }

    /// The entry with `key` and `serial`.
    pub(crate) fn get(&self, key: K, serial: u64) -> Option<&T> {
        if let Some(index) = self.position(key, serial) {
            return Some(&self.oldest[index].2);
        }
        let list = self.overflow.get(&key)?;
        Some(&list[search(list, serial)?].1)
    }

    /// Removes the entry with `key` and `serial`.
    pub(crate) fn remove(&mut self, key: K, serial: u64) -> Option<T> {
        match self.position(key, serial) {
            Some(index) => self.remove_oldest(index),
            None => self.remove_overflow(key, Some(serial)),
        }
    }

    fn position(&self, key: K, serial: u64) -> Option<usize> {
        self.oldest.iter().position(|entry| entry.1 == serial && entry.0 == key)
    }

    #[inline]
    fn remove_oldest(&mut self, index: usize) -> Option<T> {
        self.len -= 1;
        let entry = if index == 0 { self.oldest.pop_front() } else { self.oldest.remove(index) };
        entry.map(|(_, _, value)| value)
    }

    /// Removes the entry of `key` that has `serial`, or with `None` its first.
    #[inline(never)]
    fn remove_overflow(&mut self, key: K, serial: Option<u64>) -> Option<T> {
        let Entry::Occupied(mut list) = self.overflow.entry(key) else { return None };
        let index = serial.map_or(Some(0), |serial| search(list.get(), serial))?;
        let (_, value) = list.get_mut().remove(index)?;
        self.len -= 1;
        if list.get().is_empty() {
            let list = list.remove();
            if self.spare.len() < KEPT && list.capacity() <= KEPT {
                self.spare.push(list);
            }
            self.shrink();
        }
        Some(value)
    }

    /// Frees the map's memory once a burst has passed, since visiting its entries takes time in
    /// proportion to its capacity.
    fn shrink(&mut self) {
        if self.overflow.capacity() > 8 * self.overflow.len().max(KEPT) {
            self.overflow.shrink_to(2 * self.overflow.len().max(KEPT));
        }
    }

    /// Every entry with its serial number. Only the first few are sure to come in their order.
    pub(crate) fn numbered(&self) -> impl Iterator<Item = (u64, &T)> {
        let overflow = self.overflow.values().flatten().map(|(serial, value)| (*serial, value));
        self.oldest.iter().map(|(_, serial, value)| (*serial, value)).chain(overflow)
    }

    /// Every entry, as for [`numbered`](Self::numbered).
    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.numbered().map(|(_, value)| value)
    }

    /// Visits every entry, oldest first. The serial numbers must grow across keys too.
    pub(crate) fn for_each_in_order(&mut self, mut visit: impl FnMut(&mut T)) {
        self.oldest.iter_mut().for_each(|(_, _, value)| visit(value));
        let mut rest = Vec::from_iter(self.overflow.values_mut().flatten());
        rest.sort_unstable_by_key(|(serial, _)| *serial);
        rest.into_iter().for_each(|(_, value)| visit(value));
    }

    /// Visits every entry in no particular order, and removes those that `keep` refuses.
    pub(crate) fn retain(&mut self, mut keep: impl FnMut(K, &mut T) -> bool) {
        self.oldest.retain_mut(|(key, _, value)| keep(*key, value));
        self.len = self.oldest.len();
        self.overflow.retain(|key, list| {
            list.retain_mut(|(_, value)| keep(*key, value));
            self.len += list.len();
            !list.is_empty()
        });
        self.shrink();
    }
}

fn search<T>(list: &List<T>, serial: u64) -> Option<usize> {
    list.binary_search_by_key(&serial, |(serial, _)| *serial).ok()
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(tenon_test_support::seeded(200))]

        #[test]
        fn it_behaves_like_one_list_that_is_scanned(
            steps in vec((0..40u8, 0..6u8, any::<usize>()), 0..600),
        ) {
            let (mut queue, mut list) = (MatchQueue::default(), Vec::<(u8, u64)>::new());
            for (serial, (action, key, pick)) in (0..).zip(steps) {
                let first = list.iter().position(|entry| entry.0 == key);
                prop_assert_eq!(queue.first(key), first.map(|index| &list[index].1));
                match action {
                    // It fills up for a while, and then drains.
                    1..30 if serial % 300 < 150 => {
                        queue.push(key, serial, serial);
                        list.push((key, serial));
                    }
                    0 => {
                        queue.retain(|other, value| other != key || *value % 2 == 0);
                        list.retain(|&(other, value)| other != key || value % 2 == 0);
                    }
                    _ if action % 2 == 0 || list.is_empty() => {
                        prop_assert_eq!(queue.take(key), first.map(|index| list.remove(index).1));
                    }
                    _ => {
                        let (key, serial) = list.remove(pick % list.len());
                        prop_assert_eq!(queue.get(key, serial), Some(&serial));
                        prop_assert_eq!(queue.remove(key, serial), Some(serial));
                        prop_assert_eq!(queue.remove(key, serial), None);
                    }
                }
                let mut order = Vec::new();
                queue.for_each_in_order(|value| order.push(*value));
                prop_assert_eq!(order, Vec::from_iter(list.iter().map(|entry| entry.1)));
                prop_assert_eq!((queue.len(), queue.iter().count()), (list.len(), list.len()));
            }
        }
    }
}
