//! Label selectors and node selectors.

use std::cell::OnceCell;

use k8s_openapi::api::core::v1::NodeSelector;
use serde_json::Value;

use crate::{
    capi::{fields::Fields, interner::Interner},
    model::base::selector::{Requirement, Selector},
};

pub fn of_deployment(deployment: &Value) -> Selector {
    label_selector(Fields::new(deployment, None, &Interner::default(), &OnceCell::new()).at("spec.selector"))
}

pub fn label_selector(selector: Fields<'_>) -> Selector {
    let expression = |expression: Fields<'_>| {
        let values = expression.items("values").map(|value| value.text("")).collect();
        requirement(expression.str("key")?, expression.str("operator")?, values)
    };
    let equalities = selector.pairs("matchLabels").map(|(key, value)| equality(key, value));
    Selector(
        equalities
            .chain(selector.items("matchExpressions").filter_map(expression))
            .collect(),
    )
}

/// A Node must match one of them.
pub fn node_terms(selector: Option<&NodeSelector>) -> Vec<Selector> {
    let terms = selector
        .iter()
        .flat_map(|selector| &selector.node_selector_terms)
        .map(|term| {
            let expressions = term.match_expressions.iter().chain(&term.match_fields).flatten();
            let requirements = expressions.filter_map(|expression| {
                let values = expression.values.clone().unwrap_or_default();
                requirement(&expression.key, &expression.operator, values)
            });
            Selector(requirements.collect())
        });
    terms.collect()
}

pub fn equality(key: &str, value: &str) -> Requirement {
    Requirement {
        key: key.to_owned(),
        values: Some(vec![value.to_owned()]),
        negated: false,
    }
}

/// `Gt` and `Lt` name no Node and no host, and are left out.
fn requirement(key: &str, operator: &str, values: Vec<String>) -> Option<Requirement> {
    let (values, negated) = match operator {
        "In" => (Some(values), false),
        "NotIn" => (Some(values), true),
        "Exists" => (None, false),
        "DoesNotExist" => (None, true),
        _ => return None,
    };
    Some(Requirement {
        key: key.to_owned(),
        values,
        negated,
    })
}
