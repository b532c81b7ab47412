//! The YAML documents that a bootstrap template embeds as text, and patches to them.

use json_patch::{AddOperation, PatchOperation};
use serde::Deserialize;
use serde_json::Value;
use serde_saphyr::{DuplicateKeyPolicy, Options};

/// Bounds what aliases can expand to.
const MAX_ALIAS_EVENTS: usize = 10_000;
/// Far deeper than any of our settings. It bounds how deep a run of patches can nest a document.
const MAX_PATH_DEPTH: usize = 16;

/// `None` if it is not YAML. The parser's own error is dropped, because it may quote the text.
pub fn documents(text: &str) -> Option<Vec<Value>> {
    let mut options = Options::default();
    options.alias_limits.max_total_replayed_events = MAX_ALIAS_EVENTS;
    options.duplicate_keys = DuplicateKeyPolicy::LastWins;
    // A label's value may be `yes`.
    options.strict_booleans = true;
    serde_saphyr::from_multiple_with_options(text, options).ok()
}

/// Go reads any scalar into a string, so `200` serves where `"200"` is meant.
pub fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

/// The entries of a list of scalars, or one scalar by itself.
pub fn scalars(value: &Value) -> Vec<String> {
    match value {
        Value::Array(entries) => entries.iter().filter_map(scalar).collect(),
        single => Vec::from_iter(scalar(single)),
    }
}

/// Applies one operation of a JSON patch, and returns whether it could.
///
/// We see only part of the document that it was written for. So a `replace` may name a field that we lack, and adds it.
pub fn apply_operation(document: &mut Value, operation: &Value) -> bool {
    let Ok(operation) = PatchOperation::deserialize(operation) else {
        return false;
    };
    if operation.path().count() > MAX_PATH_DEPTH {
        return false;
    }
    let mut apply = |operation| json_patch::patch(document, &[operation]).is_ok();
    match operation.clone() {
        PatchOperation::Replace(replace) => {
            let add = AddOperation {
                path: replace.path,
                value: replace.value,
            };
            apply(operation) || apply(PatchOperation::Add(add))
        }
        // Their source is likely to be in the part that we lack, and each copy could double the document.
        PatchOperation::Copy(_) | PatchOperation::Move(_) => false,
        _ => apply(operation),
    }
}
