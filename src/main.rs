use std::process::ExitCode;

/// Faster than the system's, and it keeps blocks of one size together, so the parts of an idle connection's
/// buffers that were never written to stay out of memory. Huge pages would undo that, and are off.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    evenkeel::cli::main()
}
