//! A kernel that GRUB starts, from an ISO or from a disk.

use super::support::*;
use crate::common::{Folder, finish};
use std::fs;
use std::process::Command;

const MENU: &str = "multiboot /kernel\nboot\n";

#[test]
fn an_overflow_is_named_on_a_new_stack_an_adopted_one_and_one_without_a_guard() {
    let kernel = format!("{}/multiboot", build("multiboot", "dev", FRAME_POINTERS));
    let folder = Folder::new();
    fs::create_dir_all(folder.join("root/boot/grub")).unwrap();
    folder.write("root/boot/grub/grub.cfg", MENU);
    fs::copy(&kernel, folder.join("root/kernel")).unwrap();
    let iso = folder.join("grüb, the.iso");
    let mut make = Command::new("grub-mkrescue");
    make.args(["--install-modules=multiboot normal", "--fonts=", "--locales=", "--themes="]);
    finish(make.args(["-o", &iso, &folder.join("root")])).exits(0);

    for (word, name, bytes) in [("move", "main", 32 << 10), ("stay", "adopted", 60 << 10)] {
        let json = judged(boot(&["--json", "--image", &iso, &kernel, word], b""), "overflow");
        assert_eq!(json["stacks"][0]["name"], name);
        assert_eq!(json["stacks"][0]["bytes"], bytes);
        let found = functions(&json);
        assert!(found[0] == "recurse" && found.ends_with(&["main", "_start"]), "{json:#}");
    }
    let json = judged(boot(&["--json", "--image", &iso, &kernel, "unguarded"], b""), "overflow");
    assert_has(&json, "summary", "overwrote the page tables");
    assert_eq!(functions(&json), ["recurse", "main", "_start"]);
    boot(&[&kernel], b"").exits(2).says(&["not built for bootloader 0.11", "--image"]);
}

/// A raw disk with GRUB in its first MiB, and `kernel` in its second.
fn make_grub_disk(kernel: &str) -> Vec<u8> {
    let directory = Folder::new();
    finish(Command::new("strip").args(["-o", &directory.join("kernel"), kernel])).exits(0);
    directory.write("menu", "multiboot (hd0)2048+2048\nboot\n");
    let mut make = Command::new("grub-mkimage");
    make.current_dir(directory.path()).args(["-O", "i386-pc", "-o", "core", "-c", "menu"]);
    finish(make.args(["-p", "(hd0)", "biosdisk", "multiboot"])).exits(0);
    let grub = ["/usr/lib/grub/i386-pc/boot.img", &directory.join("core")];
    let mut disk = grub.map(|path| fs::read(path).unwrap()).concat();
    disk.resize(1 << 20, 0);
    disk.extend(fs::read(directory.join("kernel")).unwrap());
    disk.resize(2 << 20, 0);
    disk
}

#[test]
fn a_disk_image_boots_unchanged_and_one_of_another_build_gets_no_names() {
    let kernel = format!("{}/multiboot", build("multiboot", "dev", FRAME_POINTERS));
    let directory = Folder::new();
    let disk = make_grub_disk(&kernel);
    let image = directory.write("a:b, é.img", &disk);

    let json = judged(boot(&["--json", "--image", &image, &kernel, "unguarded"], b""), "overflow");
    assert_eq!(functions(&json), ["recurse", "main", "_start"]);
    assert!(fs::read(&image).unwrap() == disk);
    let other_build = boot(&["--json", "--image", &image, &stock(), "unguarded"], b"");
    let other_build = judged(other_build, "triple-fault");
    assert_has(&other_build, "details", "another build");
    assert!(frames(&other_build).is_empty());
}

#[test]
fn five_level_paging_works_in_the_monitor_and_on_the_host() {
    let kernel = format!("{}/multiboot", build("multiboot", "dev", FRAME_POINTERS));
    let directory = Folder::new();
    let image = directory.write("disk", make_grub_disk(&kernel));
    for (word, expected_summary) in [
        ("high-fault-stack", "stack \\\"adopted\\\" (60 KiB) ran into its guard page"),
        ("unguarded", "overwrote the page tables"),
    ] {
        let arguments = ["--json", "--qemu=-cpu qemu64,+la57", "--image", &image, &kernel, word];
        let json = judged(boot(&arguments, b""), "overflow");
        assert_has(&json, "summary", expected_summary);
        assert_eq!(functions(&json), ["recurse", "main", "_start"]);
    }
}
