fn main() {
    println!("cargo::rerun-if-changed=defmt.ld");
    println!("cargo::rustc-link-arg-bins=-T{}/defmt.ld", env!("CARGO_MANIFEST_DIR"));
    for argument in ["-nostdlib", "-static-pie", "-Wl,--entry=enable_sse_and_start"] {
        println!("cargo::rustc-link-arg-bins={argument}");
    }
}
