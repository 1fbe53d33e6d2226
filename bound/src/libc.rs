//! What the standards say of the functions of the C and C++ libraries, whose code we may not see.

use rustc_hash::FxHashSet;
use std::sync::LazyLock;

/// The most that Linux puts on a stack to deliver a signal: the red zone, and `AT_MINSIGSTKSZ` on
/// a CPU with AMX, rounded up.
pub(crate) const SIGNAL_FRAME_BYTES: u64 = 12 << 10;

/// What glibc takes from a thread's stack apart from the program's thread-local storage: the thread's
/// descriptor, its own thread-local storage with the surplus for `dlopen`, and the frames that call
/// the start function.
pub(crate) const THREAD_OVERHEAD_BYTES: u64 = 5 << 10;

/// Calls the constructors, then `main`, then `exit`.
pub(crate) const START: &str = "__libc_start_main";

/// The dynamic linker's code that binds a PLT stub at its first call.
pub(crate) const LAZY_RESOLVER: &str = "_dl_runtime_resolve";

/// A list in which the C or C++ library keeps functions, to call them later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Registry {
    /// What runs before `main`.
    Constructors,
    /// What the file lists to run after `main`.
    Destructors,
    /// What is registered to run when the process or a thread exits.
    ExitHandlers,
    /// The destructors of thrown objects.
    ExceptionDestructors,
    /// What `std::terminate` calls.
    TerminateHandlers,
    /// What `operator new` calls when memory runs out.
    NewHandlers,
    /// What any function of the C library may call: stream functions, or a replacement `malloc`.
    Hooks,
    SignalHandlers,
    ThreadFunctions,
}

/// How a library function adds to a [`Registry`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Registration {
    pub registry: Registry,
    /// The parameter, counted from 0, that is the function or leads to it.
    pub parameter: usize,
    /// False if the function is inside a structure.
    pub is_direct: bool,
}

/// All the functions of the program that a library function can call before it returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Callbacks {
    /// Its parameters that it calls, counted from 0.
    pub parameters: &'static [usize],
    pub registries: &'static [Registry],
}

/// Functions of ISO C, POSIX and the C++ ABI that are given no function to call, without the prefixes
/// and suffixes that [`get_standard_name`] removes. A list that is too short only costs precision.
static WITHOUT_CALLBACKS: LazyLock<FxHashSet<&str>> = LazyLock::new(|| {
    "abort abs accept access aligned_alloc asctime asprintf assert_fail atof atoi atol atoll bcmp bind
     calloc ceil chdir chk_fail clearerr clock clock_gettime close closedir connect cos ctime
     ctype_b_loc ctype_tolower_loc ctype_toupper_loc dprintf dup dup2 errno_location exp fabs fclose
     fcntl fdopen feof ferror fflush fgetc fgetpos fgets fileno floor fmemopen fmod fopen fortify_fail
     fprintf fputc fputs fputwc fread free freopen fscanf fseek fseeko fsetpos fstat fsync ftell ftello
     ftruncate fwprintf fwrite getc getchar getcwd getdelim getenv getline getopt getopt_long getpid
     getrandom gettimeofday gmtime gmtime_r gmon_start__ ioctl isatty kill listen localeconv localtime
     localtime_r log log10 log2 longjmp lseek lstat malloc mblen mbrtowc mbstowcs mbtowc memalign
     memchr memcmp memcpy memmove mempcpy memrchr memset mkdir mkstemp mktime mmap mprotect munmap
     nanosleep open opendir perror pipe poll posix_memalign pow pread printf putc putchar putenv puts
     pwrite raise rand random read readdir realloc reallocarray realpath recv remove rename rewind
     rmdir round scanf sched_yield select send setbuf setenv setjmp setlocale setvbuf sigaddset
     sigaltstack sigemptyset sigfillset siglongjmp sigprocmask sigsetjmp sin sleep snprintf socket
     sprintf sqrt srand srandom sscanf stack_chk_fail stack_chk_fail_local stat stpcpy strcasecmp
     strcat strchr strcmp strcoll strcpy strcspn strdup strerror strerror_r strftime strlen
     strncasecmp strncat strncmp strncpy strndup strnlen strpbrk strrchr strsignal strspn strstr
     strtod strtof strtok strtok_r strtol strtold strtoll strtoul strtoull swprintf sysconf syslog tan
     time tls_get_addr tmpfile tolower toupper ungetc unlink unsetenv usleep vasprintf vdprintf
     vfprintf vfscanf vprintf vscanf vsnprintf vsprintf vsscanf warn warnx wcrtomb wcslen wcstombs
     wctomb wprintf write writev
     Exit dl_runtime_resolve ITM_deregisterTMCloneTable ITM_registerTMCloneTable
     cxa_allocate_exception cxa_begin_catch cxa_free_exception cxa_get_exception_ptr cxa_guard_abort
     cxa_guard_acquire cxa_guard_release gcc_personality_v0 gxx_personality_v0"
        .split_whitespace()
        .collect()
});

/// Families of the same kind.
const PREFIXES_WITHOUT_CALLBACKS: &[&str] = &[
    "pthread_attr_",
    "pthread_cond",
    "pthread_detach",
    "pthread_getspecific",
    "pthread_join",
    "pthread_mutex",
    "pthread_rwlock",
    "pthread_self",
    "pthread_setspecific",
    "sem_",
];

/// The functions of glibc that can call functions which are not a parameter of theirs.
const PREFIXES_WITH_HIDDEN_CALLBACKS: &[&str] = &[
    "argp_",
    "auth",
    "callrpc",
    "clnt",
    "clone",
    "daemon",
    "dlclose",
    "dlmopen",
    "dlopen",
    "fork",
    "fts",
    "glob",
    "makecontext",
    "mcheck",
    "mprobe",
    "obstack_",
    "pmap_",
    "registerrpc",
    "setcontext",
    "svc",
    "swapcontext",
    "xdr",
];

/// `symbol` without the marks of the C library's internal, fortified and large-file variants.
fn get_standard_name(symbol: &str) -> &str {
    let mut name = symbol.trim_start_matches('_');
    for prefix in ["libc_", "IO_", "isoc99_", "isoc23_"] {
        name = name.strip_prefix(prefix).unwrap_or(name);
    }
    for suffix in ["_chk", "_unlocked", "64"] {
        name = name.strip_suffix(suffix).unwrap_or(name);
    }
    name
}

pub(crate) fn never_returns(symbol: &str) -> bool {
    const FINAL: &[&str] = &[
        "_Exit",
        "_Unwind_Resume",
        "_ZSt9terminatev",
        "__assert_fail",
        "__cxa_bad_cast",
        "__cxa_bad_typeid",
        "__cxa_rethrow",
        "__cxa_throw",
        "__cxa_throw_bad_array_new_length",
        START,
        "__longjmp_chk",
        "__stack_chk_fail",
        "_exit",
        "_longjmp",
        "abort",
        "exit",
        "longjmp",
        "pthread_exit",
        "quick_exit",
        "siglongjmp",
    ];
    FINAL.contains(&symbol) || throws_standard_exception(symbol)
}

fn throws_standard_exception(symbol: &str) -> bool {
    symbol.starts_with("_ZSt") && symbol.contains("__throw_")
}

/// For an import. Whether a function of the file returns twice is read from its code.
pub(crate) fn returns_twice(symbol: &str) -> bool {
    symbol.contains("setjmp")
        || matches!(
            symbol.trim_start_matches('_'),
            "getcontext" | "savectx" | "swapcontext" | "vfork"
        )
}

fn get_callback_parameters(name: &str) -> &'static [usize] {
    match name {
        "dl_iterate_phdr" | "start_main" => &[0],
        "call_once" | "ftw" | "nftw" | "pthread_once" | "tdestroy" | "twalk" | "twalk_r" => &[1],
        "tdelete" | "tfind" | "tsearch" => &[2],
        "scandir" => &[2, 3],
        "qsort" | "qsort_r" => &[3],
        "scandirat" => &[3, 4],
        "bsearch" | "lfind" | "lsearch" => &[4],
        _ => &[],
    }
}

pub(crate) fn get_registration(symbol: &str) -> Option<Registration> {
    use Registry::*;
    let (registry, parameter, is_direct) = match get_standard_name(symbol) {
        "at_quick_exit"
        | "atexit"
        | "cxa_at_quick_exit"
        | "cxa_atexit"
        | "cxa_thread_atexit"
        | "cxa_thread_atexit_impl"
        | "on_exit" => (ExitHandlers, 0, true),
        "pthread_key_create" | "tss_create" => (ExitHandlers, 1, true),
        "cxa_init_primary_exception" | "cxa_throw" => (ExceptionDestructors, 2, true),
        "ZSt13set_terminatePFvvE" | "ZSt14set_unexpectedPFvvE" => (TerminateHandlers, 0, true),
        "ZSt15set_new_handlerPFvvE" => (NewHandlers, 0, true),
        "fopencookie" | "register_printf_function" | "register_printf_specifier" => {
            (Hooks, 1, false)
        }
        "bsd_signal" | "signal" | "sigset" | "ssignal" | "sysv_signal" => (SignalHandlers, 1, true),
        "sigaction" => (SignalHandlers, 1, false),
        "pthread_create" => (ThreadFunctions, 2, true),
        "thrd_create" => (ThreadFunctions, 1, true),
        name if name.starts_with("ZNSt6thread15_M_start_thread") => (ThreadFunctions, 1, false),
        _ => return None,
    };
    Some(Registration { registry, parameter, is_direct })
}

/// Whether one of its parameters is a function, for now or for later.
pub(crate) fn takes_callback(symbol: &str) -> bool {
    get_registration(symbol).is_some()
        || !get_callback_parameters(get_standard_name(symbol)).is_empty()
}

/// What the function `symbol` of the C or C++ library can call. `None` if it may call anything, or is
/// not known to be such a function. `is_from_libc` says that the linker took it from the C library.
pub(crate) fn get_callbacks(symbol: &str, is_from_libc: bool) -> Option<Callbacks> {
    use Registry::*;
    let name = get_standard_name(symbol);
    let parameters = get_callback_parameters(name);
    let has_prefix = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
    let registries: &[Registry] = match name {
        _ if symbol == START => &[Constructors, Destructors, ExitHandlers, Hooks],
        _ if symbol == "_exit" => &[],
        "cxa_finalize" => &[ExitHandlers, Hooks],
        "err" | "error" | "error_at_line" | "errx" | "exit" | "pthread_exit" | "quick_exit"
        | "thrd_exit" | "verr" | "verrx" => &[Destructors, ExitHandlers, Hooks],
        "cxa_decrement_exception_refcount"
        | "cxa_end_catch"
        | "Unwind_DeleteException"
        | "ZNSt15__exception_ptr13exception_ptr10_M_releaseEv" => &[ExceptionDestructors, Hooks],
        "cxa_bad_cast"
        | "cxa_bad_typeid"
        | "cxa_call_terminate"
        | "cxa_pure_virtual"
        | "cxa_rethrow"
        | "cxa_throw"
        | "cxa_throw_bad_array_new_length"
        | "Unwind_Resume"
        | "ZSt9terminatev" => &[TerminateHandlers, Hooks],
        _ if throws_standard_exception(symbol) => &[TerminateHandlers, Hooks],
        // `operator new` and `operator delete`.
        _ if symbol.starts_with("_Znw") || symbol.starts_with("_Zna") => &[NewHandlers, Hooks],
        _ if symbol.starts_with("_Zdl") || symbol.starts_with("_Zda") => &[Hooks],
        _ if takes_callback(symbol)
            || WITHOUT_CALLBACKS.contains(name)
            || has_prefix(PREFIXES_WITHOUT_CALLBACKS)
            || is_from_libc && !has_prefix(PREFIXES_WITH_HIDDEN_CALLBACKS) =>
        {
            &[Hooks]
        }
        _ => return None,
    };
    Some(Callbacks { parameters, registries })
}

/// Whether its second argument is a signal's handler, or holds one.
pub(crate) fn installs_handler(symbol: &str) -> bool {
    get_registration(symbol).is_some_and(|it| it.registry == Registry::SignalHandlers)
}

/// Whether the C library calls a program's own definition of `symbol` in place of its own.
pub(crate) fn is_replaceable(symbol: &str) -> bool {
    matches!(symbol, "aligned_alloc" | "calloc" | "free" | "malloc" | "memalign" | "realloc")
}

/// Whether it is a constructor or a destructor that the toolchain adds to every program.
pub(crate) fn is_start_file(symbol: &str) -> bool {
    matches!(symbol, "__do_global_dtors_aux" | "_fini" | "_init" | "frame_dummy")
}

/// Whether it is a constructor or an exit handler of a language's runtime library.
pub(crate) fn is_runtime_hook(symbol: &str) -> bool {
    matches!(
        symbol,
        "_GLOBAL__sub_I_eh_alloc.cc"
            | "_IO_cleanup"
            | "__cpu_indicator_init"
            | "call_fini"
            | "init_cacheinfo"
    ) || symbol.contains("ARGV_INIT_ARRAY")
}

/// Whether the standards reserve `symbol` for the C and C++ libraries.
pub(crate) fn is_reserved(symbol: &str) -> bool {
    let Some(mangled) = symbol.strip_prefix("_Z") else {
        return symbol.starts_with("__")
            || symbol.starts_with("_IO_")
            || symbol.starts_with("_nl_");
    };
    let name =
        ["TV", "TI", "TT"].iter().find_map(|kind| mangled.strip_prefix(kind)).unwrap_or(mangled);
    name.starts_with("N10__cxxabiv1") || name.starts_with("St") && !name.contains('I')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variants_of_a_function_share_its_callbacks() {
        for symbol in ["printf", "__printf_chk", "_IO_puts", "__isoc99_sscanf", "fopen64"] {
            assert_eq!(
                get_callbacks(symbol, false).map(|it| it.parameters),
                Some(&[][..]),
                "{symbol}"
            );
        }
        assert_eq!(get_callbacks("scandir64", false).unwrap().parameters, [2, 3]);
    }

    #[test]
    fn an_unlisted_function_may_call_anything_unless_it_is_from_libc() {
        assert_eq!(get_callbacks("getaddrinfo", false), None);
        assert!(get_callbacks("getaddrinfo", true).is_some());
        assert_eq!(get_callbacks("fork", true), None);
        assert_eq!(get_callbacks("_obstack_newchunk", true), None);
    }

    #[test]
    fn only_exit_with_handlers_runs_them() {
        let runs_handlers = |symbol| {
            get_callbacks(symbol, true).unwrap().registries.contains(&Registry::ExitHandlers)
        };
        assert_eq!(
            ["exit", "errx", "_exit", "_Exit"].map(runs_handlers),
            [true, true, false, false]
        );
    }
}
