//! Run-time addresses of each thread's variables, from its thread pointer.

use probe_binary::debuginfo::binary::Binary;
use probe_binary::debuginfo::elf::{Elf, ThreadStorage};
use probe_common::Status;
use probe_common::plan::{BinaryOp, Context, Expr, Space, Stmt, UnaryOp, Width, Word};

use super::Lowerer;

/// A DTV (dynamic thread vector) starts with a count of files, or of changes to the set of loaded
/// files. Both stay far below this.
const MOST_IN_DTV_HEADER: u64 = 1 << 20;
/// An entry of glibc's DTV starts with the address of a file's block of variables.
const DTV_ENTRY_SIZE: u64 = 16;
/// Only a header and alignment lie between the thread pointer and the first file's block.
const FARTHEST_FIRST_BLOCK: u64 = 1 << 17;

impl Lowerer<'_> {
    /// Where the kernel's copy can be stale, as it is from an exec to the next context switch, a
    /// pointer counts only if it leads to a DTV. glibc gives a second way to it: it tells the kernel
    /// where each thread's robust list is, which is at a fixed distance from the thread pointer.
    pub(super) fn thread_pointer(&mut self) -> Expr {
        let (arch, saved) = (self.arch(), Expr::Context(Context::ThreadPointer));
        let Some(binary) = self.code().map(|it| it.binary).filter(|_| arch.hides_thread_pointer())
        else {
            return saved;
        };
        let local = self.builder.local();
        let (of_glibc, of_musl) = (
            arch.dtv_pointer_address(Expr::Local(local)),
            arch.musl_dtv_pointer_address(Expr::Local(local)),
        );
        let has_dtv = |pointer: &Expr| word(word(pointer.clone())).below(MOST_IN_DTV_HEADER);
        // The process may have loaded another glibc, so a derived pointer needs more proof.
        let first_block = word(word(of_glibc.clone()).plus(DTV_ENTRY_SIZE));
        let leads_to_itself = (first_block - Expr::Local(local)).below(FARTHEST_FIRST_BLOCK);
        let distance =
            self.files_with_libc(binary).into_iter().find_map(robust_list_to_thread_pointer);
        let candidates = [
            Some((saved.clone(), has_dtv(&of_glibc))),
            distance.map(|it| (Expr::Context(Context::RobustList).plus(it), leads_to_itself)),
            (!binary.image.is_some_and(Elf::uses_glibc)).then(|| (saved, has_dtv(&of_musl))),
        ];
        let try_before = |others, (candidate, is_right)| {
            let check = Stmt::require(is_right, Status::Unsupported);
            vec![Stmt::or_else(vec![Stmt::Set(local, candidate), check], others)]
        };
        let give_up = vec![Stmt::fail(Status::Unsupported)];
        Expr::Local(local).after(candidates.into_iter().flatten().rfold(give_up, try_before))
    }

    /// The files among which the site's C library is. A library that needs none runs with the program's.
    fn files_with_libc(&self, binary: &'static Binary) -> Vec<&'static Binary> {
        let targets = self.around.targets;
        if binary.image.is_some_and(|it| !it.is_program() && it.needs().libraries.is_empty()) {
            return targets.process.files().iter().filter_map(|it| targets.open(it).ok()).collect();
        }
        [vec![binary], targets.linked_with(binary)].concat()
    }

    pub(super) fn thread_local_address(&mut self, binary: &'static Binary, offset: Expr) -> Expr {
        let thread = self.thread_pointer();
        let block = match binary.image.and_then(|image| image.thread_storage()) {
            Some(ThreadStorage::Fixed(offset)) => thread.plus(offset),
            Some(ThreadStorage::GotEntry { got_entry, offset }) => thread
                .binary(BinaryOp::Add, word(self.loaded_address(binary, got_entry)))
                .with_const(BinaryOp::Sub, offset),
            Some(ThreadStorage::Descriptor { got_entry, offset }) => {
                let argument = word(self.loaded_address(binary, got_entry).plus(8));
                self.builder.with(argument, |_, distance| {
                    let is_distance = binary.arch().is_tls_offset(distance.clone());
                    let block =
                        thread.binary(BinaryOp::Add, distance).with_const(BinaryOp::Sub, offset);
                    is_distance.select(block, Expr::Absent(Status::Unsupported))
                })
            }
            Some(ThreadStorage::Vector { got_entry })
                if binary.image.is_some_and(|image| image.uses_glibc()) =>
            {
                let index = word(self.loaded_address(binary, got_entry));
                word(
                    word(binary.arch().dtv_pointer_address(thread))
                        .binary(BinaryOp::Add, index.with_const(BinaryOp::Mul, DTV_ENTRY_SIZE)),
                )
                .unary(UnaryOp::NonNull)
            }
            _ => Expr::Absent(Status::Unsupported),
        };
        block.binary(BinaryOp::Add, offset)
    }
}

/// glibc describes its `struct pthread` for debuggers. Where the kernel hides the thread pointer, the
/// struct ends there.
fn robust_list_to_thread_pointer(glibc: &Binary) -> Option<u64> {
    /// A member is described by its width, its count and its offset.
    const OFFSET: u64 = 2;
    /// The list is not described, but has always been this far after the thread's id.
    const AFTER_TID: u64 = 16;
    let number = |name, index: u64| {
        let start = glibc.symbols().named(name).first()?.address.checked_add(4 * index)?;
        let bytes = glibc.image?.bytes(&(start..start.checked_add(4)?))?;
        Some(u64::from(u32::from_le_bytes(bytes.try_into().ok()?)))
    };
    let list = number("_thread_db_pthread_tid", OFFSET)? + AFTER_TID;
    number("_thread_db_sizeof_pthread", 0)?.checked_sub(list)
}

pub(super) fn word(address: Expr) -> Expr {
    Expr::load(Space::User, Width::W64, address)
}
