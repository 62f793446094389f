//! The binary starts.

#[test]
fn the_binary_runs() {
    assert!(
        std::process::Command::new(env!("CARGO_BIN_EXE_tidemark"))
            .arg("--version")
            .status()
            .unwrap()
            .success()
    );
}
