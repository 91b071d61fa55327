//! Which of several clouds each volume and server is in.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;

/// At least this many IDs are remembered, and at most twice as many.
const GENERATION: usize = 50_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CloudLocation {
    /// A request's secret names this cloud.
    NamedBySecret(Arc<str>),
    Found(Arc<str>),
}

#[derive(Default)]
pub struct Locations {
    recent: HashMap<Box<str>, CloudLocation>,
    older: HashMap<Box<str>, CloudLocation>,
}

impl Locations {
    pub fn of(&self, id: &str) -> Option<&CloudLocation> {
        self.recent.get(id).or_else(|| self.older.get(id))
    }

    /// Where a read found the ID outranks what a secret says, since the wrong cloud would answer
    /// that it does not exist.
    pub fn record(&mut self, id: &str, location: CloudLocation) {
        let location = match (self.of(id), &location) {
            (Some(seen @ CloudLocation::Found(_)), CloudLocation::NamedBySecret(_)) => seen.clone(),
            _ => location,
        };
        if self.recent.len() >= GENERATION {
            self.older = mem::take(&mut self.recent);
        }
        self.recent.insert(id.into(), location);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_does_not_move_what_was_found() {
        let mut locations = Locations::default();
        locations.record("id", CloudLocation::Found("east".into()));
        locations.record("id", CloudLocation::NamedBySecret("west".into()));
        assert_eq!(
            locations.of("id"),
            Some(&CloudLocation::Found("east".into()))
        );
    }

    #[test]
    fn only_the_oldest_are_forgotten() {
        let mut locations = Locations::default();
        for id in 0..=2 * GENERATION {
            locations.record(&id.to_string(), CloudLocation::NamedBySecret("east".into()));
        }
        assert_eq!(locations.of("0"), None);
        assert!(locations.of(&GENERATION.to_string()).is_some());
    }
}
