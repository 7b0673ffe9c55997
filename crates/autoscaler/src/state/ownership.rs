//! Which release manages a Launch, a node or an instance, where a cluster has several.

use jiff::Timestamp;

/// The default owns every object, which suits read-only clients.
#[derive(Clone, Debug, Default)]
pub struct Ownership(Option<Releases>);

#[derive(Clone, Debug)]
struct Releases {
    own: String,
    /// The names of the installed releases at `listed_at`, oldest first.
    installed: Vec<String>,
    listed_at: Timestamp,
}

impl Ownership {
    pub fn new(own: &str, installed: Vec<String>, listed_at: Timestamp) -> Self {
        Self(Some(Releases { own: own.to_owned(), installed, listed_at }))
    }

    /// Whether this release manages an object with this value of `berth.dev/release`. The oldest release inherits the
    /// objects that have none, and those of an uninstalled release.
    pub fn owns(&self, release: Option<&str>, created: Timestamp) -> bool {
        let Some(Releases { own, installed, listed_at }) = &self.0 else { return true };
        let is_abandoned = |release: &str| created < *listed_at && !installed.iter().any(|name| name == release);
        release == Some(own) || installed.first().is_none_or(|oldest| oldest == own) && release.is_none_or(is_abandoned)
    }

    /// Whether `release` names a release other than this one.
    pub fn is_other(&self, release: Option<&str>) -> bool {
        self.0.as_ref().zip(release).is_some_and(|(releases, release)| releases.own != release)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::seconds_after_start;

    #[test]
    fn each_object_has_one_owner_and_the_oldest_release_inherits() {
        let list_owners = |release, created| {
            let owns = |own: &&str| {
                Ownership::new(own, vec!["old".into(), "new".into()], seconds_after_start(10))
                    .owns(release, seconds_after_start(created))
            };
            ["old", "new"].into_iter().filter(owns).collect::<Vec<_>>()
        };
        assert_eq!(list_owners(Some("old"), 0), ["old"]);
        assert_eq!(list_owners(Some("new"), 0), ["new"]);
        assert_eq!(list_owners(None, 0), ["old"]);
        assert_eq!(list_owners(Some("uninstalled"), 0), ["old"]);
        assert_eq!(list_owners(Some("installed-later"), 20), [""; 0]);
    }
}
