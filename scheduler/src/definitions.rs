//! The versions of jobs that have been used lately. A version never changes, so none goes stale.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::job::Definition;
use crate::store::{Db, Result};

const MOST_KEPT: usize = 2000;

#[derive(Default)]
pub struct Definitions(Mutex<HashMap<(String, i64), Arc<Definition>>>);

impl Definitions {
    /// Those of `versions` that exist, in any order.
    pub async fn get(&self, db: &mut Db, mut versions: Vec<(String, i64)>) -> Result<Vec<Arc<Definition>>> {
        let mut found = Vec::new();
        versions.retain(|version| self.kept().get(version).map(|kept| found.push(kept.clone())).is_none());
        if !versions.is_empty() {
            found.extend(db.definitions(&versions).await?.into_iter().map(Arc::new));
            let mut kept = self.kept();
            if kept.len() + versions.len() > MOST_KEPT {
                kept.clear();
            }
            kept.extend(
                found.iter().map(|definition| {
                    ((definition.name().to_owned(), definition.version), definition.clone())
                }),
            );
        }
        Ok(found)
    }

    fn kept(&self) -> MutexGuard<'_, HashMap<(String, i64), Arc<Definition>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
