//! Rust's operators on expressions, so that long formulas stay readable. All are unsigned.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Rem, Shl, Shr, Sub};

use super::{BinaryOp, Expr, LocalId, Stmt};

impl From<u64> for Expr {
    fn from(value: u64) -> Self {
        Self::Const(value)
    }
}

impl From<LocalId> for Expr {
    fn from(local: LocalId) -> Self {
        Self::Local(local)
    }
}

impl From<&Self> for Expr {
    fn from(expr: &Self) -> Self {
        expr.clone()
    }
}

macro_rules! operators {
    ($($Trait:ident $method:ident $op:expr;)*) => {$(
        operators!(Expr, $Trait $method $op);
        operators!(&Expr, $Trait $method $op);
        operators!(LocalId, $Trait $method $op);
    )*};
    ($Left:ty, $Trait:ident $method:ident $op:expr) => {
        impl<T: Into<Expr>> $Trait<T> for $Left {
            type Output = Expr;

            fn $method(self, right: T) -> Expr {
                Expr::from(self).binary($op, right.into())
            }
        }
    };
}

operators! {
    Add add BinaryOp::Add;
    Sub sub BinaryOp::Sub;
    Mul mul BinaryOp::Mul;
    Div div BinaryOp::Div { signed: false };
    Rem rem BinaryOp::Rem { signed: false };
    BitAnd bitand BinaryOp::And;
    BitOr bitor BinaryOp::Or;
    BitXor bitxor BinaryOp::Xor;
    Shl shl BinaryOp::Shl;
    Shr shr BinaryOp::Shr { signed: false };
}

/// Unsigned comparisons of anything that stands for a word. Each gives 0 or 1.
pub trait Word: Into<Expr> {
    fn equals(self, other: impl Into<Expr>) -> Expr {
        self.into().binary(BinaryOp::Eq, other.into())
    }

    fn differs_from(self, other: impl Into<Expr>) -> Expr {
        self.into().binary(BinaryOp::Ne, other.into())
    }

    fn below(self, other: impl Into<Expr>) -> Expr {
        self.into().binary(BinaryOp::Lt { signed: false }, other.into())
    }

    fn at_most(self, other: impl Into<Expr>) -> Expr {
        self.into().binary(BinaryOp::Le { signed: false }, other.into())
    }

    /// The lesser of the two. Both may be evaluated twice.
    fn capped_at(self, most: impl Into<Expr>) -> Expr {
        let (own, most) = (self.into(), most.into());
        (&own).below(&most).select(own, most)
    }
}

impl<T: Into<Expr>> Word for T {}

impl LocalId {
    pub fn set(self, value: impl Into<Expr>) -> Stmt {
        Stmt::Set(self, value.into())
    }
}
