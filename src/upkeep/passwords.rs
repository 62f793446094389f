//! The passwords of an encrypted repository. Each wraps the same key, so no data is written again.

use crate::{Password, PasswordInfo, Repository, Result};

impl Repository {
    /// The passwords that open it, oldest first.
    pub async fn passwords(&self) -> Result<Vec<PasswordInfo>> {
        self.storage.passwords().await
    }

    /// Lets `password` open it too, and gives that password's id.
    pub async fn add_password(&self, password: &Password) -> Result<String> {
        self.storage.add_password(password).await
    }

    /// Puts `password` in place of the one that it was opened with, and gives the new id.
    pub async fn change_password(&self, password: &Password) -> Result<String> {
        self.storage.change_password(password).await
    }

    /// Removes a password by its id. The one that it was opened with is refused.
    pub async fn remove_password(&self, id: &str) -> Result<()> {
        self.storage.remove_password(id).await
    }
}
