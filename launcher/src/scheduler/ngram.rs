//! Guesses that a sequence goes on as it did when its last tokens occurred before.

use std::collections::HashMap;

/// Tokens that are looked up, the longer run first.
const RUNS: [usize; 2] = [4, 2];
const SHORTEST_MATCH: usize = 2;
const LONGEST_NEEDED_MATCH: usize = 16;

pub struct NgramProposer {
    /// The position that last followed each run of tokens, by the run's hash.
    followers: HashMap<u32, u32>,
    seen: usize,
    /// The earlier position whose token is expected next, and how many tokens before it match.
    source: usize,
    matched: usize,
    /// Rises when guesses fail, so that a text which does not repeat itself soon gets none.
    needed: usize,
}

impl NgramProposer {
    pub fn new(tokens: &[u32]) -> Self {
        let mut proposer =
            Self { followers: HashMap::new(), seen: 0, source: 0, matched: 0, needed: SHORTEST_MATCH };
        proposer.follow(tokens);
        proposer
    }

    /// Call it with all the sequence's tokens, whenever they have grown.
    pub fn follow(&mut self, tokens: &[u32]) {
        for known in (self.seen + 1..=tokens.len()).map(|length| &tokens[..length]) {
            let goes_on = self.matched > 0 && known.last() == Some(&known[self.source]);
            (self.source, self.matched) = if goes_on { (self.source + 1, self.matched + 1) } else { (0, 0) };
            for run in RUNS.into_iter().filter_map(|length| known.get(known.len().checked_sub(length)?..)) {
                // A collision only makes a match of length 0.
                let hash = run.iter().fold(1, |hash: u32, &token| hash.wrapping_mul(1_000_003) ^ token);
                let Some(source) = self.followers.insert(hash, known.len() as u32) else { continue };
                let source = source as usize;
                let pairs = known[..source].iter().rev().zip(known.iter().rev()).take(LONGEST_NEEDED_MATCH);
                let matched = pairs.take_while(|(earlier, latest)| earlier == latest).count();
                if matched > self.matched && source < known.len() {
                    (self.source, self.matched) = (source, matched);
                }
            }
        }
        self.seen = tokens.len();
    }

    pub fn has_draft(&self) -> bool {
        self.matched >= self.needed
    }

    /// A longer match earns more guesses.
    pub fn guess(&self, tokens: &[u32], most: usize) -> Vec<u32> {
        let count = if self.has_draft() { most.min(self.matched) } else { 0 };
        tokens[self.source..].iter().copied().cycle().take(count).collect()
    }

    pub fn learn(&mut self, right: usize) {
        let needed = if right == 0 { self.needed + 1 } else { self.needed - 1 };
        self.needed = needed.clamp(SHORTEST_MATCH, LONGEST_NEEDED_MATCH);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guess(tokens: &[u32], most: usize) -> Vec<u32> {
        NgramProposer::new(tokens).guess(tokens, most)
    }

    #[test]
    fn it_copies_what_followed_the_best_match() {
        assert_eq!(guess(&[1, 2, 3, 4, 5, 6, 7, 9, 3, 4, 8, 1, 2, 3, 4], 3), [5, 6, 7]);
        assert_eq!(guess(&[1, 2, 3, 4, 5, 9, 1, 2], 8), [3, 4]);
        assert_eq!(guess(&[7, 8, 7, 8, 7, 8, 7], 5), [8, 7, 8, 7, 8]);
        assert_eq!(guess(&[1, 2, 3, 1], 3), [0; 0]);
    }

    #[test]
    fn failures_make_it_wait_for_a_longer_match() {
        let mut tokens = vec![1, 2, 3, 4, 5, 6, 1, 2];
        let mut proposer = NgramProposer::new(&tokens);
        proposer.learn(0);
        assert!(!proposer.has_draft());
        tokens.push(3);
        proposer.follow(&tokens);
        assert_eq!(proposer.guess(&tokens, 2), [4, 5]);
    }
}
