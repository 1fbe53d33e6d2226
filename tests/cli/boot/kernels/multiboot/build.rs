fn main() {
    // GRUB applies no relocations.
    println!("cargo::rustc-link-arg=--no-pie");
    println!("cargo::rustc-link-arg=--image-base=0x100000");
}
