//! Files that are filled in later: by cloud-init with Jinja, and before that by Cluster API with Go's templates.
//!
//! We cannot know the values. So each expression becomes one word that is valid YAML, but no label, taint or number.

use std::sync::LazyLock;

use regex_lite::{Captures, Regex};

const UNKNOWN: &str = "(unknown)";

/// With a condition or a loop we could not even tell which lines the file will have.
const HAS_LOGIC: &str = "has a condition or a loop, which the provider does not evaluate";

const GO_KEYWORDS: [&str; 6] = ["if", "range", "with", "define", "template", "block"];

pub fn mask_jinja(text: &str) -> Result<String, &'static str> {
    static EXPRESSION: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new(r"\{\{[^{}]*\}\}").ok());
    if text.contains("{%") && text.contains("%}") {
        return Err(HAS_LOGIC);
    }
    Ok(match &*EXPRESSION {
        Some(expression) => expression.replace_all(text, UNKNOWN).into_owned(),
        None => text.to_owned(),
    })
}

/// For a file with `contentFormat: Template`.
pub fn mask_go(text: &str) -> Result<String, &'static str> {
    // Braces inside a string do not end an action, and quoting is how such a file passes Jinja on. A dash beside the
    // braces takes the white space on that side away.
    const ACTION_PATTERN: &str =
        r#"(?s)(?:\s*\{\{-\s|\{\{)\s*(/\*.*?\*/|(?:"(?:\\.|[^"\\])*"|`[^`]*`|[^"`])*?)(?:\s+-\}\}\s*|\s*\}\})"#;
    static ACTION: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new(ACTION_PATTERN).ok());
    let Some(action) = &*ACTION else {
        return Ok(text.to_owned());
    };
    let mut has_logic = false;
    let masked = action.replace_all(text, |found: &Captures<'_>| {
        let body = &found[1];
        has_logic |= body
            .split_whitespace()
            .next()
            .is_some_and(|word| GO_KEYWORDS.contains(&word));
        let prints_nothing = body.starts_with("/*") || (body.starts_with('$') && body.contains(":="));
        if prints_nothing { "" } else { UNKNOWN }
    });
    if has_logic {
        Err(HAS_LOGIC)
    } else {
        Ok(masked.into_owned())
    }
}
