//! PVE's loosely typed JSON: numbers as strings or floats, booleans in four spellings.

use std::{borrow::Cow, collections::BTreeMap};

use serde::Deserialize;
use serde_json::{Number, Value, value::RawValue};

use crate::model::{
    base::{ids::HostName, units::Bytes},
    observed::pve::{ErrorKind, PveError},
};

pub fn unreadable(why: impl std::fmt::Display) -> PveError {
    PveError {
        kind: ErrorKind::Unreadable,
        message: format!("PVE's reply cannot be read: {why}"),
    }
}

#[derive(Deserialize)]
struct Reply<T> {
    data: T,
}

/// One JSON object of a reply. Most of a row's fields are of no use to us, so each is decoded only when asked for.
#[derive(Default, Deserialize)]
pub struct Row<'a>(#[serde(borrow)] BTreeMap<Text<'a>, &'a RawValue>);

/// A string that is copied only if it has an escape in it.
#[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

fn decode<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T, PveError> {
    // serde's message can quote the reply.
    serde_json::from_str(text)
        .map_err(|error| unreadable(format_args!("not the JSON expected, at column {}", error.column())))
}

pub fn object(body: &str) -> Result<Row<'_>, PveError> {
    decode(body).map(|reply: Reply<Row>| reply.data)
}

/// Decodes a list one row at a time, so that a large one is never held as a tree.
pub fn rows(body: &str) -> Result<impl Iterator<Item = Result<Row<'_>, PveError>>, PveError> {
    decode(body).map(|reply: Reply<Vec<&RawValue>>| reply.data.into_iter().map(|row| decode(row.get())))
}

pub fn number(value: &Value) -> Option<u64> {
    let float = || value.as_f64().or_else(|| value.as_str()?.trim().parse().ok());
    let whole = value.as_u64().or_else(|| value.as_str()?.trim().parse().ok());
    whole.or_else(|| {
        float()
            .filter(|float| (0.0..u64::MAX as f64).contains(float))
            .map(|float| float.ceil() as u64)
    })
}

fn truth(value: &Value) -> Option<bool> {
    match value {
        Value::Bool(flag) => Some(*flag),
        Value::String(text) if text.is_empty() => Some(false),
        _ => number(value).map(|number| number != 0),
    }
}

impl<'a> Row<'a> {
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(|Text(key)| &**key)
    }

    pub fn has(&self, key: &str) -> bool {
        self.raw(key).is_some()
    }

    fn raw(&self, key: &str) -> Option<&'a str> {
        // Among a dozen keys this is quicker than the map's own search, as most differ in length.
        let (_, value) = self.0.iter().find(|(Text(name), _)| name == key)?;
        Some(value.get())
    }

    /// `None` if the field is missing, or is not a `T`.
    pub fn get<T: Deserialize<'a>>(&self, key: &str) -> Option<T> {
        serde_json::from_str(self.raw(key)?).ok()
    }

    fn optional<T>(&self, key: &str, convert: impl Fn(&Value) -> Option<T>) -> Result<Option<T>, PveError> {
        let Some(raw) = self.raw(key).filter(|raw| *raw != "null") else {
            return Ok(None);
        };
        let value = serde_json::from_str(raw).ok().and_then(|value| convert(&value));
        value
            .map(Some)
            .ok_or_else(|| unreadable(format_args!("`{key}` has an unexpected value")))
    }

    pub fn size(&self, key: &str) -> Result<Option<Bytes>, PveError> {
        self.optional(key, |value| number(value).map(Bytes))
    }

    pub fn count(&self, key: &str) -> Result<Option<u32>, PveError> {
        self.optional(key, |value| number(value)?.try_into().ok())
    }

    pub fn flag(&self, key: &str) -> Result<bool, PveError> {
        Ok(self.optional(key, truth)?.unwrap_or(false))
    }

    /// Perl writes a name made of digits as a number.
    pub fn str(&self, key: &str) -> Option<Cow<'a, str>> {
        let raw = self.raw(key)?;
        match serde_json::from_str(raw) {
            Ok(Text(text)) => Some(text).filter(|text| !text.trim().is_empty()),
            Err(_) => Some(raw.parse::<Number>().ok()?.to_string().into()),
        }
    }

    pub fn text(&self, key: &str) -> Option<String> {
        self.str(key).map(Cow::into_owned)
    }

    pub fn host(&self) -> Option<HostName> {
        self.str("node").as_deref().map(HostName::from)
    }

    pub fn is(&self, key: &str, expected: &str) -> bool {
        self.get(key).is_some_and(|Text(text)| text == expected)
    }

    pub fn words(&self, key: &str) -> Vec<String> {
        let text = self.str(key).unwrap_or_default();
        text.split([';', ',', ' '])
            .filter(|word| !word.is_empty())
            .map(String::from)
            .collect()
    }

    pub fn has_word(&self, key: &str, expected: &str) -> bool {
        self.words(key).iter().any(|word| word == expected)
    }

    pub fn child(&self, key: &str) -> Self {
        self.get(key).unwrap_or_default()
    }

    /// Reads a field without which the row means nothing.
    pub fn need<T>(&self, key: &str, read: fn(&Self, &str) -> Result<Option<T>, PveError>) -> Result<T, PveError> {
        read(self, key)?.ok_or_else(|| unreadable(format_args!("`{key}` is missing")))
    }
}

/// One value of a string such as `local:disk-0,size=8G`.
pub fn property<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.split(',')
        .find_map(|part| part.trim().strip_prefix(key)?.strip_prefix('='))
}

/// The property that may be written without its key.
pub fn main_property<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    property(text, key).or_else(|| text.split(',').map(str::trim).find(|part| !part.contains('=')))
}
