//! Evaluates an expression. A scalar is interpreted by its use, so `"2"` equals `2`. A missing field is null.

use std::borrow::Cow;

use berth_api::quantity::Quantity;
use berth_config::input::parse_boolean;
use itertools::Itertools;
use serde_json::Value;

use super::{Expression, Function, Operator};
use crate::{Location, Segment, get_condition};

#[derive(Clone)]
pub struct Scope<'a> {
    pub root: &'a Value,
    pub base: Location,
    pub item: Location,
}

impl<'a> Scope<'a> {
    pub fn evaluate(&self, expression: &'a Expression) -> Result<Cow<'a, Value>, String> {
        Ok(match expression {
            Expression::Literal(value) => Cow::Borrowed(value),
            Expression::Root => Cow::Borrowed(self.root),
            Expression::Base => Cow::Borrowed(self.base.get_value(self.root)),
            Expression::Item => Cow::Borrowed(self.item.get_value(self.root)),
            Expression::Key => Cow::Owned(self.get_key()),
            Expression::Child(operands) => match self.evaluate(&operands[0])? {
                Cow::Borrowed(parent) if let Some(segment) = self.evaluate_segment(&operands[1])? => {
                    Cow::Borrowed(segment.select_child(parent))
                }
                // A computed value is a scalar.
                _ => Cow::Owned(Value::Null),
            },
            Expression::Not(operand) => Cow::Owned((!self.evaluate_condition(operand)?).into()),
            Expression::Conditional(operands) => self.evaluate(self.select_branch(operands)?)?,
            Expression::Binary(operator, operands) => {
                let left = self.evaluate(&operands[0])?;
                match operator {
                    Operator::Coalesce if left.is_null() => self.evaluate(&operands[1])?,
                    Operator::Coalesce => left,
                    _ => Cow::Owned(apply_operator(*operator, &left, &*self.evaluate(&operands[1])?)?),
                }
            }
            Expression::Call(function, arguments) => {
                let arguments: Vec<_> = arguments.iter().map(|argument| self.evaluate(argument)).try_collect()?;
                Cow::Owned(self.call_function(*function, &arguments)?)
            }
        })
    }

    pub fn evaluate_condition(&self, expression: &'a Expression) -> Result<bool, String> {
        Ok(is_true(&*self.evaluate(expression)?))
    }

    /// Returns the location that `path` names, which may have no value. Returns `None` if an index is null.
    pub fn locate(&self, path: &'a Expression) -> Result<Option<Location>, String> {
        Ok(match path {
            Expression::Root => Some(Location::default()),
            Expression::Base => Some(self.base.clone()),
            Expression::Item => Some(self.item.clone()),
            Expression::Child(operands) => {
                let (parent, segment) = (self.locate(&operands[0])?, self.evaluate_segment(&operands[1])?);
                parent.zip(segment).map(|(parent, segment)| parent.join(segment))
            }
            Expression::Binary(Operator::Coalesce, operands) => {
                self.locate(&operands[usize::from(self.evaluate(&operands[0])?.is_null())])?
            }
            Expression::Conditional(operands) => self.locate(self.select_branch(operands)?)?,
            _ => None,
        })
    }

    fn select_branch(&self, [condition, if_true, if_false]: &'a [Expression; 3]) -> Result<&'a Expression, String> {
        Ok(if self.evaluate_condition(condition)? { if_true } else { if_false })
    }

    pub fn get_key(&self) -> Value {
        match self.item.0.last() {
            Some(Segment::Field(name)) => name.as_str().into(),
            Some(Segment::Index(index)) => (*index).into(),
            None => Value::Null,
        }
    }

    fn evaluate_segment(&self, expression: &'a Expression) -> Result<Option<Segment>, String> {
        Ok(match &*self.evaluate(expression)? {
            Value::String(name) => Some(Segment::Field(name.clone())),
            index => index.as_u64().map(|index| Segment::Index(index as usize)),
        })
    }

    fn call_function(&self, function: Function, arguments: &[Cow<Value>]) -> Result<Value, String> {
        let first = &*arguments[0];
        let parse_all = || arguments.iter().map(|it| parse_number(it)).flatten_ok().collect::<Result<Vec<_>, _>>();
        Ok(match function {
            Function::Min => format_number(parse_all()?.into_iter().min()),
            Function::Max => format_number(parse_all()?.into_iter().max()),
            Function::Floor => format_number(parse_number(first)?.map(|it| Quantity::from_units(it.milli() / 1000))),
            Function::Sum => {
                let field = format_scalar(&arguments[1]).unwrap_or_default();
                let items = first.as_array().into_iter().flatten();
                let mut numbers = items.map(|item| parse_number(&item[&field])).flatten_ok();
                format_number(Some(numbers.fold_ok(Quantity::ZERO, |sum, number| sum + number)?))
            }
            Function::Concat => arguments.iter().map(|it| format_scalar(it)).collect::<Option<String>>().into(),
            Function::Lower => format_scalar(first).map(|text| text.to_lowercase()).into(),
            Function::Condition => {
                let condition_type = format_scalar(first).unwrap_or_default();
                (get_condition(&self.root["status"], &[&condition_type]) == Some(true)).into()
            }
            Function::JvmMebibytes => format_number(format_scalar(first).as_deref().map(parse_jvm_size).transpose()?),
        })
    }
}

/// Arithmetic on null yields null. An ordering treats it as zero, since a status omits the counts that are zero.
fn apply_operator(operator: Operator, left: &Value, right: &Value) -> Result<Value, String> {
    let compute = |operation: fn(Quantity, Quantity) -> Quantity| {
        Ok(format_number(parse_number(left)?.zip(parse_number(right)?).map(|(left, right)| operation(left, right))))
    };
    let compare =
        || Ok::<_, String>(parse_number(left)?.unwrap_or_default().cmp(&parse_number(right)?.unwrap_or_default()));
    let is_equal = || match (format_scalar(left), format_scalar(right)) {
        (None, None) => left == right,
        (left, right) => left == right,
    };
    Ok(Value::Bool(match operator {
        Operator::Add => return compute(|left, right| left + right),
        Operator::Subtract => return compute(|left, right| left - right),
        Operator::Multiply => return compute(multiply),
        Operator::Or | Operator::Coalesce => is_true(left) || is_true(right),
        Operator::And => is_true(left) && is_true(right),
        Operator::Equal => is_equal(),
        Operator::NotEqual => !is_equal(),
        Operator::Greater => compare()?.is_gt(),
        Operator::GreaterOrEqual => compare()?.is_ge(),
        Operator::Less => compare()?.is_lt(),
        Operator::LessOrEqual => compare()?.is_le(),
    }))
}

fn multiply(left: Quantity, right: Quantity) -> Quantity {
    Quantity::from_milli((u128::from(left.milli()) * u128::from(right.milli()) / 1000).try_into().unwrap_or(u64::MAX))
}

/// Null and false are false, also as text. Every other value is true.
fn is_true(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(value) => *value,
        Value::String(text) => parse_boolean(text).unwrap_or(true),
        _ => true,
    }
}

/// Returns `None` for null, a list and a map.
pub fn format_scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Bool(_) | Value::Number(_) => Some(value.to_string()),
        _ => None,
    }
}

/// Returns `None` for null.
pub fn parse_number(value: &Value) -> Result<Option<Quantity>, String> {
    match format_scalar(value) {
        Some(text) => text.parse().map(Some).map_err(|error| format!("{error}")),
        None if value.is_null() => Ok(None),
        None => Err("expected a number, found a list or a map".into()),
    }
}

/// Formats `number` as a decimal, which is a valid quantity.
fn format_number(number: Option<Quantity>) -> Value {
    let format_decimal = |milli: u64| match milli % 1000 {
        0 => (milli / 1000).to_string(),
        fraction => format!("{}.{fraction:03}", milli / 1000),
    };
    number.map(|number| format_decimal(number.milli())).into()
}

/// Returns the MiB of a size such as `512m` or `2GB`, whose units are binary. A bare number is in MiB.
fn parse_jvm_size(text: &str) -> Result<Quantity, String> {
    let lowercase = text.trim().to_lowercase();
    let digits = lowercase.trim_end_matches(char::is_alphabetic);
    let shift = match lowercase[digits.len()..].replace("ib", "b").as_str() {
        "b" => Some(0),
        "k" | "kb" => Some(10),
        "" | "m" | "mb" => Some(20),
        "g" | "gb" => Some(30),
        "t" | "tb" => Some(40),
        _ => None,
    };
    let size = digits.parse::<u64>().ok().zip(shift).map(|(count, shift)| count.saturating_mul(1 << shift) >> 20);
    size.map(Quantity::from_units).ok_or_else(|| format!("{text:?} is not a JVM size such as 512m or 2g"))
}
