//! `stackmon demo`.

use crate::common::{repository_file, stackmon};

#[test]
fn the_list_names_every_file_in_demos() {
    let list = stackmon(["demo", "--list"]).exits(0).stdout;
    let mut listed: Vec<_> = list.lines().filter_map(|line| line.split(' ').next()).collect();
    let files = std::fs::read_dir(repository_file("demos")).unwrap();
    let mut stems: Vec<_> =
        files.map(|file| file.unwrap().path().file_stem().unwrap().to_owned()).collect();
    listed.sort_unstable();
    stems.sort_unstable();
    assert_eq!(stems, listed);
}
