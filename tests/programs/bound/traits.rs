//! Calls through every kind of pointer that Rust and its library have.

use std::any::Any;
use std::collections::{BTreeMap, HashMap};
use std::error::Error;
use std::fmt::{self, Debug, Display, Write as _};
use std::future::Future;
use std::hint::black_box;
use std::io::Write as _;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Waker};

#[derive(Debug)]
struct Failed(std::num::ParseIntError);

impl Display for Failed {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "failed: {:>30}", self.0)
    }
}

impl Error for Failed {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&self.0)
    }
}

trait Console: fmt::Write + Debug + Any {}

impl Console for String {}

thread_local!(static LOG: Vec<Box<dyn Debug>> = vec![Box::new(1.5), Box::new("two")]);

fn main() {
    let mut console: Box<dyn Console> = black_box(Box::new(String::new()));
    let error: Box<dyn Error> = black_box(Box::new(Failed("x".parse::<u8>().unwrap_err())));
    fmt::write(&mut *console, format_args!("{error} {:#?}", error.source())).unwrap();
    LOG.with(|log| write!(console, "{log:?}")).unwrap();

    let mut steps = HashMap::<_, Box<dyn FnOnce(u32) -> Rc<dyn Display>>>::new();
    steps.insert("add", Box::new(|number| Rc::new(number + 1)));
    steps.insert("name", Box::new(move |_| Rc::new(error.to_string())));
    let results =
        BTreeMap::from_iter(steps.into_iter().map(|(name, step)| (name, step(1).to_string())));

    let mut task: Pin<Box<dyn Future<Output = usize>>> =
        black_box(Box::pin(async { results.len() }));
    let waker = black_box(Waker::noop()).clone();
    let polled = task.as_mut().poll(&mut Context::from_waker(&waker));

    std::panic::set_hook(Box::new(|info| println!("{info}")));
    let caught = std::panic::catch_unwind(|| black_box([0u8; 2])[black_box(2)]).unwrap_err();
    let out: &mut dyn std::io::Write = &mut std::io::stdout();
    let any: &dyn Any = &*console;
    writeln!(black_box(out), "{polled:?} {console:?} {} {}", caught.is::<String>(), any.is::<u8>())
        .unwrap();
}
