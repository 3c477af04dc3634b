//! The n-gram proposer of speculative decoding, also called prompt lookup. Its draft tokens are those that followed
//! when the sequence's last tokens occurred before.

use std::collections::HashMap;

/// The lengths of the n-grams that are looked up, the longer first.
const NGRAM_LENGTHS: [usize; 2] = [4, 2];
const SHORTEST_MATCH: usize = 2;
const LONGEST_NEEDED_MATCH: usize = 16;

pub struct NgramProposer {
    /// The position that last followed each n-gram, by the n-gram's hash.
    followers: HashMap<u32, u32>,
    seen: usize,
    /// The earlier position whose token is expected next, and how many tokens before it match.
    source: usize,
    matched: usize,
    /// The match that a draft needs. It rises when drafts are rejected, so a text that does not repeat itself gets none.
    needed: usize,
}

impl NgramProposer {
    pub fn new(tokens: &[u32]) -> Self {
        let mut proposer =
            Self { followers: HashMap::new(), seen: 0, source: 0, matched: 0, needed: SHORTEST_MATCH };
        proposer.follow(tokens);
        proposer
    }

    /// Indexes the new tokens. It takes all the sequence's tokens, whenever they have grown.
    pub fn follow(&mut self, tokens: &[u32]) {
        for length in self.seen + 1..=tokens.len() {
            let known = &tokens[..length];
            self.extend_match(known);
            for ngram_len in NGRAM_LENGTHS.into_iter().filter(|&ngram_len| ngram_len <= length) {
                self.look_up(known, ngram_len);
            }
        }
        self.seen = tokens.len();
    }

    /// The match grows if the latest token is the expected one, and ends otherwise.
    fn extend_match(&mut self, known: &[u32]) {
        if self.matched > 0 && known.last() == Some(&known[self.source]) {
            self.source += 1;
            self.matched += 1;
        } else {
            self.source = 0;
            self.matched = 0;
        }
    }

    /// Indexes the latest n-gram, and moves to where it last occurred if more tokens match there.
    fn look_up(&mut self, known: &[u32], ngram_len: usize) {
        let ngram = &known[known.len() - ngram_len..];
        // A collision only makes a match of length 0.
        let hash = ngram.iter().fold(1, |hash: u32, &token| hash.wrapping_mul(1_000_003) ^ token);
        let Some(source) = self.followers.insert(hash, known.len() as u32) else { return };
        let source = source as usize;
        let pairs = known[..source].iter().rev().zip(known.iter().rev()).take(LONGEST_NEEDED_MATCH);
        let matched = pairs.take_while(|(earlier, latest)| earlier == latest).count();
        if matched > self.matched && source < known.len() {
            self.source = source;
            self.matched = matched;
        }
    }

    pub fn has_draft(&self) -> bool {
        self.matched >= self.needed
    }

    /// A longer match earns more draft tokens.
    pub fn propose(&self, tokens: &[u32], max_len: usize) -> Vec<u32> {
        let count = if self.has_draft() { max_len.min(self.matched) } else { 0 };
        tokens[self.source..].iter().copied().cycle().take(count).collect()
    }

    /// Takes note of how many tokens of the last draft were accepted.
    pub fn learn(&mut self, accepted: usize) {
        let needed = if accepted == 0 { self.needed + 1 } else { self.needed - 1 };
        self.needed = needed.clamp(SHORTEST_MATCH, LONGEST_NEEDED_MATCH);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn propose(tokens: &[u32], max_len: usize) -> Vec<u32> {
        NgramProposer::new(tokens).propose(tokens, max_len)
    }

    #[test]
    fn it_copies_what_followed_the_best_match() {
        assert_eq!(propose(&[1, 2, 3, 4, 5, 6, 7, 9, 3, 4, 8, 1, 2, 3, 4], 3), [5, 6, 7]);
        assert_eq!(propose(&[1, 2, 3, 4, 5, 9, 1, 2], 8), [3, 4]);
        assert_eq!(propose(&[7, 8, 7, 8, 7, 8, 7], 5), [8, 7, 8, 7, 8]);
        assert_eq!(propose(&[1, 2, 3, 1], 3), [0; 0]);
    }

    #[test]
    fn failures_make_it_wait_for_a_longer_match() {
        let mut tokens = vec![1, 2, 3, 4, 5, 6, 1, 2];
        let mut proposer = NgramProposer::new(&tokens);
        proposer.learn(0);
        assert!(!proposer.has_draft());
        tokens.push(3);
        proposer.follow(&tokens);
        assert_eq!(proposer.propose(&tokens, 2), [4, 5]);
    }
}
