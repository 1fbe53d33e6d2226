fn main() {
    println!("cargo::rerun-if-changed=stage.ld");
    println!("cargo::rustc-link-arg-bins=-T{}/stage.ld", env!("CARGO_MANIFEST_DIR"));
    for argument in
        ["-nostdlib", "-static", "-Wl,--no-pie,--oformat=binary,--build-id=none,-z,norelro"]
    {
        println!("cargo::rustc-link-arg-bins={argument}");
    }
}
