//! Small, repeatable random choices. The same seed gives the same draws on every machine and in
//! every release, which library generators do not promise; stored cases depend on it.

/// A SplitMix64 stream.
#[derive(Clone, Debug)]
pub struct Dice(u64);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    /// A stream that depends on this one's state and on `label`.
    pub fn with(mut self, label: &str) -> Self {
        for byte in label.bytes() {
            self.0 = self.roll() ^ u64::from(byte);
        }
        self
    }

    #[inline]
    pub fn roll(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    /// A number in `0..bound`, or 0 if that is empty.
    #[inline]
    pub fn below(&mut self, bound: usize) -> usize {
        (self.roll() % bound.max(1) as u64) as usize
    }

    pub fn percent(&mut self, chance: usize) -> bool {
        self.below(100) < chance
    }

    pub fn pick<T>(&mut self, items: impl IntoIterator<Item = T>) -> Option<T> {
        let mut items: Vec<T> = items.into_iter().collect();
        (!items.is_empty()).then(|| items.swap_remove(self.below(items.len())))
    }

    /// One of a fixed list.
    pub fn one_of<T: Copy, const N: usize>(&mut self, items: [T; N]) -> T {
        items[self.below(N)]
    }

    pub fn weighted<T>(&mut self, items: impl IntoIterator<Item = (usize, T)>) -> Option<T> {
        let items: Vec<_> = items.into_iter().collect();
        let mut left = self.below(items.iter().map(|(weight, _)| weight).sum());
        for (weight, item) in items {
            let Some(rest) = left.checked_sub(weight) else { return Some(item) };
            left = rest;
        }
        None
    }
}
