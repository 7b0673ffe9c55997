//! Parses an expression by precedence climbing.

use std::str::FromStr;

use serde_json::Value;

use super::{Expression, Function, Operator};

/// Bounds the depth of recursion, in parsing and in evaluation.
const MAX_TOKENS: usize = 256;
const TOP_LEVEL_FIELDS: [&str; 3] = ["metadata", "spec", "status"];

impl FromStr for Expression {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parser = Parser { reversed_tokens: split_tokens(text)?.into_iter().rev().collect() };
        let expression = parser.parse_conditional()?;
        parser.reversed_tokens.pop().map_or(Ok(expression), |token| Err(format!("unexpected {token:?}")))
    }
}

fn split_tokens(text: &str) -> Result<Vec<&str>, String> {
    let (mut tokens, mut remaining) = (Vec::new(), text.trim_start());
    while let Some(first) = remaining.chars().next() {
        let is_in_word = |it: char| it.is_ascii_alphanumeric() || it == '_' || it == '.' && first.is_ascii_digit();
        let length = match first {
            '\'' | '"' => remaining[1..].find(first).ok_or("a string has no closing quote")? + 2,
            _ if is_in_word(first) => remaining.find(|it| !is_in_word(it)).unwrap_or(remaining.len()),
            _ if remaining.get(..2).is_some_and(|pair| pair.parse::<Operator>().is_ok()) => 2,
            _ => first.len_utf8(),
        };
        if tokens.len() == MAX_TOKENS {
            return Err(format!("the expression has more than {MAX_TOKENS} tokens"));
        }
        tokens.push(&remaining[..length]);
        remaining = remaining[length..].trim_start();
    }
    Ok(tokens)
}

fn get_precedence(operator: Operator) -> u8 {
    match operator {
        Operator::Or => 1,
        Operator::And => 2,
        Operator::Coalesce => 4,
        Operator::Add | Operator::Subtract => 5,
        Operator::Multiply => 6,
        _ => 3,
    }
}

fn build_field(parent: Expression, name: &str) -> Expression {
    Expression::Child([parent, Expression::Literal(name.into())].into())
}

struct Parser<'a> {
    reversed_tokens: Vec<&'a str>,
}

impl Parser<'_> {
    fn accept_token(&mut self, expected: &str) -> bool {
        self.reversed_tokens.pop_if(|token| *token == expected).is_some()
    }

    fn expect_token(&mut self, expected: &str) -> Result<(), String> {
        if self.accept_token(expected) { Ok(()) } else { Err(format!("expected {expected:?}")) }
    }

    fn parse_conditional(&mut self) -> Result<Expression, String> {
        let condition = self.parse_binary(0)?;
        if !self.accept_token("?") {
            return Ok(condition);
        }
        let if_true = self.parse_conditional()?;
        self.expect_token(":")?;
        Ok(Expression::Conditional([condition, if_true, self.parse_conditional()?].into()))
    }

    /// Consumes the operators whose precedence is above `outer_precedence`.
    fn parse_binary(&mut self, outer_precedence: u8) -> Result<Expression, String> {
        let mut left = self.parse_unary()?;
        while let Some(operator) = self.reversed_tokens.last().and_then(|token| token.parse().ok())
            && get_precedence(operator) > outer_precedence
        {
            self.reversed_tokens.pop();
            left = Expression::Binary(operator, [left, self.parse_binary(get_precedence(operator))?].into());
        }
        Ok(left)
    }

    fn parse_unary(&mut self) -> Result<Expression, String> {
        if self.accept_token("!") {
            return Ok(Expression::Not(self.parse_unary()?.into()));
        }
        let mut expression = self.parse_primary()?;
        loop {
            if self.accept_token(".") {
                let name = self.reversed_tokens.pop_if(|token| token.starts_with(char::is_alphabetic));
                expression = build_field(expression, name.ok_or("expected the name of a field after the dot")?);
            } else if self.accept_token("[") {
                expression = Expression::Child([expression, self.parse_conditional()?].into());
                self.expect_token("]")?;
            } else {
                return Ok(expression);
            }
        }
    }

    fn parse_primary(&mut self) -> Result<Expression, String> {
        let token = self.reversed_tokens.pop().ok_or("the expression is incomplete")?;
        Ok(match token {
            "(" => {
                let inner = self.parse_conditional()?;
                self.expect_token(")")?;
                inner
            }
            "base" => Expression::Base,
            "item" => Expression::Item,
            "key" => Expression::Key,
            _ if TOP_LEVEL_FIELDS.contains(&token) => build_field(Expression::Root, token),
            _ if token.starts_with(['\'', '"']) => Expression::Literal(token[1..token.len() - 1].into()),
            _ => match (token.parse::<Value>(), token.parse()) {
                (Ok(literal), _) => Expression::Literal(literal),
                (_, Ok(function)) => self.parse_call(token, function)?,
                _ => {
                    return Err(format!(
                        "unexpected {token:?}; a path starts with spec, status, metadata, base or item"
                    ));
                }
            },
        })
    }

    fn parse_call(&mut self, name: &str, function: Function) -> Result<Expression, String> {
        self.expect_token("(")?;
        let mut arguments = vec![self.parse_conditional()?];
        while self.accept_token(",") {
            arguments.push(self.parse_conditional()?);
        }
        self.expect_token(")")?;
        match (function, arguments.len()) {
            (Function::Min | Function::Max | Function::Concat, _) | (Function::Sum, 2) => {}
            (Function::Sum, _) => return Err(format!("{name} takes a list and the name of a field")),
            (_, 1) => {}
            _ => return Err(format!("{name} takes one argument")),
        }
        Ok(Expression::Call(function, arguments))
    }
}
