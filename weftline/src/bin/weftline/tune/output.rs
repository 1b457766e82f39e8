//! The file that tuning writes. An older one stays whole until the new one is complete.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;
use weftline::{Error, Model, Result};

pub struct Output {
    /// Absolute, and past any symbolic link to a file, so that the link is kept.
    pub path: PathBuf,
}

impl Output {
    /// Checks that the file can be written, before any time is spent on measuring.
    pub fn new(path: &Path) -> Result<Self> {
        let refuse = |cause| Error::invalid(format!("cannot write {}: {cause}", path.display()));
        let output =
            Self { path: path.canonicalize().or_else(|_| std::path::absolute(path)).map_err(refuse)? };
        let is_folder_name = path.as_os_str().as_encoded_bytes().ends_with(b"/");
        if is_folder_name || fs::metadata(&output.path).is_ok_and(|old| !old.is_file()) {
            return Err(refuse(io::Error::other("it is not a regular file")));
        }
        output.draft().map_err(refuse)?;
        Ok(output)
    }

    pub fn write(&self, model: &Model) -> Result<()> {
        let write = || -> io::Result<()> {
            let mut draft = self.draft()?;
            draft.write_all((serde_json::to_string_pretty(model)? + "\n").as_bytes())?;
            if let Ok(old) = fs::metadata(&self.path) {
                draft.as_file().set_permissions(old.permissions())?;
            }
            draft.as_file().sync_all()?;
            Ok(draft.persist(&self.path).map(drop)?)
        };
        write().map_err(|cause| Error::system(format!("writing {}", self.path.display()), cause))
    }

    /// An empty file in the same folder, which is removed when it is dropped.
    fn draft(&self) -> io::Result<NamedTempFile> {
        let folder = self.path.parent().unwrap_or(&self.path);
        // The umask narrows these permissions, as for any new file.
        tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)
    }
}
