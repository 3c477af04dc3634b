//! Builds this crate a second time, as `libkernels.so`, because maturin cannot put a binary and a
//! cdylib in one wheel. `pyproject.toml` ships the file from `OUT_DIR`.

use std::{env, path::Path, process::Command};

fn main() {
    println!("cargo::rerun-if-changed=src");
    let variable = |name| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));
    // Only release builds go into a wheel; lints and unit tests need not wait for this.
    if variable("PROFILE") != "release" {
        return;
    }
    let mut rustc = Command::new(variable("RUSTC"));
    rustc
        .args(["src/lib.rs", "--crate-name=kernels", "--crate-type=cdylib", "--edition=2024"])
        .args(["-Copt-level=3", "-Cpanic=abort", "-Cstrip=debuginfo", "-Ccodegen-units=4"])
        .args(["--target", &variable("TARGET"), "-o"])
        .arg(Path::new(&variable("OUT_DIR")).join("libkernels.so"));
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    assert!(rustc.status().expect("rustc runs").success(), "rustc could not build libkernels.so");
}
