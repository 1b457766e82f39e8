//! Gathers of outcomes, after which all ranks take the same path.

use serde::Serialize;
use serde::de::DeserializeOwned;
use weftline_hal_core::{Error, ErrorKind, Result};

use super::Bootstrap;

impl Bootstrap {
    /// Gives every rank every rank's value, or the error of the first rank that has one.
    pub fn agree<T: Serialize + DeserializeOwned>(&self, stage: &str, outcome: Result<T>) -> Result<Vec<T>> {
        let outcome = outcome.map_err(|error| error.during(stage).on_rank(self.rank()));
        self.all_gather(stage, outcome)?.into_iter().collect()
    }

    /// Keeps `outcome` if every rank succeeded, and otherwise gives all ranks the same error, from which they can
    /// fall back together. The outer error is a failure to hear from all.
    pub fn vote<T>(&self, stage: &str, outcome: Result<T>) -> Result<Result<T>> {
        let verdict = outcome.as_ref().err().map(|error| error.clone().during(stage).on_rank(self.rank()));
        let errors = self.all_gather(stage, verdict)?.into_iter().flatten();
        // A rank that fails leaves its peers with broken or silent connections, which say less than its own error.
        let is_secondary = |error: &Error| {
            matches!(error.kind(), ErrorKind::Network | ErrorKind::PeerLost).then(|| error.code().is_none())
        };
        Ok(errors.min_by_key(is_secondary).map_or(outcome, Err))
    }
}
