//! The machine's users, from /etc/passwd alone. In a static binary `getpwuid` would load the machine's
//! NSS modules, which were built for another glibc.

use crate::root;
use std::path::PathBuf;

pub struct User {
    pub name: String,
    pub id: u32,
    pub home: PathBuf,
}

pub fn find(is_wanted: impl Fn(&User) -> bool) -> Option<User> {
    let list = std::fs::read(root().join("etc/passwd")).ok()?;
    let user = |line: &str| match line.split(':').collect::<Vec<_>>()[..] {
        [name, _, id, _, _, home, _] => {
            Some(User { name: name.into(), id: id.parse().ok()?, home: home.into() })
        }
        _ => None,
    };
    String::from_utf8_lossy(&list).lines().filter_map(user).find(is_wanted)
}
