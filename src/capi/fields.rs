//! Reads fields of a JSON object by path. An absent field is `None`; one of the wrong type is also noted as a fault.

use std::{cell::OnceCell, sync::Arc};

use jiff::Timestamp;
use serde_json::Value;

use super::interner::Interner;
use crate::model::base::{
    ids::{HostName, ObjectKey},
    labels::Labels,
};

#[derive(Clone, Copy)]
pub struct Fields<'a> {
    value: &'a Value,
    /// The object's own, in which its references to other objects are meant.
    namespace: Option<&'a Arc<str>>,
    names: &'a Interner<str>,
    fault: &'a OnceCell<String>,
}

impl<'a> Fields<'a> {
    pub fn new(
        value: &'a Value,
        namespace: Option<&'a Arc<str>>,
        names: &'a Interner<str>,
        fault: &'a OnceCell<String>,
    ) -> Self {
        Self {
            value,
            namespace,
            names,
            fault,
        }
    }

    /// Reads a document that was decoded from this object. Its faults are the object's.
    pub fn embedded(self, value: &'a Value) -> Self {
        Self { value, ..self }
    }

    /// Notes why the object cannot be trusted. The first reason is kept.
    pub fn fault(self, reason: String) {
        self.fault.get_or_init(|| reason);
    }

    /// The value at a dotted path. The empty path is this value.
    pub fn at(self, path: &str) -> Self {
        let mut value = self.value;
        for key in path.split('.').filter(|key| !key.is_empty()) {
            if !value.is_object() && !value.is_null() {
                self.fault(format!("{path} is not inside an object"));
            }
            value = &value[key];
        }
        Self { value, ..self }
    }

    pub fn value(self) -> &'a Value {
        self.value
    }

    pub fn has(self, path: &str) -> bool {
        !self.at(path).value.is_null()
    }

    pub fn read<T>(self, path: &str, expected: &str, convert: impl FnOnce(&'a Value) -> Option<T>) -> Option<T> {
        let value = self.at(path).value;
        if value.is_null() {
            return None;
        }
        let converted = convert(value);
        if converted.is_none() {
            self.fault(format!("{path} is not {expected}"));
        }
        converted
    }

    /// An empty string counts as absent, as it does in Go.
    pub fn str(self, path: &str) -> Option<&'a str> {
        self.read(path, "a string", Value::as_str)
            .filter(|text| !text.is_empty())
    }

    pub fn string(self, path: &str) -> Option<String> {
        self.str(path).map(String::from)
    }

    /// A string that other objects repeat.
    pub fn name(self, path: &str) -> Option<Arc<str>> {
        self.str(path).map(|name| self.names.get(name))
    }

    pub fn text(self, path: &str) -> String {
        self.string(path).unwrap_or_default()
    }

    /// The object of that name in this one's namespace.
    pub fn sibling(self, name: &str) -> ObjectKey {
        ObjectKey {
            namespace: self.namespace.cloned(),
            name: self.names.get(name),
        }
    }

    /// A field that names an object in this one's namespace.
    pub fn key(self, path: &str) -> Option<ObjectKey> {
        self.str(path).map(|name| self.sibling(name))
    }

    pub fn host(self, path: &str) -> Option<HostName> {
        self.name(path).map(HostName::from)
    }

    pub fn hosts(self, path: &str) -> Vec<HostName> {
        self.items(path).filter_map(|item| item.host("")).collect()
    }

    pub fn flag(self, path: &str) -> bool {
        self.read(path, "true or false", Value::as_bool).unwrap_or(false)
    }

    pub fn int(self, path: &str) -> Option<i64> {
        self.read(path, "a whole number", Value::as_i64)
    }

    /// A non-negative int32.
    pub fn count(self, path: &str) -> Option<u32> {
        self.read(path, "a whole number from 0 up", |value| {
            u32::try_from(i32::try_from(value.as_i64()?).ok()?).ok()
        })
    }

    /// A number for which 0 means unset.
    pub fn positive(self, path: &str) -> Option<u32> {
        self.count(path).filter(|count| *count > 0)
    }

    pub fn time(self, path: &str) -> Option<Timestamp> {
        self.read(path, "a time", |value| value.as_str()?.parse().ok())
    }

    pub fn items(self, path: &str) -> impl Iterator<Item = Self> + use<'a> {
        self.read(path, "a list", Value::as_array)
            .into_iter()
            .flatten()
            .map(move |value| Self { value, ..self })
    }

    pub fn strings(self, path: &str) -> Vec<String> {
        self.items(path).filter_map(|item| item.string("")).collect()
    }

    pub fn pairs(self, path: &str) -> impl Iterator<Item = (&'a str, &'a str)> + use<'a> {
        let entries = self.read(path, "a map", Value::as_object).into_iter().flatten();
        entries.filter_map(|(key, value)| Some((key.as_str(), value.as_str()?)))
    }

    pub fn map(self, path: &str) -> Labels {
        self.pairs(path)
            .map(|(key, value)| (key.to_owned(), value.to_owned()))
            .collect()
    }

    /// One entry of a map, whose key may hold dots.
    pub fn entry(self, path: &str, key: &str) -> Option<&'a str> {
        self.at(path).value[key].as_str()
    }

    /// The names of the field managers that own one of the object's annotations.
    pub fn managers_of_annotation(self, key: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        let field = format!("f:{key}");
        let owns_it = move |entry: &Self| !entry.value["fieldsV1"]["f:metadata"]["f:annotations"][&field].is_null();
        self.items("metadata.managedFields")
            .filter(owns_it)
            .filter_map(|entry| entry.str("manager"))
    }

    pub fn condition(self, kind: &str) -> Option<Self> {
        self.items("status.conditions")
            .find(|condition| condition.value["type"] == kind)
    }
}
