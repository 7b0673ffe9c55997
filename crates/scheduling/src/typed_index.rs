//! Index newtypes, and collections that accept only their own index type.

use std::{hash::Hash, marker::PhantomData, ops};

use crate::OrderedMap;

/// An index into one kind of collection. Declare one with [`define_ids`].
pub(crate) trait TypedIndex: Copy {
    fn from_index(index: usize) -> Self;

    fn to_index(self) -> usize;
}

/// Declares a newtype that implements [`TypedIndex`] for each name.
macro_rules! define_ids {
    ($($(#[$attribute:meta])* $name:ident;)*) => {$(
        $(#[$attribute])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub(crate) struct $name(usize);

        impl $crate::typed_index::TypedIndex for $name {
            #[inline]
            fn from_index(index: usize) -> Self {
                Self(index)
            }

            #[inline]
            fn to_index(self) -> usize {
                self.0
            }
        }
    )*};
}
pub(crate) use define_ids;

/// A `Vec<T>` that is indexed by `I`. It dereferences to a slice for iteration.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct IdVec<I, T>(Vec<T>, PhantomData<I>);

impl<I: TypedIndex, T> IdVec<I, T> {
    pub fn from_element(element: T, length: usize) -> Self
    where
        T: Clone,
    {
        Self(vec![element; length], PhantomData)
    }

    pub fn with_capacity(capacity: usize) -> Self {
        Self(Vec::with_capacity(capacity), PhantomData)
    }

    pub fn push(&mut self, element: T) -> I {
        self.0.push(element);
        I::from_index(self.0.len() - 1)
    }

    pub fn iter_ids(&self) -> impl Iterator<Item = I> + use<I, T> {
        (0..self.0.len()).map(I::from_index)
    }

    pub fn iter_enumerated(&self) -> impl Iterator<Item = (I, &T)> {
        self.0.iter().enumerate().map(|(index, element)| (I::from_index(index), element))
    }

    /// Like [`Self::iter_enumerated`], but starts at `first`.
    pub fn iter_from(&self, first: I) -> impl Iterator<Item = (I, &T)> {
        (first.to_index()..).map(I::from_index).zip(&self.0[first.to_index()..])
    }

    /// Returns the ids of the elements that satisfy `predicate`.
    pub fn filter_ids(&self, mut predicate: impl FnMut(&T) -> bool) -> impl Iterator<Item = I> {
        self.iter_enumerated().filter_map(move |(id, element)| predicate(element).then_some(id))
    }

    /// Returns the id of the first element that satisfies `predicate`.
    pub fn find_id(&self, predicate: impl FnMut(&T) -> bool) -> Option<I> {
        self.0.iter().position(predicate).map(I::from_index)
    }
}

impl<I, T> Default for IdVec<I, T> {
    fn default() -> Self {
        Self(Vec::new(), PhantomData)
    }
}

impl<I, T> FromIterator<T> for IdVec<I, T> {
    fn from_iter<Elements: IntoIterator<Item = T>>(elements: Elements) -> Self {
        Self(elements.into_iter().collect(), PhantomData)
    }
}

impl<I, T> IntoIterator for IdVec<I, T> {
    type Item = T;
    type IntoIter = std::vec::IntoIter<T>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl<I, T> ops::Deref for IdVec<I, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<I, T> ops::DerefMut for IdVec<I, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.0
    }
}

impl<I: TypedIndex, T> ops::Index<I> for IdVec<I, T> {
    type Output = T;

    fn index(&self, id: I) -> &T {
        &self.0[id.to_index()]
    }
}

impl<I: TypedIndex, T> ops::IndexMut<I> for IdVec<I, T> {
    fn index_mut(&mut self, id: I) -> &mut T {
        &mut self.0[id.to_index()]
    }
}

/// A map that gives each distinct key the next id. Without values it is an interner.
pub(crate) struct IdMap<I, K, V = ()>(OrderedMap<K, V>, PhantomData<I>);

impl<I: TypedIndex, K: Eq + Hash, V> IdMap<I, K, V> {
    /// Returns the id of `key`. If the key is new, its value is `build_value(&key)`.
    pub fn intern_with(&mut self, key: K, build_value: impl FnOnce(&K) -> V) -> I {
        let entry = self.0.entry(key);
        let id = I::from_index(entry.index());
        entry.or_insert_with_key(build_value);
        id
    }

    /// Returns the id of `key`. If the key is new, its value is the default.
    pub fn intern(&mut self, key: K) -> I
    where
        V: Default,
    {
        self.intern_with(key, |_| V::default())
    }

    pub fn find_id(&self, key: &K) -> Option<I> {
        self.0.get_index_of(key).map(I::from_index)
    }

    pub fn get_key(&self, id: I) -> &K {
        self.0.get_index(id.to_index()).expect("the id comes from this map").0
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (I, &K, &V)> {
        self.0.iter().enumerate().map(|(index, (key, value))| (I::from_index(index), key, value))
    }

    pub fn keys(&self) -> impl Iterator<Item = &K> {
        self.0.keys()
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.0.values_mut()
    }
}

impl<I, K, V> Default for IdMap<I, K, V> {
    fn default() -> Self {
        Self(OrderedMap::default(), PhantomData)
    }
}

impl<I: TypedIndex, K, V> ops::Index<I> for IdMap<I, K, V> {
    type Output = V;

    fn index(&self, id: I) -> &V {
        &self.0[id.to_index()]
    }
}

impl<I: TypedIndex, K, V> ops::IndexMut<I> for IdMap<I, K, V> {
    fn index_mut(&mut self, id: I) -> &mut V {
        &mut self.0[id.to_index()]
    }
}
