//! The scripts that `completions` prints.

use super::*;

#[test]
fn every_shell_is_told_of_commands_and_flags() {
    let shell = Shell::new();
    for name in ["bash", "zsh", "fish", "elvish", "powershell"] {
        let script = shell.text(0, &format!("completions {name}"));
        assert_has(&script, "checksum");
        assert_has(&script, "max-shard-size");
    }
    assert_has(&shell.error("completions csh"), "bash");
}

#[cfg(target_os = "linux")]
#[test]
fn bash_completes_a_command_and_a_flag() {
    const PRESS_TAB: &str = r#"
        source ./completions.bash
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        _tensorfile "$1" "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
        echo "${COMPREPLY[*]}"
    "#;
    let shell = Shell::new();
    fs::write(shell.path("completions.bash"), shell.bytes("completions bash")).unwrap();
    for (typed, offered) in [("conv", "convert\n"), ("convert a b --max-sh", "--max-shard-size\n")]
    {
        let mut bash = Command::new("bash");
        bash.current_dir(shell.path(".")).args(["-c", PRESS_TAB, "bash", "tensorfile"]);
        let output = bash.args(typed.split(' ')).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout), offered, "{output:?}");
    }
}
