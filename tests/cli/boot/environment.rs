//! What the boot stage gives a `bootloader_api` kernel. The expected CPU state and video modes are
//! those of a boot from the disk images of `bootloader` 0.11.15.

use super::support::*;
use crate::common::Folder;
use std::collections::HashMap;

const MIB: u64 = 1 << 20;

/// The lines that the kernel `environment` prints, by their first word.
fn get_environment(options: &[&str]) -> HashMap<String, String> {
    let kernel = get_stock_program("environment");
    let json = judged(boot(&[&["--json"], options, &[&kernel]].concat(), b""), "pass");
    // OVMF's escape sequences end with no line break.
    let output = json["output"].as_str().unwrap();
    let lines = output[output.find("control ").unwrap()..].lines();
    lines
        .filter_map(|line| line.split_once(' '))
        .map(|(key, value)| (key.into(), value.into()))
        .collect()
}

/// Boots with 3 GiB of RAM, part of which lies above 4 GiB, and with a ramdisk.
fn get_checked_environment(options: &[&str]) -> HashMap<String, String> {
    let words: Vec<_> =
        (0..300_000u64).map(|index| index.wrapping_mul(0x9e37_79b9_7f4a_7c15)).collect();
    let checksum = words.iter().fold(0, |sum: u64, word| sum.rotate_left(1) ^ word);
    let mut contents: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
    contents.extend(b"end");
    let directory = Folder::new();
    let ramdisk = directory.write("ram disk, é", contents);

    let environment =
        get_environment(&[options, &["--ramdisk", &ramdisk, "--qemu=-m 3G"]].concat());
    for (key, expected) in [
        ("ramdisk", format!("0xffffd00000000000 2400003 {checksum:#x}").as_str()),
        ("boot_info", "0xffffa00000000000"),
        ("stack", "0xffff900000001000 24576"),
        ("recursive_mapping", "true"),
        ("physical_map", "true [None, None]"),
        ("acpi", "RSD PTR RSDT"),
        ("interrupts", "false"),
        ("pixel_format", "Bgr"),
        ("framebuffer", &environment["adapter"]),
    ] {
        assert_eq!(environment[key], expected, "{key}");
    }
    let ram_bytes: u64 = environment["ram_bytes"].parse().unwrap();
    assert!((3064 * MIB..3072 * MIB).contains(&ram_bytes), "{ram_bytes}");
    environment
}

#[test]
fn a_bios_boot_gives_every_mapping_and_the_cpu_state_of_the_bootloader_crate() {
    let environment = get_checked_environment(&[]);
    assert_eq!(environment["control"], "0x80010011 0x20 0xd00");
    assert_eq!(environment["selectors"], "[8, 16, 16, 16, 0, 0]");
    assert_eq!(environment["table_limits"], "[23, 1023]");
    assert_eq!(environment["framebuffer"], "[1280, 720, 24]");
    let last_byte = 0xffff_b000_0000_0000u64 + 1280 * 720 * 3 - 1;
    assert_eq!(environment["last_pixel_byte"], format!("{last_byte:#x} 0x5a"));
}

#[test]
fn a_uefi_boot_gives_every_mapping_and_the_cpu_state_of_the_firmware() {
    let environment = get_checked_environment(&["--uefi"]);
    assert_eq!(environment["control"], "0x80010033 0x668 0xd00");
    assert_eq!(environment["framebuffer"], "[1280, 800, 32]");
}

#[test]
fn the_framebuffer_follows_the_video_adapter() {
    assert_eq!(get_environment(&["--qemu=-vga cirrus"])["framebuffer"], "[800, 600, 24]");
    assert!(!get_environment(&["--qemu=-vga none"]).contains_key("framebuffer"));
}

#[test]
fn an_empty_ramdisk_is_none_and_one_that_exceeds_ram_is_named() {
    let directory = Folder::new();
    assert!(
        !get_environment(&["--ramdisk", &directory.write("empty", "")]).contains_key("ramdisk")
    );
    let ramdisk = directory.write("large", vec![0; 16 << 20]);
    boot(&["--ramdisk", &ramdisk, "--qemu=-m 32M", &stock()], b"")
        .exits(1)
        .says(&["the ramdisk of 16777216 bytes does not fit", "--qemu '-m 1G'"]);
}
