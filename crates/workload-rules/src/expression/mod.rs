//! The expressions of a rule: paths into a manifest, with arithmetic on quantities, comparisons and a few functions.

mod evaluation;
mod parser;

use serde_json::Value;

pub use self::evaluation::{Scope, format_scalar, parse_number};

#[derive(Debug)]
pub enum Expression {
    Literal(Value),
    /// The manifest.
    Root,
    Base,
    Item,
    /// The key or index of `item`.
    Key,
    /// A parent, and the name or index of its child.
    Child(Box<[Expression; 2]>),
    Not(Box<Expression>),
    Binary(Operator, Box<[Expression; 2]>),
    /// A condition, and the results if it is true and false.
    Conditional(Box<[Expression; 3]>),
    Call(Function, Vec<Expression>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString)]
pub enum Operator {
    #[strum(serialize = "||")]
    Or,
    #[strum(serialize = "&&")]
    And,
    #[strum(serialize = "==")]
    Equal,
    #[strum(serialize = "!=")]
    NotEqual,
    #[strum(serialize = ">")]
    Greater,
    #[strum(serialize = ">=")]
    GreaterOrEqual,
    #[strum(serialize = "<")]
    Less,
    #[strum(serialize = "<=")]
    LessOrEqual,
    #[strum(serialize = "??")]
    Coalesce,
    #[strum(serialize = "+")]
    Add,
    #[strum(serialize = "-")]
    Subtract,
    #[strum(serialize = "*")]
    Multiply,
}

#[derive(Clone, Copy, Debug, strum::EnumString)]
#[strum(serialize_all = "camelCase")]
pub enum Function {
    Min,
    Max,
    Floor,
    Sum,
    Concat,
    Lower,
    Condition,
    JvmMebibytes,
}

impl Expression {
    /// Whether it names a location in the manifest, or under some condition none.
    pub fn is_path(&self) -> bool {
        match self {
            Self::Root | Self::Base | Self::Item => true,
            Self::Child(operands) => operands[0].is_path(),
            Self::Binary(Operator::Coalesce, operands) => operands.iter().all(Self::is_path),
            Self::Conditional(operands) => {
                operands[1..].iter().all(|branch| branch.is_path() || matches!(branch, Self::Literal(Value::Null)))
            }
            _ => false,
        }
    }
}
