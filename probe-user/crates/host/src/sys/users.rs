//! Users' names and numbers, as /etc/passwd has them.

pub fn name_of(uid: u32) -> Option<String> {
    all().into_iter().find_map(|(name, own)| (own == uid).then_some(name))
}

pub fn uid_of(name: &str) -> Option<u32> {
    all().into_iter().find_map(|(own, uid)| (own == name).then_some(uid))
}

fn all() -> Vec<(String, u32)> {
    let user = |line: &str| {
        let mut fields = line.split(':');
        Some((fields.next()?.to_owned(), fields.nth(1)?.parse().ok()?))
    };
    let listed = std::fs::read("/etc/passwd").unwrap_or_default();
    String::from_utf8_lossy(&listed).lines().filter_map(user).collect()
}
