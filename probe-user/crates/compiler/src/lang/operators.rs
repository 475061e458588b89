//! C's operators, which scripts spell and rank alike.

use super::ast::{Binary, Unary};

/// The operator and how tightly it binds.
pub(crate) fn binary_operator(sign: &str) -> Option<(Binary, u8)> {
    Some(match sign {
        "*" => (Binary::Mul, 10),
        "/" => (Binary::Div, 10),
        "%" => (Binary::Rem, 10),
        "+" => (Binary::Add, 9),
        "-" => (Binary::Sub, 9),
        "<<" => (Binary::Shl, 8),
        ">>" => (Binary::Shr, 8),
        "<" => (Binary::Lt, 7),
        "<=" => (Binary::Le, 7),
        ">" => (Binary::Gt, 7),
        ">=" => (Binary::Ge, 7),
        "==" => (Binary::Eq, 6),
        "!=" => (Binary::Ne, 6),
        "&" => (Binary::BitAnd, 5),
        "^" => (Binary::BitXor, 4),
        "|" => (Binary::BitOr, 3),
        "&&" => (Binary::And, 2),
        "||" => (Binary::Or, 1),
        _ => return None,
    })
}

pub(crate) fn unary_operator(sign: &str) -> Option<Unary> {
    Some(match sign {
        "+" => Unary::Plus,
        "-" => Unary::Negate,
        "!" => Unary::Not,
        "~" => Unary::Complement,
        "*" => Unary::Dereference,
        "&" => Unary::AddressOf,
        _ => return None,
    })
}
