//! Users' names and numbers, from the C library's user database.

pub fn name_of(uid: u32) -> Option<String> {
    Some(uzers::get_user_by_uid(uid)?.name().to_string_lossy().into_owned())
}

pub fn uid_of(name: &str) -> Option<u32> {
    Some(uzers::get_user_by_name(name)?.uid())
}
