//! Builds the CPU kernels as a C library in `OUT_DIR`, from where maturin adds it to the wheel.
//!
//! maturin packs either a binary or an extension module. The launcher is the binary, so the kernels
//! ride along as a plain shared library that the shard opens with `ctypes`.

use std::{env, error::Error, fs, path::PathBuf, process::Command};

const LIBRARY: &str = "libshardline_kernels.so";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=../server/kernels");
    // Wheels are release builds; lints and unit tests have no use for the library.
    if env::var("PROFILE")? != "release" {
        return Ok(());
    }
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let target = env::var("TARGET")?;
    let status = Command::new(env::var("CARGO")?)
        .args(["build", "--release", "--manifest-path", "../server/kernels/Cargo.toml"])
        .args(["--target", &target, "--target-dir"])
        .arg(out.join("kernels"))
        .status()?;
    if !status.success() {
        return Err("the CPU kernels did not build".into());
    }
    let built = out.join("kernels").join(target).join("release").join(LIBRARY);
    fs::copy(built, out.join(LIBRARY))?;
    Ok(())
}
