//! Reduces a call stack to the part that a developer would recognise.

use super::landmarks::provider_of;
use crate::symbols::GENERATED;
use pagefit_types::allocation::{Frame, Maker, Provider};
use pagefit_types::text::file_name;

/// So many of the program's own frames tell its allocations apart. More would split those that are made along many paths.
const OWN_FRAMES: usize = 3;

/// Whether it is in a language's own library or in an allocator, which works for its caller.
fn is_a_library(frame: &Frame) -> bool {
    let files = [
        "libc.",
        "libc-",
        "ld-",
        "libstdc++",
        "libc++",
        "libgomp",
        "libjemalloc",
        "libmimalloc",
        "libtcmalloc",
    ];
    let namespaces = [
        "std::",
        "core::",
        "alloc::",
        "hashbrown::",
        "__gnu_cxx::",
        "operator new",
        "__rust_",
        "runtime.",
        "internal/runtime/",
    ];
    // A static program has its own copies, in a variant for each kind of core.
    let functions = [
        "memset",
        "memcpy",
        "memmove",
        "malloc",
        "calloc",
        "realloc",
        "int_malloc",
        "int_realloc",
        "sysmalloc",
        "libc_",
        "start",
    ];
    let is_one = |name: &&str| {
        let bare = frame.function.trim_start_matches('_');
        bare == *name && (bare != "start" || bare != frame.function)
            || bare != frame.function && bare.starts_with(name)
    };
    let path = frame.source.as_ref().map_or("", |source| &source.0);
    files.iter().any(|file| file_name(&frame.file).starts_with(file))
        || namespaces.iter().any(|start| frame.function.trim_start_matches('<').starts_with(start))
        || functions.iter().any(is_one)
        || ["/usr/include/", "/usr/lib/gcc/", "/rustc/", "/rust/deps/"]
            .iter()
            .any(|folder| path.starts_with(folder))
}

/// A runtime's own frames mean nothing to its users, and a JVM moves objects after their first touch.
pub fn heap_of(provider: Provider) -> Option<Maker> {
    let name = match provider {
        Provider::Jvm => "the JVM's heap",
        Provider::Python => "Python's objects",
        Provider::Numpy => "NumPy's arrays",
        Provider::Go => "Go's heap",
        Provider::Generated => "V8's heap",
        _ => return None,
    };
    Some(Maker { provider, name: name.into(), ..Maker::default() })
}

/// None if no frame is the program's own.
pub fn maker_of<'a>(frames: impl Iterator<Item = &'a Frame> + Clone) -> Option<Maker> {
    let is_go = frames.clone().any(|frame| frame.function.starts_with("runtime."));
    let stack =
        Vec::from_iter(frames.filter(|frame| !is_a_library(frame)).take(OWN_FRAMES).cloned());
    let Some(first) = stack.first() else { return heap_of(Provider::Go).filter(|_| is_go) };
    let runtime = provider_of(&first.file)
        .or(first.function.starts_with("v8::").then_some(Provider::Generated));
    let provider = match is_go {
        true => Provider::Go,
        false if first.file == GENERATED => Provider::Generated,
        false => Provider::Mapping,
    };
    Some(runtime.and_then(heap_of).unwrap_or(Maker { provider, stack, ..Maker::default() }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(stack: &[(&str, &str)]) -> Option<String> {
        let frame = |&(function, file): &(&str, &str)| Frame {
            function: function.into(),
            file: file.into(),
            source: None,
        };
        maker_of(Vec::from_iter(stack.iter().map(frame)).iter())
            .map(|maker| maker.stack.first().map_or(maker.name, Frame::to_string))
    }

    #[test]
    fn memory_is_named_by_the_programs_own_code_or_by_its_runtime() {
        let (libc, own) = ("/lib/libc.so.6", "/bin/a");
        for (stack, expected) in [
            (
                &[("libc.so.6+0x1", libc), ("std::vector<int>::resize", own), ("load", own)][..],
                Some("load"),
            ),
            (
                &[
                    ("__memset_avx2_erms", own),
                    ("_int_malloc", own),
                    ("malloc", own),
                    ("start", own),
                ],
                Some("start"),
            ),
            (
                &[("<alloc::vec::Vec<T> as Clone>::clone", own), ("memset_table", own)],
                Some("memset_table"),
            ),
            (
                &[("memcpy", libc), ("PyArray_Copy", "/site/numpy/core/_umath.so")],
                Some("NumPy's arrays"),
            ),
            (&[("python3.11+0x5", "/usr/bin/python3.11")], Some("Python's objects")),
            (&[("runtime.memmove", own), ("runtime.growslice", own)], Some("Go's heap")),
            (&[("memset", libc), ("_start", own)], None),
        ] {
            assert_eq!(name(stack).as_deref(), expected);
        }
    }
}
