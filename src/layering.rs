//! Holds every module, and every stage of the model, to importing only what lies below it.

use std::{fs, path::Path};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// What each module may import. No adapter knows of another.
const MODULES: &[(&str, &[&str])] = &[
    ("model", &[]),
    ("ports", &["model"]),
    ("capi", &["model", "ports"]),
    ("pve", &["model", "ports"]),
    ("scaler", &["model", "ports", "capi", "pve"]),
    ("telemetry", &["model", "ports"]),
    ("grpc", &["model", "ports", "scaler"]),
    ("app", &["model", "ports", "capi", "pve", "scaler", "telemetry", "grpc"]),
    ("cli", &["model", "ports", "capi", "pve", "grpc", "app", "lab"]),
    // The lab is the judge, so it shares nothing with the provider but the generated messages.
    ("lab", &["grpc::proto"]),
];

const STAGES: &[&str] = &[
    "base", "observed", "resolve", "capacity", "groups", "snapshot", "plan", "views",
];

/// What would make the model impure.
const NOT_IN_THE_MODEL: &[&str] = &[
    "tokio",
    "kube",
    "tonic",
    "reqwest",
    "tracing",
    "fastrand",
    "std::fs",
    "std::env",
    "std::net",
    "std::time::Instant",
    "std::time::SystemTime",
    "Timestamp::now",
    "jiff::Timestamp::now",
];

type ItemPath = Vec<String>;

/// Every path with a `::` in it, with `use` trees spread out, and `super` and `self` resolved against `module`.
fn paths_in(tokens: TokenStream, prefix: &[String], module: &[String], found: &mut Vec<ItemPath>) {
    let tokens = Vec::from_iter(tokens);
    let is_colon = |index: usize| matches!(tokens.get(index), Some(TokenTree::Punct(punct)) if punct.as_char() == ':');
    let mut path = prefix.to_vec();
    for (index, token) in tokens.iter().enumerate() {
        let follows_separator = index >= 2 && is_colon(index - 1) && is_colon(index - 2);
        let is_as = |index: usize| matches!(&tokens[index], TokenTree::Ident(word) if word == "as");
        let renames_an_import = !prefix.is_empty() && (is_as(index) || is_as(index.saturating_sub(1)));
        match token {
            TokenTree::Ident(_) if renames_an_import => {}
            TokenTree::Ident(name) => {
                if !follows_separator {
                    path = prefix.to_vec();
                }
                path.push(name.to_string());
                let goes_on = is_colon(index + 1) && is_colon(index + 2);
                if !goes_on && path.len() > 1 {
                    found.push(absolute(&path, module));
                }
            }
            TokenTree::Punct(punct) if punct.as_char() == '*' && follows_separator => {
                found.push(absolute(&path, module))
            }
            TokenTree::Group(group) if follows_separator && group.delimiter() == Delimiter::Brace => {
                paths_in(group.stream(), &path, module, found);
            }
            TokenTree::Group(group) => {
                let mut inner = module.to_vec();
                if index >= 2 && tokens[index - 2].to_string() == "mod" {
                    inner.push(tokens[index - 1].to_string());
                }
                paths_in(group.stream(), &[], &inner, found);
            }
            _ => {}
        }
    }
}

fn absolute(path: &[String], module: &[String]) -> ItemPath {
    if !matches!(path[0].as_str(), "super" | "self") {
        return path.to_vec();
    }
    let mut resolved = [&["crate".to_owned()], module].concat();
    for segment in path.iter().filter(|segment| *segment != "self") {
        if segment == "super" {
            resolved.pop();
        } else {
            resolved.push(segment.clone());
        }
    }
    resolved
}

fn starts_with(path: &[String], prefix: &str) -> bool {
    format!("{}::", path.join("::")).starts_with(&format!("{prefix}::"))
}

fn is_allowed(module: &[String], path: &[String]) -> bool {
    let top = module[0].as_str();
    let (_, may_import) = MODULES
        .iter()
        .find(|(name, _)| *name == top)
        .unwrap_or_else(|| panic!("add {top} to MODULES"));
    let Some(("crate", inside)) = path.split_first().map(|(first, rest)| (first.as_str(), rest)) else {
        return top != "model" || !NOT_IN_THE_MODEL.iter().any(|banned| starts_with(path, banned));
    };
    if !starts_with(inside, top) {
        return may_import.iter().any(|allowed| starts_with(inside, allowed));
    }
    if top != "model" {
        return true;
    }
    let stage = |path: &[String]| {
        STAGES
            .iter()
            .position(|stage| path.get(1).is_some_and(|name| name == stage))
    };
    stage(inside)
        .zip(stage(module))
        .is_some_and(|(imported, importing)| imported <= importing)
}

/// `file` is relative to `src`.
fn violations(file: &str, source: &str) -> Vec<String> {
    let module: ItemPath = file.trim_end_matches(".rs").split('/').map(String::from).collect();
    let mut paths = Vec::new();
    paths_in(source.parse().unwrap(), &[], &module, &mut paths);
    paths.retain(|path| !is_allowed(&module, path));
    paths
        .iter()
        .map(|path| format!("{file} uses {}", path.join("::")))
        .collect()
}

fn files_under(path: &Path) -> Vec<String> {
    if !path.is_dir() {
        return vec![path.strip_prefix("src").unwrap().to_str().unwrap().to_owned()];
    }
    fs::read_dir(path)
        .unwrap()
        .flat_map(|entry| files_under(&entry.unwrap().path()))
        .collect()
}

#[test]
fn no_import_runs_upward() {
    let is_exempt = |file: &str| {
        let is_test = file
            .split(['/', '.'])
            .any(|part| matches!(part, "tests" | "simulation" | "layering"));
        is_test || matches!(file, "lib.rs" | "main.rs")
    };
    let mut files = files_under(Path::new("src"));
    files.retain(|file| file.ends_with(".rs") && !is_exempt(file));
    assert!(
        files.iter().any(|file| file == "model/snapshot.rs"),
        "the sources were not found"
    );

    let read = |file| fs::read_to_string(Path::new("src").join(file)).unwrap();
    let found = Vec::from_iter(files.iter().flat_map(|file| violations(file, &read(file))));
    assert_eq!(found, [""; 0]);
}

#[test]
fn an_upward_import_is_found_however_it_is_written() {
    let ledger = "model/capacity/ledger.rs";
    for (file, source, expected) in [
        ("pve/client.rs", "use crate::{capi::Api, model::base};", 1),
        ("pve/client.rs", "use crate::{\n    model::base,\n    capi,\n};", 1),
        ("pve/client.rs", "use super::super::capi::*;", 1),
        ("pve/client.rs", "use crate::*;", 1),
        ("pve/client.rs", "fn f() { vec![crate::grpc::serve()]; }", 1),
        (
            "pve/client.rs",
            "use super::tls; // crate::capi::Api\nconst A: &str = \"crate::capi\";",
            0,
        ),
        ("lab/kube.rs", "use crate::{grpc::proto, model::base::units::Bytes};", 1),
        (
            ledger,
            "use crate::model::{base::units, groups::{holds::Hold, member::Member as M}};",
            2,
        ),
        (ledger, "use super::super::snapshot::Snapshot;", 1),
        (ledger, "use super::{super::resolve::links, budget};", 0),
        (ledger, "mod inner { use super::super::budget; }", 0),
        (ledger, "use crate::model;", 1),
        (ledger, "use crate::ports::Clock;", 1),
        (ledger, "use std::{fs, time::Duration}; fn f() { Timestamp::now(); }", 2),
    ] {
        assert_eq!(violations(file, source).len(), expected, "{source}");
    }
}
