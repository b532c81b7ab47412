//! Commands that the user will paste.

/// One word of a command. Text from PVE or Kubernetes steers neither the shell nor the terminal.
pub fn quoted(word: &str) -> String {
    let word = word.replace(char::is_control, " ");
    // Only a NUL cannot be quoted, and none is left.
    shlex::try_quote(&word).map(String::from).unwrap_or_default()
}
